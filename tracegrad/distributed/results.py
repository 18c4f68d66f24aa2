"""Makes the whole batch's results of those that each rank has for its shard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracegrad import ops, tree
from tracegrad.distributed.buckets import Term, summed
from tracegrad.distributed.shards import Shard
from tracegrad.distributed.world import size
from tracegrad.errors import UnsupportedError
from tracegrad.ir import Value
from tracegrad.ir.dtypes import BOOL, FLOAT64, INT64, DType, accumulator, is_inexact, real_dtype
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
    trace = current_trace()
    count, has_examples = trace.size(shard.count), trace.size(shard.count) > 0
    if shard.total is None:
        (total,) = summed([Term("count", count)], 0)
        problem = "data_parallel was given no examples: every rank's shard is empty"
        total = ops.check(total, total > 0, error=ValueError, message=problem)
    else:
        # Without any examples each rank has the plain function's result, so that is their mean too.
        is_empty = ops.equal(total := trace.size(shard.total), 0)
        count, total = ops.select(is_empty, count + 1, count), ops.select(is_empty, total + size(), total)
        has_examples = count > 0
    weight = count.astype(FLOAT64) / total.astype(FLOAT64)
    may_be_empty = not isinstance(shard.count, int) or shard.count == 0

    terms = {}
    for i in sorted(range(len(rules)), key=lambda i: rules[i].turn):
        x, rule = values[i].astype(_summable(values[i].dtype)), rules[i]
        if rule.reduction == MEAN:
            x = x * weight.astype(real_dtype(x.dtype)).astype(x.dtype).broadcast_to(x.shape)
        if rule.axis is not None:
            x = ops.slice_axis(x, rule.axis, 0, shard.count)
            if shard.total is None:
                values[i] = x.astype(values[i].dtype)
            else:
                terms[i] = Term(rule.name, ops.pad_axis(x, rule.axis, shard.start, shard.total))
        elif rule.reduction:
            x = ops.select(has_examples.broadcast_to(x.shape), x, x.full_like(0)) if may_be_empty else x
            terms[i] = Term(f"{rule.reduction} of {rule.name}", x)
    context = f"a batch of {shard.total}" if isinstance(shard.total, int) else ""
    for i, x in zip(terms, summed(list(terms.values()), bucket_bytes, context), strict=True):
        values[i] = x.astype(values[i].dtype)
    return values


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


def _summable(dtype: DType) -> DType:
    return INT64 if dtype == BOOL else accumulator(dtype)
