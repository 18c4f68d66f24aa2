"""The state of a launch, and of the threads that are at one instruction."""

import math
from functools import cached_property

import numpy as np

from tests.gpu.simulator.accesses import WINDOWS
from tests.gpu.simulator.memory import SLOT_BITS, Region, poison
from tests.gpu.simulator.parser import SPECIAL_REGISTERS, VARIABLE_BITS


class Launch:
    """Runs some blocks at a time. Their threads have consecutive ids, with gaps where a block's last warp is not full.

    The first argument is taken for the error record. Once a thread has `failed`, by swapping a number into it, the
    launch's results are void, and the others may read what that thread never wrote.
    """

    def __init__(self, memory, tables, blocks, threads, arguments, axes=None):
        self.axes = dict(zip(("ctaid", "tid"), axes or ((blocks, 1, 1), (threads, 1, 1)), strict=True))
        self.memory, self.tables, self.block_count, self.threads = memory, tables, blocks, threads
        self.arguments = b"".join((int(argument) % 2**64).to_bytes(8, "little") for argument in arguments)
        self.record, self.failed = arguments[0] if arguments else None, False
        self.stride = -(-threads // 32) * 32
        self.histories, self.variables, self.time = {}, {}, 1

    @cached_property
    def random(self):
        return np.random.default_rng(0)

    def begin(self, first_block, blocks, variables):
        self.first_block, self.size = first_block, blocks * self.stride
        self.alive = np.tile(np.arange(self.stride) < self.threads, blocks)
        self.running, self.total_running = np.full(blocks, self.threads), blocks * self.threads
        self.warp_synced, self.block_synced = np.zeros(self.size // 32, np.int64), np.zeros(blocks, np.int64)
        self.registers = {}
        for region in self.variables.values():
            self.histories.pop(region, None)
        for name, space, size, align, address, _ in variables:
            start, copies = WINDOWS[space] + address, blocks if space == "shared" else self.size
            self.variables[start >> VARIABLE_BITS] = Region(name, space, start, size, align, copies)

    def find(self, address):
        region = self.variables.get(address >> VARIABLE_BITS) or self.tables.regions.get(address >> SLOT_BITS)
        return region or self.memory.find(address)


class Group(dict):
    """Threads that run together, with a cache of their registers. An array of one element holds for all of them."""

    def __init__(self, launch, ids):
        self.launch, self.ids, self._fetched, self._synced = launch, ids, {}, None

    def __missing__(self, key):
        if key in SPECIAL_REGISTERS:
            value = self._special(key[1:]).astype(np.uint32)
        elif key in self.launch.registers:
            value = self.launch.registers[key]
            value = value if len(value) == 1 else value[self.ids]
        else:
            bits = int(key.rpartition(":")[2])  # LLVM leaves a register unset when it knows that nothing depends on it
            value = np.ones(1, bool) if bits == 1 else poison(f"u{bits // 8}")
        self[key] = self._fetched[key] = value
        return value

    def _special(self, name):
        if name.startswith("lane"):
            bit = 1 << (self.ids & 31)
            masks = {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "gt": -2 * bit, "ge": -bit}
            return self.ids & 31 if name == "laneid" else masks[name[-2:]]
        register, _, axis = name.partition(".")
        sizes, axis = self.launch.axes[register.removeprefix("n")], "xyz".index(axis)
        if register.startswith("n"):
            return np.array([sizes[axis]])
        return (self.names & 1023 if register == "tid" else self.names >> 10) // math.prod(sizes[:axis]) % sizes[axis]

    def keep_only(self, live):
        for key in self.keys() - live:
            del self[key]

    def save(self, live):
        registers, size = self.launch.registers, self.launch.size
        everyone = self.is_everyone()
        for key in self.keys() & live:
            if (value := self[key]) is self._fetched.get(key):
                continue
            if everyone and len(value) == 1:
                registers[key] = value
                continue
            if key not in registers:
                registers[key] = np.ones(size, bool) if value.dtype == bool else poison(value.dtype, size)
            elif len(registers[key]) == 1:
                registers[key] = registers[key].repeat(size)
            registers[key].view(value.dtype)[self.ids] = value

    @cached_property
    def blocks(self):
        return self.ids // self.launch.stride

    @cached_property
    def names(self):
        """Each thread's number in the whole launch: block * 1024 + thread."""
        return self.ids + self.blocks * (1024 - self.launch.stride) + self.launch.first_block * 1024

    def is_everyone(self):
        return len(self.ids) == self.launch.total_running

    def has_whole_blocks(self):
        return np.bincount(self.blocks)[self.blocks] == self.launch.running[self.blocks]

    def synced(self):
        """When each thread's warp, and its block, last passed a barrier."""
        if self._synced is None:
            self._synced = self.launch.warp_synced[self.ids >> 5], self.launch.block_synced[self.blocks]
        return self._synced

    def pass_warp_barrier(self, whole_warps):
        self.launch.warp_synced[self.ids[whole_warps] >> 5] = self.launch.time
        self.launch.time += 1
        self._synced = None

    def pass_block_barrier(self):
        self.launch.block_synced[self.blocks] = self.launch.time
        self.pass_warp_barrier(slice(None))

    def exit(self):
        self.launch.alive[self.ids] = False
        self.launch.total_running -= len(self.ids)
        self.launch.running -= np.bincount(self.blocks, minlength=len(self.launch.running))
