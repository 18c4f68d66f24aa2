"""A loaded module, and the scheduler that runs its kernels."""

import re

import numpy as np

from tests.gpu.simulator.faults import Deadlock, Fault
from tests.gpu.simulator.flow import entry_block
from tests.gpu.simulator.memory import Memory
from tests.gpu.simulator.parser import Listing, Module, place_tables
from tests.gpu.simulator.races import describe
from tests.gpu.simulator.threads import Group, Launch

_THREADS_AT_ONCE, _BYTES_AT_ONCE = 1 << 14, 1 << 23
_MOST_SHARED_BYTES = 48 * 1024
_PATIENCE = 1024  # turns until the threads that have waited longest get one, in case the others spin on them


class Program:
    def __init__(self, ptx):
        self._module, self._table_memory, self._decoded = Module(ptx), Memory(), {}
        self._tables = place_tables(self._module, self._table_memory)
        # Each kernel's name, and the number of its parameters.
        self.kernels = {name: len(f.parameters) for name, f in self._module.functions.items() if f.is_kernel}

    def launch(self, memory, name, blocks, threads, arguments, step_limit=20_000_000, axes=None):
        """Raises ValueError for a launch that the driver would refuse. `axes` parts blocks and threads in three."""
        if self.kernels.get(name) != len(arguments):
            raise ValueError(f"there is no kernel {name} of {len(arguments)} parameters")
        entry, variables = self._decode(name)
        shared = sum(-(-v.size // v.align) * v.align for v in variables if v.space == "shared")
        _check_limits(self._module.functions[name].directives, blocks, threads, shared)
        launch = Launch(memory, self._table_memory, blocks, threads, arguments, axes)
        footprint = 1 + shared + launch.stride * sum(v.size for v in variables if v.space != "shared")
        at_once = max(min(_THREADS_AT_ONCE // launch.stride, _BYTES_AT_ONCE // footprint), 1)
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                launch.begin(first, min(at_once, blocks - first), variables)
                _run(launch, name, entry, step_limit)

    def _decode(self, name):
        if name not in self._decoded:
            listing = Listing(self._module, name, self._tables)
            variables = [v for v in listing.variables if v.space in ("shared", "local", "param")]
            self._decoded[name] = entry_block(listing.instructions), variables
        return self._decoded[name]


def _check_limits(directives, blocks, threads, shared):
    bounds = {kind: int(count) for kind, count in re.findall(r"\.(maxntid|reqntid)\s+(\d+)", directives)}
    if not 1 <= threads <= min(bounds.get("maxntid", 1024), 1024) or bounds.get("reqntid", threads) != threads:
        raise ValueError(f"a block of this kernel cannot have {threads} threads")
    if not 1 <= blocks < 2**31:
        raise ValueError(f"a launch cannot have {blocks} blocks")
    if shared > _MOST_SHARED_BYTES:
        raise ValueError(f"a kernel cannot have {shared} bytes of static shared memory")


def _run(launch, name, entry, steps_left):
    """The threads at the block of lowest rank run next, so that those behind catch up."""
    group, live, turn = Group(launch, np.flatnonzero(launch.alive)), set(), 0
    ready, waiting = {entry: group.ids}, {}

    def send(ids, block):
        for queue in (ready, waiting):
            if block in queue:
                ids = np.sort(np.concatenate([queue.pop(block), ids]), kind="stable")
        ready[block] = ids

    while ready:
        turn += 1
        block = min(ready) if turn % _PATIENCE else next(iter(ready))
        if (ids := ready.pop(block)) is not group.ids:
            group.save(live)
            group = Group(launch, ids)
        if block.gate and not (free := block.gate(group)).all():
            if free.any():
                ready[block] = ids[free]
            _wait(waiting, block, ids[~free])
            continue
        try:
            for step in block.steps:
                step.run(group)
        except Fault as fault:
            raise type(fault)(f"{fault}, in `{step.text}` of {name}") from None
        if (steps_left := steps_left - len(block.steps) - 1) < 0:
            raise Deadlock(f"{name} does not end within the step limit")
        live = block.live_out
        if not block.successors:
            group.exit()
            for gate in list(waiting):
                send(waiting.pop(gate), gate)
        elif block.condition is None or (taken := np.count_nonzero(flags := group[block.condition])) == len(flags):
            send(ids, block.successors[0])
        elif not taken:
            send(ids, block.successors[1])
        else:
            send(ids[flags], block.successors[0])
            send(ids[~flags], block.successors[1])
        if len(ids) > 1024:
            group.keep_only(live)
    if waiting:
        places = (f"{describe(Group(launch, ids).names[0])} at `{b.steps[0].text}`" for b, ids in waiting.items())
        raise Deadlock(f"threads of {name} wait for others that never come: {', '.join(places)}")


def _wait(waiting, block, ids):
    waiting[block] = np.union1d(waiting[block], ids) if block in waiting else ids
