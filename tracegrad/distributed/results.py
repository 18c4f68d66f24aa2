"""Makes the whole batch's results of those that each rank has for its shard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracegrad import ops, tree
from tracegrad.distributed.buckets import Term, summed
from tracegrad.distributed.collectives import summed_as
from tracegrad.distributed.shards import Shard
from tracegrad.distributed.world import size
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Value
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, is_inexact, real_dtype
from tracegrad.ops import Expr
from tracegrad.trace import Cell, Tracer, current_trace, is_value, lift
from tracegrad.transforms.bodies import require_no_lists, type_name
from tracegrad.transforms.derivative import Gradient
from tracegrad.transforms.vmap import axes_of_leaves

MEAN, SUM = REDUCTIONS = ("mean", "sum")


class Rule(NamedTuple):
    """What becomes of one result, or of one write."""

    name: str
    reduction: str | None  # with an axis, how the cost is reduced that this is a gradient of
    axis: int | None = None  # along which it has an entry for each example
    turn: float = float("inf")  # gradients are sent as the backward pass ends them, and the rest after


def result_rules(
    results: Any, out_axes: Any, reduction: str, shards: Iterable[Value], log: Sequence[Gradient]
) -> list[Rule]:
    """At the end of the function's own trace. Shapes cannot tell a gradient from an array with a row an example."""
    require_no_lists(results, "data_parallel")
    leaves, structure = tree.flatten(results, sparse="whole")
    given = axes_of_leaves(out_axes, results, "out_axes", "the result", "whole")
    gradients, of_examples = _gradients(log), _descendants(shards)
    rules = []
    for leaf, how, path, part in zip(leaves, given, tree.paths(structure), tree.sparse_parts(structure), strict=True):
        if not is_value(leaf):
            continue
        x, name = lift(leaf), f"result{path}"
        turn, variable = gradients.get(x.value, (float("inf"), None))
        is_by_examples = isinstance(variable, Tracer) and lift(variable).value in of_examples
        described = f"{name} is {type_name(x.value.type)}"
        if part in ("indices", "indptr"):
            rules.append(Rule(name, None))
        elif part and (variable is None or is_by_examples or how not in (None, *REDUCTIONS)):
            raise UnsupportedError(f"{name} is sparse, and each rank may have another pattern; return it dense")
        elif how is not None and how not in REDUCTIONS:
            if not -x.ndim <= how < x.ndim:
                raise ValueError(f"out_axes is {how}, but {described}")
            rules.append(Rule(name, reduction if is_by_examples else None, int(how) % x.ndim, turn))
        elif how or (is_inexact(x.dtype) and not is_by_examples and (variable is not None or not x.ndim)):
            rules.append(Rule(name, how or reduction, None, turn))
        else:
            kind = "a gradient by the batch" if is_by_examples else "neither a gradient nor a float scalar"
            raise TypeError(
                f"{described} and {kind}, so data_parallel cannot tell how to combine the ranks'. Say so in out_axes: "
                "'mean' or 'sum' for one over the examples, or the axis that has an entry for each. Clip gradients "
                "and update parameters outside the function"
            )
    return rules


def write_rules(log: Sequence[Gradient]) -> list[Rule]:
    """At the end of the function's own trace: one for each shared variable that it has written, and each stream."""
    trained, of_gradients = {id(variable) for variable, _ in log}, _descendants(_gradients(log))
    rules = []
    for state, value in current_trace().writes.items():
        if not isinstance(state, Cell):
            raise outside_write()
        if state.is_array and (id(state) in trained or value in of_gradients):
            raise UnsupportedError(
                f"under data_parallel, each rank would update {state!r} with the gradient of its own shard; "
                "wrap only the gradient, and update outside: optimizer.update(data_parallel(tg.grad(...))(...), ...)"
            )
        if state.is_array and not is_inexact(value.dtype):
            raise UnsupportedError(
                f"under data_parallel, what ranks write to a shared variable is averaged, which {state!r} cannot be; "
                "update it outside the function"
            )
        rules.append(Rule(repr(state), MEAN) if state.is_array else Rule("stream", None))
    return rules


