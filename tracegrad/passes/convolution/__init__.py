"""Brings the convolutions that no library has claimed down to contractions and loops, and lays their images out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tracegrad import ops
from tracegrad.ir import Graph, Op, Shape, Value
from tracegrad.ir.dtypes import is_float
from tracegrad.ir.graph import Params
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Convolution, Sliding
from tracegrad.ops.index_maps import Ints
from tracegrad.passes.convolution import cells, dilated, direct, phases, thin, volumes, winograd
from tracegrad.passes.convolution.channels import ChannelsLast
from tracegrad.passes.rewrite import Rule, Rules
from tracegrad.passes.running import is_excluded
from tracegrad.passes.sweep import map_nested

_FEWEST_FFT_TAPS = 64  # below which the direct sum is worth keeping for its accuracy

RULES = Rules({ops.fold: [ops.fold.decompose]})  # type: ignore[list-item]


def _shortest_strides(w: Any, y: Shape, sliding: Sliding) -> Ints:
    """A stride that is never taken still sizes the phases of a transpose, so it is cut down to the window."""
    axes = zip(y[2:], w[2:], sliding.strides, sliding.dilations, strict=True)
    return tuple(min(stride, (size - 1) * step + 1) if count == 1 else stride for count, size, stride, step in axes)


def _on_plain_operands(op: Convolution) -> Rule:
    def in_dtype_of_sums(a: Expr, b: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
        if 0 in (*a.shape, *b.shape, *shape):
            return a.builder.full(shape, 0, a.dtype)
        dtype = sliding.sum_dtype(a.dtype) if is_float(a.dtype) else a.dtype
        _, w, y = op.by_role([a.shape, b.shape], shape)
        strides = _shortest_strides(w, y, sliding)
        if (dtype, strides) == (a.dtype, sliding.strides):
            return None
        params: dict[str, Any] = {"sliding": sliding._replace(strides=strides, precision=None), "shape": shape}
        return a.builder.apply(op, [a.astype(dtype), b.astype(dtype)], params)[0].astype(a.dtype)

    return in_dtype_of_sums


def _by_fft(op: Convolution) -> Rule:
    def by_fft(a: Expr, b: Expr, sliding: Sliding, shape: Shape) -> Expr | None:
        algo, (_, w, _) = sliding.algos[op.role] or "guess", op.by_role([a.shape, b.shape], shape)
        if not (is_float(a.dtype) and algo.startswith(("fft", "guess", "time", "deterministic"))):
            return None
        if not algo.startswith("fft") and math.prod(direct.fixed(w)[2:]) < _FEWEST_FFT_TAPS:
            return None
        from tracegrad.passes.convolution import fft

        return fft.transformed(op, a, b, sliding, shape, is_forced=algo.startswith("fft"))

    return by_fft


# The first rule that applies is taken.
RULES[ops.conv] = [_on_plain_operands(ops.conv), partial(thin.output, tiled=False), direct.output]
RULES[ops.conv_filters] = [_on_plain_operands(ops.conv_filters), partial(thin.filters, tiled=False), direct.filters]
RULES[ops.conv_image] = [_on_plain_operands(ops.conv_image), phases.image]


def cpu_rules() -> Rules:
    rules = Rules(RULES)
    algorithms: dict[Convolution, tuple[list[Rule], list[Rule]]] = {
        ops.conv: ([winograd.output, volumes.output, dilated.output], [thin.output, direct.output]),
        ops.conv_filters: (
            [winograd.filters, volumes.filters, dilated.filters],
            [thin.filters, direct.many_filters, direct.filters],
        ),
    }
    for op, (by_winograd, plain) in algorithms.items():
        fast = {"fft_convolution": [_by_fft(op)], "winograd": by_winograd}
        allowed = (rule for name, group in fast.items() if not is_excluded(name) for rule in group)
        rules[op] = [_on_plain_operands(op), *allowed, *plain]
    rules[ops.conv_image] = [_on_plain_operands(ops.conv_image), cells.image, phases.image]
    return rules


class _Lowering(ChannelsLast):
    def emit(self, op: Op, inputs: Sequence[Value], params: Params) -> Sequence[Value]:
        results = super().emit(op, inputs, params)
        if op is ops.conv_filters:  # an optimizer's arrays should not follow its layout
            self.channels.pop(results[0], None)
        return results

    def nested(self, graph: Graph) -> Graph:
        return graph


def lower_convolutions(graph: Graph, rules: Rules) -> Graph:
    """The same graph if it has none; otherwise one whose pairs of transposes are left to `simplify`."""
    graph = map_nested(graph, lambda nested: lower_convolutions(nested, rules))
    return _Lowering(rules).rebuild(graph) if any(node.op in rules for node in graph.nodes) else graph
