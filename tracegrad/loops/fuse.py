"""Groups nests into kernels, in one sweep.

Nests that share an outer axis form one kernel and run row by row, reductions included. Elementwise nests that follow a
matrix product become its epilogue. Steps keep an order, and a nest joins only a step that is no earlier than everything
it reads, so no cycle can arise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tracegrad.errors import GuardError
from tracegrad.loops import index as ix
from tracegrad.loops.costs import WORK_PER_NANOSECOND
from tracegrad.loops.followers import attach_followers
from tracegrad.loops.index import Integer
from tracegrad.loops.merge import merge_nests, register_buffers
from tracegrad.loops.nest import Check, Nest
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Contraction, Kernel, Product, Step, buffers
from tracegrad.loops.tiles import tiled_sum
from tracegrad.loops.turning import finest_cut_in_strips, in_order_of
from tracegrad.passes.running import is_excluded

# Below this, work is not worth cutting up: it stays in cache and on one thread.
SMALL_WORK = 4000 * WORK_PER_NANOSECOND
_ENOUGH_ROWS = 8
# In one kernel, stores included: LLVM's time grows faster than a function's length, and a GPU limits the arguments.
_MOST_EXPRESSIONS = 480
# A combining store may be cut across its reduced axes when each element of the result gets this many values.
_VALUES_PER_PARTIAL = 16


def _length(nest: Nest) -> int:
    return len(nest.scalars) + len(nest.stores)


class _Profile:
    """How some nests can be cut into rows, and how each buffer follows such a cut."""

    def __init__(self, nest: Nest) -> None:
        self.work, self.expressions = ix.estimate(nest.work), _length(nest)
        self.written = {store.buffer for store in nest.stores}
        self.locality: dict[Buffer, Integer] = {}
        self._note((buffer, nest.locality(buffer, index)) for buffer, index in nest.accesses())
        self.rows = finest_cut_in_strips(nest)
        carried = {load.buffer for load in nest.carried()}
        for buffer, offset, _, combine, fresh in nest.stores:
            few_values = ix.estimate(nest.elements) < _VALUES_PER_PARTIAL * ix.estimate(buffer.size)
            may_collide = not (fresh or combine or (ix.is_affine(offset) and ix.variables(offset) == {*nest.variables}))
            # The terms of a tiled sum stay together, so that its total can stay in a register.
            in_one_piece = combine and (few_values or (self.locality[buffer] != 1 and tiled_sum(nest)))
            if buffer in carried or in_one_piece or may_collide:
                self.rows = ix.gcd(self.rows, self.locality[buffer])

    def _note(self, localities: Iterable[tuple[Buffer, Integer]]) -> None:
        for buffer, parts in localities:
            self.locality[buffer] = ix.gcd(self.locality.get(buffer, parts), parts)

    def absorb(self, other: _Profile, shared: Iterable[Buffer]) -> bool:
        """Takes on `other` if both can follow one useful cut, which the `shared` and all passed buffers follow too."""
        rows = ix.gcd(self.rows, other.rows)
        for buffer in (*shared, *(self.written & other.locality.keys()), *(other.written & self.locality.keys())):
            rows = ix.gcd(rows, ix.gcd(self.locality[buffer], other.locality[buffer]))
        count, work = ix.estimate(rows), self.work + other.work
        useful = count >= _ENOUGH_ROWS or work <= SMALL_WORK * count or rows == self.rows == other.rows
        if not useful or self.expressions + other.expressions > _MOST_EXPRESSIONS:
            return False
        self.rows, self.work, self.expressions = rows, work, self.expressions + other.expressions
        self.written |= other.written
        self._note(other.locality.items())
        return True


class _Group:
    """A step in the making. Steps run in the order of their `place`."""

    def __init__(self, place: tuple[int, int], step: Step, profile: _Profile | None = None) -> None:
        self.place, self.step, self.profile = place, step, profile

    def admit(self, nest: Nest, profile: _Profile, shared: Sequence[Buffer] = ()) -> bool:
        step = self.step
        if isinstance(step, Product) and not shared and (fitting := _for_epilogue(step, nest)):
            step.epilogue.nests.append(fitting)
        elif isinstance(step, Kernel) and self.profile and self.profile.absorb(profile, shared):
            step.nests.append(nest)
        else:
            return False
        return True


def _for_epilogue(product: Product, nest: Nest) -> Nest | None:
    """A convolution's images lie channels last, so a nest that gives them the usual order must change its own."""
    if _fits_epilogue(product, nest):
        return nest
    if not isinstance(product, Contraction):
        return None
    turned = in_order_of(nest, {product.result, *(x.buffer for other in product.epilogue.nests for x in other.stores)})
    return turned if turned and _fits_epilogue(product, turned) else None


