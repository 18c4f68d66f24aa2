"""Turns an instruction into a closure that carries it out for a group of threads."""

import re
from functools import cache

import numpy as np

from tests.gpu.simulator import accesses, floats, integers, warps  # noqa: F401 (floats and integers fill the table)
from tests.gpu.simulator.faults import Fault
from tests.gpu.simulator.parser import Register, Variable, number
from tests.gpu.simulator.rules import TYPES, operation, pack, unpack, unsigned

_CARRY = Register("carry:1", 1)
_SPACE = r"(?:\.(global|shared|local|const|param))?"
_SCOPE = r"(?:\.(?:gpu|sys))"  # a narrower one would not be atomic among all threads
_HINTS = r"(?:\.(?:ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
_FORMS = {
    "load": rf"ldu?(\.volatile|\.relaxed{_SCOPE})?{_SPACE}{_HINTS}(\.nc)?{_HINTS}(?:\.v([24]))?\.(\w+)",
    "store": rf"st(\.volatile|\.relaxed{_SCOPE})?{_SPACE}{_HINTS}(?:\.v([24]))?\.(\w+)",
    "atomic": rf"(?:atom|red)(?:\.relaxed)?{_SCOPE}?{_SPACE}\.(cas|{'|'.join(accesses.ATOMICS)})"
    r"(?:\.noftz)?\.([busf]\d\d|bf16)",
    "convert_address": rf"cvta(\.to)?{_SPACE}\.u64",
    "barrier": r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?",
    "warp_barrier": r"bar\.warp\.sync",
    "shuffle": r"shfl\.sync\.(up|down|bfly|idx)\.b32",
    "vote": r"vote\.sync\.(all|any|uni|ballot)\.(pred|b32)",
    "match": r"match\.any\.sync\.(b32|b64)",
    "reduce": r"redux\.sync\.(add|min|max|and|or|xor)\.([bus]32)",
    "fence": r"membar\.(?:cta|gl|sys)|fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys)",
    "trap": "trap",
}
_literal = cache(number)


@cache
def _form(opcode):
    matches = ((name, re.fullmatch(pattern, opcode)) for name, pattern in _FORMS.items())
    return next(((name, match.groups()) for name, match in matches if match), ("compute", (opcode,)))


def _listed(operand):
    return operand if type(operand) is list else [operand]