def outside_write() -> Exception:
    return UnsupportedError(
        "under data_parallel the function cannot write to its arguments or to arrays from outside, since each rank "
        "would write something else; write to a .copy(), and return it"
    )


def _gradients(log: Sequence[Gradient]) -> dict[Value, tuple[float, Any]]:
    """Those of the innermost trace, each with its turn and its variable."""
    trace = current_trace()
    return {x.value: (turn, variable) for turn, (variable, x) in enumerate(log) if getattr(x, "owner", None) is trace}


def _descendants(values: Iterable[Value]) -> set[Value]:
    found = set(values)
    for node in current_trace().nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def combined(values: Sequence[Expr], rules: Sequence[Rule], shard: Shard, bucket_bytes: int) -> list[Expr]:
    values = [_as_result(x, rule, shard) for x, rule in zip(values, rules, strict=True)]
    if size() == 1:
        return values
    weight, parts, terms = _weight(shard), list(values), {}
    for i in sorted(range(len(rules)), key=lambda i: rules[i].turn):
        rule = rules[i]
        if rule.reduction or rule.axis is not None:
            parts[i] = _own_part(values[i], rule, shard, weight)
            if rule.axis is None or shard.total is not None:
                terms[i] = Term(f"{rule.reduction} of {rule.name}", parts[i])
    # Counts travel with the rest. To wait for them first would keep the buckets from starting early.
    counts = [Term("count", current_trace().size(shard.count))] if shard.total is None else []
    context = f"a batch of {shard.total}" if isinstance(shard.total, int) else ""
    sums = summed([*terms.values(), *counts], bucket_bytes, context)
    for i, x in zip(terms, sums, strict=False):
        parts[i] = x
    if counts:
        problem = "data_parallel was given no examples: every rank's shard is empty"
        share = 1 / ops.check(sums[-1], sums[-1] > 0, error=ValueError, message=problem).astype(FLOAT64)
        parts = [_scaled(x, share) if rule.reduction == MEAN else x for x, rule in zip(parts, rules, strict=True)]
    return [x.astype(like.dtype) for x, like in zip(parts, values, strict=True)]


def _weight(shard: Shard) -> Expr:
    """This rank's share of the examples; or their number, if it does not know the others'."""
    count = current_trace().size(shard.count).astype(FLOAT64)
    if shard.total is None:
        return count
    total = current_trace().size(shard.total).astype(FLOAT64)
    # Without any examples each rank has the plain function's result, so that is their mean too.
    return ops.select(total > 0, count / ops.maximum(total, 1), count.full_like(1 / size()))


def _own_part(x: Expr, rule: Rule, shard: Shard, weight: Expr) -> Expr:
    """The whole batch's result is the sum of these, unless examples stay with their ranks."""
    x = x.astype(INT64 if x.dtype == BOOL else summed_as(x.dtype))
    if rule.reduction == MEAN:
        x = _scaled(x, weight)
    if rule.axis is not None:
        x = ops.slice_axis(x, rule.axis, 0, shard.count)
        return x if shard.total is None else ops.pad_axis(x, rule.axis, shard.start, shard.total)
    if isinstance(shard.count, int) and shard.count > 0:
        return x
    return ops.select((weight > 0).broadcast_to(x.shape), x, x.full_like(0))


def _scaled(x: Expr, factor: Expr) -> Expr:
    return x * factor.astype(real_dtype(x.dtype)).astype(x.dtype).broadcast_to(x.shape)


def _as_result(x: Expr, rule: Rule, shard: Shard) -> Expr:
    """In the dtype that NumPy's sum or mean would give, and with its examples counted."""
    if rule.axis is not None:
        found, shown = x.shape[rule.axis], shard.shown
        if isinstance(found, int) and isinstance(shown, int) and found != shown:
            raise ValueError(
                f"out_axes is {rule.axis} for {rule.name}, which has {found} entries along it for {shown} examples"
            )
        return x.fitted((*x.shape[: rule.axis], shown, *x.shape[rule.axis + 1 :]))
    if rule.reduction == MEAN and not is_inexact(x.dtype):
        return x.astype(FLOAT64)
    return x.astype(INT64) if rule.reduction == SUM and x.dtype == BOOL else x