def _fits_epilogue(product: Product, nest: Nest) -> bool:
    nests, variables = product.epilogue.nests, nest.variables
    if not variables or variables[-1].extent != product.shape[-1] or nest.elements != product.result.size:
        return False
    if sum(map(_length, (*nests, nest))) > _MOST_EXPRESSIONS:
        return False
    own = nest.own_offset()
    written = {product.result, *(store.buffer for other in (*nests, nest) for store in other.stores)}
    elsewhere = {
        store.buffer for other in (*nests, nest) for store in other.stores if store.offset != other.own_offset()
    }
    if elsewhere.intersection(store.buffer for store in nest.stores) and not isinstance(product, Contraction):
        return False
    in_step = all(load.index == own and load.buffer not in elsewhere for load in nest.loads if load.buffer in written)
    return in_step and not any(store.combine or not store.fresh for store in nest.stores)


def _follows_in_line(group: _Group, nest: Nest) -> bool:
    """Scalar statements run in order, so a row of guards needs only one kernel."""
    if not isinstance(group.step, Kernel):
        return False
    if any(x.variables or x.changed_in_place() for x in (nest, *group.step.nests)):
        return False
    return all(buffer.size == 1 for buffer, _ in nest.accesses()) and not nest.sizes()


class _Fusion:
    def __init__(self, copied_from: Mapping[Buffer, Buffer]) -> None:
        self.copied_from = copied_from
        self.groups: list[_Group] = []
        self.barrier = _Group((0, 0), Kernel([]))  # nothing moves before the latest step that may have an effect
        self.writer: dict[Buffer, _Group] = {}
        self.reader: dict[Buffer, _Group] = {}
        self.last_user: dict[Buffer, _Group] = {}
        self.small_after: dict[int, _Group] = {}

    def _open(self, step: Step, profile: _Profile | None = None, after: _Group | None = None) -> _Group:
        number = len(self.groups) + 1
        self.groups.append(_Group((after.place[0] if after else number, number), step, profile))
        return self.groups[-1]

    def _latest(self, read: Iterable[Buffer]) -> _Group:
        return max([self.barrier, *(self.writer[b] for b in read if b in self.writer)], key=lambda group: group.place)

    def add_step(self, step: Step) -> None:
        group = self._open(step)
        if isinstance(step, Product):
            self.writer[step.result] = group
            self.last_user.update(dict.fromkeys((*step.a.reads(), *step.b.reads()), group))
        else:
            self.barrier = group

    def add_nest(self, nest: Nest) -> None:
        profile = _Profile(nest)
        read = nest.reads()
        group = self._open(Kernel([nest]), profile) if is_excluded("fusion") else self._place(nest, profile, read)
        if any(isinstance(s, Check) and issubclass(s.node.params["error"], GuardError) for s in nest.statements):
            self.barrier = group  # unless a guard holds, what follows it is another program's work
        for buffer in read:
            self.last_user[buffer] = max(self.last_user.get(buffer, group), group, key=lambda g: g.place)
        for buffer in profile.written:
            self.writer[buffer] = max(self.writer.get(buffer, group), group, key=lambda g: g.place)
        if group.profile:
            self.reader.update(dict.fromkeys(read, group))

    def _place(self, nest: Nest, profile: _Profile, read: list[Buffer]) -> _Group:
        sized = self._latest(nest.sizes())  # a size must be known before its kernel starts
        # So that a copy can prove needless, its original's readers come first too.
        changed = (b for buffer in nest.changed_in_place() for b in (buffer, self.copied_from.get(buffer)))
        users = (self.last_user[buffer] for buffer in changed if buffer in self.last_user)
        latest = max(self._latest(read), sized, *users, key=lambda group: group.place)
        if (latest is not sized or _follows_in_line(latest, nest)) and latest.admit(nest, profile):
            return latest
        for buffer in sorted(read, key=lambda buffer: -ix.estimate(buffer.bytes)):
            other = self.reader.get(buffer)
            if other and other.place > latest.place and other.admit(nest, profile, [buffer]):
                return other
        if profile.work > SMALL_WORK:
            return self._open(Kernel([nest]), profile)
        # Small work goes as early as it can, so that it does not come between nests that could fuse.
        small = self.small_after.get(latest.place[0])
        if not (small and small.place > latest.place and small.admit(nest, profile)):
            small = self.small_after[latest.place[0]] = self._open(Kernel([nest]), profile, after=latest)
        return small


