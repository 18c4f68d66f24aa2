"""`data_parallel`: each rank applies a function to its shard of a batch, and all get the result for the whole."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

from tracegrad import tree
from tracegrad.distributed import results, shards
from tracegrad.distributed.replicas import same_on_all_ranks
from tracegrad.distributed.results import REDUCTIONS, Rule
from tracegrad.distributed.shards import AUTOMATIC, KEY
from tracegrad.distributed.world import rank, size
from tracegrad.errors import UnsupportedError
from tracegrad.ops import Expr
from tracegrad.pickling import wraps
from tracegrad.trace import (
    Cell,
    Form,
    Recording,
    Tracer,
    assign,
    current_trace,
    is_value,
    lift,
    record,
    split,
    traceable,
    user_errors,
    wrap,
)
from tracegrad.transforms.bodies import values_of
from tracegrad.transforms.derivative import Gradient, gradient_log
from tracegrad.transforms.vmap import axes_of_leaves
from tracegrad.transforms.wrapped import differentiated_positions

P = ParamSpec("P")
R = TypeVar("R")
_FIRST_IS_WHOLE = "data_parallel leaves the first argument whole, as the parameters; if it is a batch, pass in_axes=0"


class _Options(NamedTuple):
    in_axes: Any
    out_axes: Any
    reduction: str
    sharded: bool
    bucket_bytes: int


@overload
def data_parallel(f: Callable[P, R], in_axes: Any = ..., **options: Any) -> Callable[P, R]: ...
@overload
def data_parallel(**options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def data_parallel(  # type: ignore[misc]
    f: Callable[..., Any] | None = None,
    in_axes: Any = AUTOMATIC,
    *,
    out_axes: Any = None,
    reduction: str = "mean",
    sharded: bool = False,
    bucket_bytes: int = 2**20,
) -> Any:
    """A function that all ranks call with one batch. Each applies `f` to its shard, and gets the result for the whole.

    in_axes: as for `vmap`, with "key" for a key that is to differ between ranks. By default the first argument is
        whole, unless `f` is a gradient with `wrt`; in the others, arrays are sharded along axis 0 and keys differ
    out_axes: a tree like the result, or like its upper levels, with "mean" or "sum" for one over the examples, an axis
        for an array that has an entry for each, and None for gradients and float scalars
    reduction: whether those are means or sums over the examples
    sharded: each rank passes only its own examples, however many
    bucket_bytes: smaller arrays are joined into messages of about this size
    """
    options = _Options(
        tuple(in_axes) if isinstance(in_axes, list) else in_axes,
        out_axes,
        reduction,
        bool(sharded),
        operator.index(bucket_bytes),
    )
    with user_errors():
        if not isinstance(in_axes, str) or in_axes != AUTOMATIC:
            shards.require_axes(in_axes, "in_axes", [KEY])
        shards.require_axes(out_axes, "out_axes", REDUCTIONS)
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        if bucket_bytes < 0:
            raise ValueError(f"bucket_bytes must not be negative, but is {bucket_bytes}")
    if f is None:
        return partial(data_parallel, **options._asdict())
    if not callable(f):
        raise TypeError(f"data_parallel takes a function, not a {type(f).__name__}")

    @wraps(f, "distributed.data_parallel", **options._asdict())
    def on_all_ranks(*args: Any, **kwargs: Any) -> Any:
        with user_errors():
            return _apply(lambda: (f, options), args, kwargs)

    return on_all_ranks


@traceable
def _apply(
    given: Callable[[], tuple[Callable[..., Any], _Options]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    f, options = given()  # hidden from `traceable`, which would take a callable dataclass apart
    if gradient_log.get() is not None:
        raise UnsupportedError("data_parallel cannot be nested, since a shard is no batch that all ranks have")
    leaves, structure = tree.flatten((args, kwargs), sparse="leaf")
    positional, keywords = map(tree.paths, structure.children)
    names = [*(f"args{path}" for path in positional), *(f"kwargs{path}" for path in keywords)]
    in_axes, differentiated = options.in_axes, differentiated_positions(f, len(args))
    if in_axes == AUTOMATIC:
        whole = [] if differentiated == [] else [0, *(differentiated or ())]
        in_axes = tuple(None if position in whole else AUTOMATIC for position in range(len(args)))
    axes = axes_of_leaves(in_axes, args, "in_axes", "the positional arguments", "leaf") + [AUTOMATIC] * len(keywords)
    axes = shards.settled_axes(leaves, axes, names)

    batch = [i for i, axis in enumerate(axes) if axis not in (None, KEY)]
    if not batch:
        hint = _FIRST_IS_WHOLE if options.in_axes == AUTOMATIC else "in_axes selects none"
        raise ValueError(f"there is no array to shard: {hint}")
    first = tree.leaves(args[:1]) if options.in_axes == AUTOMATIC and differentiated is None else []
    may_be_batch = bool(first) and all(_is_as_long(leaf, leaves[batch[0]]) for leaf in first)
    shard, parts = shards.take(
        [leaves[i] for i in batch], [axes[i] for i in batch], [names[i] for i in batch], options.sharded
    )
    leaves = [_own_key(leaf) if axis == KEY else leaf for leaf, axis in zip(leaves, axes, strict=True)]
    arrays, skeleton = split(parts, is_value, "whole")
    rules: list[Rule] = []

    def on_shard(*tracers: Tracer) -> Any:
        own, examples = dict(zip(batch, skeleton.fill(tracers), strict=True)), [x.value for x in tracers]
        positional, named = tree.unflatten(structure, [own.get(i, leaf) for i, leaf in enumerate(leaves)])
        with _logging_gradients() as log, _noting(_FIRST_IS_WHOLE if may_be_batch else None):
            values, returned = values_of(f(*positional, **named))
        if may_be_batch and _has_parameters_elsewhere(first, log):
            raise ValueError(
                "the function reads shared variables, and its first argument is as long as the batch. "
                f"{_FIRST_IS_WHOLE}, and otherwise in_axes=(None, 0, ...)"
            )
        result = returned.fill(wrap(lift(x), Form.SCALAR) if type(x) in (int, float, complex) else x for x in values)
        writes = results.write_rules(log)
        rules.extend([*results.result_rules(result, options.out_axes, options.reduction, examples, log), *writes])
        return result

    recording = record(on_shard, arrays)
    if not all(isinstance(target, Cell) for target in recording.writes):
        raise results.outside_write()
    outputs = current_trace().inline(recording.graph, [*map(lift, arrays), *_captures(recording)])
    outputs = results.combined(outputs, rules, shard, options.bucket_bytes)
    for cell, value in zip(recording.writes, outputs[recording.result_count :], strict=True):
        if cell.is_array or size() == 1:
            assign(cell, wrap(value))
    return recording.results.fill(map(wrap, outputs, recording.forms))


@contextmanager
def _logging_gradients() -> Iterator[list[Gradient]]:
    log: list[Gradient] = []
    token = gradient_log.set(log)
    try:
        yield log
    finally:
        gradient_log.reset(token)


@contextmanager
def _noting(note: str | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        if note:
            error.add_note(note)
        raise


def _is_as_long(leaf: Any, batch: Any) -> bool:
    return isinstance(leaf, Tracer) and isinstance(batch, Tracer) and lift(leaf).shape[:1] == lift(batch).shape[:1]


def _has_parameters_elsewhere(first: Sequence[Any], log: Sequence[Gradient]) -> bool:
    differentiated = {id(variable) for variable, _ in log}
    reads_variables = any(isinstance(state, Cell) and state.is_array for state in current_trace().state)
    return reads_variables and differentiated.isdisjoint(map(id, first))


def _own_key(key: Any) -> Any:
    from tracegrad.random.keys import fold_in

    return key if size() == 1 else fold_in(key, rank())


def _captures(recording: Recording) -> list[Expr]:
    """All that the function reads beside its shard. A stream is forked, which moves it on alike on all ranks."""
    if size() == 1:
        return [lift(source) for source in recording.captures]
    values = []
    for number, source in enumerate(recording.captures):
        if isinstance(source, Cell) and (forks := source.fork(size())) is not None:
            values.append(lift(forks[rank()]))
        else:
            values.append(same_on_all_ranks(lift(source), f"input {number}"))
    return values
