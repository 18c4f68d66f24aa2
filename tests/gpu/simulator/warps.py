"""What the lanes of a warp do together. By now, all that each lane's `members` mask names have arrived or exited."""

import numpy as np

from tests.gpu.simulator.integers import LOGIC
from tests.gpu.simulator.memory import poison

_LANES = np.arange(32, dtype=np.uint32)
_FOLDS = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}


def _by_warp(group, values, absent):
    table = np.full(group.launch.size, absent, values.dtype)
    table[group.ids] = values
    return table.reshape(-1, 32)


def _as_mask(flags):
    return np.packbits(flags, axis=1, bitorder="little").view(np.uint32)[:, 0]


def ballot(group, flags, members):
    return _as_mask(_by_warp(group, flags, False))[group.ids >> 5] & members


def arrived(group):
    return ballot(group, np.ones(1, bool), 2**32 - 1)


def running(group):
    return _as_mask(group.launch.alive.reshape(-1, 32))[group.ids >> 5]


def shuffle(group, mode, value, operand, control, members):
    """Also says whether the source lane was in range. A lane that takes no part gives poison."""
    lane, operand, segment = group.ids & 31, operand & 31, control >> 8 & 31
    limit = (lane & segment) | (control & 31 & ~segment)
    if mode == "idx":
        source = (lane & segment) | (operand & ~segment)
    else:
        source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, operand)
    in_range = source >= limit if mode == "up" else source <= limit
    source = np.where(in_range, source, lane)
    nothing = poison(np.uint32)
    fetched = _by_warp(group, value, nothing).ravel()[group.ids - lane + source]
    return np.where(members >> source & 1, fetched, nothing), in_range


def vote(group, mode, flags, members):
    ayes, noes = ballot(group, flags, members), ballot(group, ~flags, members)
    return {"ballot": ayes, "any": ayes != 0, "all": noes == 0, "uni": (ayes == 0) | (noes == 0)}[mode]


def match(group, value, members):
    return _as_mask(_by_warp(group, value, 0)[group.ids >> 5] == value[:, None]) & arrived(group) & members


def reduce(group, name, value, members):
    taking_part = ((arrived(group) & members)[:, None] >> _LANES & 1) != 0
    info = np.iinfo(value.dtype)
    identity = {"min": info.max, "max": info.min, "and": info.max}.get(name, 0)
    lanes = _by_warp(group, value, 0)[group.ids >> 5]
    return _FOLDS[name].reduce(lanes, axis=1, dtype=value.dtype, where=taking_part, initial=identity)