def fuse(unfused: Sequence[Nest | Step], kept: set[Buffer], copied_from: Mapping[Buffer, Buffer]) -> list[Step]:
    """The steps, in order. The `kept` buffers are read afterwards. Some buffers start as a copy, to be changed."""
    fusion = _Fusion(copied_from)
    for item in unfused:
        if isinstance(item, Nest):
            fusion.add_nest(item)
        else:
            fusion.add_step(item)
    groups = sorted(fusion.groups, key=lambda group: group.place)
    uses = Counter(buffer for group in groups for buffer in buffers(group.step))
    uses.update(kept)
    for group in groups:
        step = group.step
        if isinstance(step, Kernel) and group.profile:
            step.rows = group.profile.rows if group.profile.work > SMALL_WORK else 1
            _finish_kernel(step, group.profile, {b for b in group.profile.written if uses[b] == 1})
        elif isinstance(step, Product):
            _finish_product(step, uses)
    steps = [group.step for group in groups]
    return steps if is_excluded("fusion") else attach_followers(steps)


def _finish_kernel(kernel: Kernel, profile: _Profile, internal: set[Buffer]) -> None:
    kernel.nests = merge_nests(kernel.nests, kernel.rows)
    kernel.registers = register_buffers(kernel.nests, internal)
    kernel.private = kernel.registers | {b for b in internal if ix.divides(kernel.rows, profile.locality[b])}


def _finish_product(product: Product, uses: Counter[Buffer]) -> None:
    epilogue = product.epilogue
    internal = {store.buffer for nest in epilogue.nests for store in nest.stores if uses[store.buffer] == 1}
    # A store that follows the last read of the result can have the same memory.
    candidates: list[Buffer] = []
    last_reader = max((i for i, nest in enumerate(epilogue.nests) if product.result in nest.reads()), default=None)
    unmerged, epilogue.nests = epilogue.nests, merge_nests(epilogue.nests, 1, keep_order=True)
    epilogue.private = epilogue.registers = register_buffers(epilogue.nests, internal)
    product.is_consumed = uses[product.result] == 1
    if product.is_consumed and last_reader is not None:
        candidates = [x.buffer for nest in unmerged[last_reader:] for x in nest.stores if x.offset == nest.own_offset()]
    like_result = (b for b in candidates if (b.dtype, b.size) == (product.result.dtype, product.result.size))
    product.lodged_in = next((buffer for buffer in like_result if buffer not in epilogue.registers), None)
