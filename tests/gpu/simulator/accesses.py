"""Loads, stores and atomics, with every check. Values travel as one row of bytes for each thread."""

import itertools

import numpy as np

from tests.gpu.simulator import races
from tests.gpu.simulator.faults import Misaligned, OutOfBounds, Race, UninitializedRead
from tests.gpu.simulator.floats import flush
from tests.gpu.simulator.integers import LOGIC
from tests.gpu.simulator.memory import SLOT_BITS, poison_at
from tests.gpu.simulator.parser import VARIABLE_BITS

# Where each space lies among the generic addresses. The parameters of a call are kept like local variables.
WINDOWS = {None: 0, "global": 0, "const": 0, "shared": 1 << 40, "local": 2 << 40, "param": 3 << 40}
_ALLOCATIONS = 256 << SLOT_BITS
ATOMICS = {
    **LOGIC,
    "add": lambda old, x: flush(flush(old) + flush(x)) if old.dtype == np.float32 else old + x,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, x: x,
    "inc": lambda old, x: np.where(old >= x, 0, old + 1),
    "dec": lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
}


def _locate(group, space, addresses, width, overhang=0):
    """Yields each region that is touched, which threads touch it, and at what offsets."""
    addresses = addresses + WINDOWS[space] if WINDOWS[space] else addresses
    low, high = int(addresses.min()), int(addresses.max())
    bits = SLOT_BITS if low >= _ALLOCATIONS else VARIABLE_BITS
    if low >> bits == high >> bits:
        yield _place(group, space, addresses, slice(None), low, high, width, overhang)
        return
    for slot in np.unique(addresses >> bits):
        part = addresses[chosen := addresses >> bits == slot]
        yield _place(group, space, part, chosen, int(part.min()), int(part.max()), width, overhang)


def _place(group, space, addresses, chosen, low, high, width, overhang):
    region, ids = group.launch.find(low), group.ids[chosen]
    if space not in (None, region.space):
        raise OutOfBounds(f"an access to {space} memory lands in {region}")
    offsets = addresses - region.start
    if low < region.start or high + width > region.start + region.size + overhang:
        outside = (offsets < 0) | (offsets + width > region.size + overhang)
        _blame(OutOfBounds, group, chosen, outside, f"touches {width} bytes outside", region, offsets)
    if width > region.align or np.bitwise_or.reduce(offsets) & (width - 1):
        askew = (offsets % width != 0) | (width > region.align)
        _blame(Misaligned, group, chosen, askew, f"needs an alignment of {width} in", region, offsets)
    if region.space == "shared":
        offsets = offsets + group.blocks[chosen] * region.pitch
    elif region.space in ("local", "param"):
        offsets = offsets + ids * region.pitch
    return region, chosen, offsets if len(offsets) == len(ids) else offsets.repeat(len(ids))


def _blame(fault, group, chosen, guilty, deed, region, offsets):
    first = np.argmax(guilty)
    raise fault(f"{races.describe(group.names[chosen][first])} {deed} {region}, at offset {offsets[first]}")


def _note(group, region, chosen, kind, offsets, width, stored=None):
    if region.space == "const" and kind.endswith("write"):
        raise OutOfBounds(f"a write to {region}")
    if region.space in ("global", "shared"):
        clocks = (clock[chosen] for clock in group.synced())
        access = races.Access(offsets, width, group.names[chosen], *clocks, group.launch.time)
        races.check(group.launch.histories.setdefault(region, {}), region, kind, access, stored)


def _rows(array, width):
    return array.view(f"u{width}" if width <= 8 else f"V{width}")