class Step:
    """`run(group)` carries it out. If it has a `gate`, that first says which threads need wait no longer."""

    def __init__(self, instruction):
        self.text, self.reads, self.writes, self.gate = instruction.text, [], [], None
        name, modifiers = _form(instruction.opcode)
        self.run = getattr(self, f"_{name}")(instruction.operands, *modifiers)

    def _source(self, operand, t):
        """A function from a group to the operand's values. A register that is wider than `t` is cut."""
        dtype = TYPES[t]
        if type(operand) is not Register:
            value = _literal(str(operand.address) if type(operand) is Variable else operand, dtype)
            return lambda group: value
        self.reads.append(key := operand.key)
        if operand.bits == 1:
            return (lambda group: ~group[key]) if operand.negated else (lambda group: group[key])
        if operand.bits > 8 * dtype.itemsize:
            return lambda group: unsigned(group[key]).astype(f"u{dtype.itemsize}").view(dtype)
        return lambda group: group[key].view(dtype)

    def _targets(self, registers, types):
        """A function that sets the registers. One that is wider than its type is extended."""
        self.writes += [register.key for register in registers]
        targets = [(r.key, t[0] == "s", r.bits // 8) for r, t in zip(registers, types, strict=False)]

        def assign(group, values):
            for (key, signed, size), x in zip(targets, values, strict=False):
                group[key] = x if x.itemsize >= size else (x if signed else unsigned(x)).astype(f"u{size}")

        return assign

    def _address(self, address):
        base, offset = address
        if type(base) is Register and base.bits == 32:
            narrow = self._source(base, "u32")
            return lambda group: (narrow(group) + offset % 2**32).astype(np.int64)
        read = self._source(base, "s64")
        return (lambda group: read(group) + offset) if offset else read

    def _compute(self, operands, opcode):
        if opcode.startswith("mov.b") and list in map(type, operands):
            return self._regroup(*operands, int(opcode[5:]))
        function, results, sources = operation(opcode)
        registers = _listed(operands[0]) + [_CARRY] * ("carry" in results)
        if len(registers) != len(results):
            raise NotImplementedError(f"the destination of {self.text}")
        pairs = zip(operands[1:] + [_CARRY] * ("carry" in sources), sources, strict=True)
        reads = [self._source(operand, t.replace("carry", "pred")) for operand, t in pairs]
        assign, key = self._targets(registers, results), registers[0].key
        if len(results) > 1:
            return lambda group: assign(group, function(*[read(group) for read in reads]))
        if len(reads) != 2 or registers[0].bits > 8 * TYPES[results[0]].itemsize:
            return lambda group: assign(group, [function(*[read(group) for read in reads])])
        first, second = reads

        def run(group):  # the commonest shape, with the least overhead
            group[key] = function(first(group), second(group))

        return run

    def _regroup(self, target, source, bits):
        targets, sources = _listed(target), _listed(source)
        reads, t = [self._source(part, f"b{bits // len(sources)}") for part in sources], f"b{bits // len(targets)}"
        assign = self._targets(targets, [t] * len(targets))
        return lambda group: assign(group, unpack(pack(*[read(group) for read in reads]), TYPES[t]))

    def _convert_address(self, operands, from_generic, space):
        read, assign = self._source(operands[1], "s64"), self._targets(operands[:1], ["s64"])
        shift = accesses.WINDOWS[space] * (-1 if from_generic else 1)
        return lambda group: assign(group, [read(group) + shift])

    def _load(self, operands, strong, space, cached, count, t):
        count, dtype, (base, offset) = int(count or 1), TYPES[t], operands[1]
        assign = self._targets(_listed(operands[0]), [t] * count)
        if type(base) is Variable and base.space == "argument":
            start = base.address + offset
            return lambda group: assign(group, np.frombuffer(group.launch.arguments, dtype, count, start)[:, None])
        address, width = self._address(operands[1]), count * dtype.itemsize
        return lambda group: assign(
            group, accesses.load(group, space, address(group), width, bool(strong), cached).view(dtype).T
        )

    def _store(self, operands, strong, space, count, t):
        address, reads = self._address(operands[0]), [self._source(part, t) for part in _listed(operands[1])]

        def run(group):
            parts = [read(group) for read in reads]
            rows = np.stack(np.broadcast_arrays(*parts), axis=1) if count else np.ascontiguousarray(parts[0])[:, None]
            accesses.store(group, space, address(group), rows.view(np.uint8), strong)

        return run

    def _atomic(self, operands, space, name, t):
        position = 1 if type(operands[0]) is Register else 0  # `red` has no result
        address, reads = self._address(operands[position]), [self._source(x, t) for x in operands[position + 1 :]]
        assign = self._targets(operands[:position], [t])
        return lambda group: assign(
            group, [accesses.atomic(group, space, address(group), name, [read(group) for read in reads])]
        )

    def _fence(self, operands):
        return lambda group: None

    def _trap(self, operands):
        def run(group):
            raise Fault("the kernel traps")

        return run

    def _barrier(self, operands):
        if len(operands) != 1:
            raise NotImplementedError(f"a barrier for part of a block: {self.text}")
        self.gate = lambda group: group.has_whole_blocks()
        return lambda group: group.pass_block_barrier()

    def _members(self, operand):
        members = self._source(operand, "b32")

        def gate(group):
            mask = members(group)
            if (mask != 2**32 - 1).any() and not (mask >> (group.ids & 31) & 1).all():
                raise Fault("a thread is not in its own member mask")
            if group.is_everyone():
                return np.True_
            return mask & warps.running(group) & ~warps.arrived(group) == 0

        self.gate = gate
        return members

    def _warp_barrier(self, operands):
        members = self._members(operands[0])
        return lambda group: group.pass_warp_barrier(warps.running(group) & ~members(group) == 0)

    def _collective(self, operands, results, sources, function, *options):
        reads = [self._source(operand, t) for operand, t in zip(operands[1:-1], sources, strict=True)]
        reads.append(self._members(operands[-1]))
        assign = self._targets(_listed(operands[0]), results)

        def run(group):
            values = function(group, *options, *[read(group) for read in reads])
            assign(group, values if len(results) > 1 else [values])

        return run

    def _shuffle(self, operands, mode):
        return self._collective(operands, ["b32", "pred"], ["b32"] * 3, warps.shuffle, mode)

    def _vote(self, operands, mode, t):
        return self._collective(operands, [t], ["pred"], warps.vote, mode)

    def _match(self, operands, t):
        return self._collective(operands, ["b32"], [t], warps.match)

    def _reduce(self, operands, name, t):
        return self._collective(operands, [t], [t], warps.reduce, name)