def _require_written(group, region, chosen, offsets, width, partly):
    """With `partly`, one written byte is enough, and the others are poison."""
    written = region.written.reshape(-1, width).take(offsets // width, axis=0)
    if np.count_nonzero(written) == written.size:
        return
    missing = ~(written.any(axis=1) if partly else written.all(axis=1))
    if missing.any() and not group.launch.failed:
        _blame(UninitializedRead, group, chosen, missing, "reads unwritten bytes of", region, offsets % region.pitch)
    unwritten = (offsets[:, None] + np.arange(width))[~written]
    region.data[unwritten] = poison_at(unwritten)


def load(group, space, addresses, width, strong, cached):
    """A strong load of a word may be that of the byte or half inside it, before a compare-and-swap."""
    rows, around = np.empty((len(group.ids), width), np.uint8), strong and width == 4
    for region, chosen, offsets in _locate(group, space, addresses, width, 3 * around):
        _note(group, region, chosen, "strong read" if strong else "read", offsets, width)
        if cached:
            _require_unchanged(group, region, chosen, offsets, width)
        _require_written(group, region, chosen, offsets, width, around)
        rows[chosen] = region.data.reshape(-1, width).take(offsets // width, axis=0)
    return rows


def _require_unchanged(group, region, chosen, offsets, width):
    """No barrier refreshes the cache behind `ld.global.nc`, so the reader is like a stranger to every writer."""
    nobody = np.full(len(offsets), 1 << 60)
    for kind, history in group.launch.histories[region].items():
        if kind.endswith("write") and history.unordered(races.Access(offsets, width, nobody, nobody, nobody, 0)).any():
            raise Race(f"a non-coherent load reads what this launch wrote to {region}")


def store(group, space, addresses, rows, strong):
    width = rows.shape[1]
    for region, chosen, offsets in _locate(group, space, addresses, width):
        stored = rows[chosen] if len(rows) > 1 else rows
        _note(group, region, chosen, "strong write" if strong else "write", offsets, width, stored)
        index, cells = offsets // width, _rows(region.data, width)
        cells[index] = _rows(stored, width)[:, 0]
        _rows(region.written, width)[index] = _rows(np.ones(width, bool), width)
        if not strong and (lost := region.data.reshape(-1, width).take(index, axis=0) != stored).any():
            _blame(Race, group, chosen, lost.any(axis=1), "and another write to", region, offsets % region.pitch)


def atomic(group, space, addresses, name, operands):
    """Threads take their turns in a shuffled order, so that nothing comes to rely on one."""
    dtype, count = operands[0].dtype, len(group.ids)
    width, old = dtype.itemsize, np.empty(count, dtype)
    around = name == "cas" and width == 4
    for region, chosen, offsets in _locate(group, space, addresses, width, 3 * around):
        _note(group, region, chosen, "strong write", offsets, width)
        if name != "exch":
            _require_written(group, region, chosen, offsets, width, around)
        order = group.launch.random.permutation(len(offsets))
        cells, index = region.data.view(dtype), offsets[order] // width
        values = (np.broadcast_to(x, count)[chosen][order] for x in operands)
        before = cells[index]
        seen = _swap(cells, index, *values) if name == "cas" else _update(cells, index, ATOMICS[name], *values)
        old[np.arange(count)[chosen][order]] = seen
        touched = index[:, None] * width + np.arange(width)
        if around:
            touched = touched[(before ^ cells[index]).view(np.uint8).reshape(-1, width) != 0]
            if (touched % region.pitch >= region.size).any():
                raise OutOfBounds(f"a compare-and-swap changes bytes past the end of {region}")
        region.written[touched] = True
    if name == "cas" and width == 8 and addresses[0] == group.launch.record:
        group.launch.failed = True
    return old


def _update(cells, index, function, values):
    """In rounds, each of which takes one thread for each cell."""
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    order, old = order[np.argsort(turn, kind="stable")], np.empty_like(values)
    for start, stop in itertools.pairwise([0, *np.cumsum(np.bincount(turn))]):
        now = order[start:stop]
        old[now] = cells[index[now]]
        cells[index[now]] = function(old[now], values[now])
    return old


def _swap(cells, index, expected, new):
    """Those that would change nothing go first, all at once; then one for each cell."""
    old, waiting = np.empty_like(new), np.arange(len(index))
    while len(waiting):
        old[waiting] = found = cells[index[waiting]]
        waiting = waiting[(found == expected[waiting]) & (found != new[waiting])]
        targets, winners = np.unique(index[waiting], return_index=True)
        cells[targets] = new[waiting[winners]]
        waiting = np.delete(waiting, winners)
    return old
