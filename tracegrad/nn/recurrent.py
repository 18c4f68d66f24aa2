"""Recurrent layers: plain, GRU and LSTM. Time comes first."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tracegrad import random
from tracegrad.ir.dtypes import INT64, accumulator, is_integer
from tracegrad.nn import masks
from tracegrad.nn.activations import relu, sigmoid
from tracegrad.nn.arguments import require_choice, shaped
from tracegrad.nn.geometry import with_fixed
from tracegrad.nn.recurrent_params import checked
from tracegrad.numpy.rules.operands import array, fixed_size, floating, is_literal, promote, require_all, scalar
from tracegrad.ops import Expr
from tracegrad.ops.labels import Recurrent
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.library import labelled
from tracegrad.transforms.loops import scan


@traceable
def rnn(
    params: Any,
    x: Any,
    state: Any = None,
    *,
    lengths: Any = None,
    activation: str = "tanh",
    dropout: Any = 0.0,
    key: Any = None,
) -> tuple[Tracer, Tracer]:
    """Recurrent layers of `h = activation(W x + b + U h + b')`, by "tanh" or "relu". Gives `(y, h)`; see `lstm`."""
    require_choice(activation, ("tanh", "relu"), "activation")
    y, h = _recur(f"rnn_{activation}", params, x, {"state": state}, lengths, dropout, key)
    return y, h


@traceable
def gru(
    params: Any, x: Any, state: Any = None, *, lengths: Any = None, dropout: Any = 0.0, key: Any = None
) -> tuple[Tracer, Tracer]:
    """Layers of gated recurrent units, with gates in the order r, z, n. Gives `(y, h)`; the rest is as in `lstm`."""
    y, h = _recur("gru", params, x, {"state": state}, lengths, dropout, key)
    return y, h


@traceable
def lstm(
    params: Any, x: Any, state: Any = None, *, lengths: Any = None, dropout: Any = 0.0, key: Any = None
) -> tuple[Tracer, tuple[Tracer, Tracer]]:
    """Layers of long short-term memory, with gates in the order i, f, g, o. Gives `(y, (h, c))`.

    params: a tree as `init_recurrent` makes, which says the number of layers and of directions
    x: (time, batch, inputs), or (time, inputs) for one sequence. `y` has `directions * hidden` in place of `inputs`
    state: `(h, c)`, each (layers * directions, batch, hidden); None is zeros
    lengths: the steps of each sequence. Past them `x` is ignored, `y` is zero and the state stays
    dropout: the share of each layer's output but the last's that is dropped, by `key` or a `RandomStreams`
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError("the state of an LSTM is a pair, (h, c), or None")
    states = dict(zip(("h", "c"), (None, None) if state is None else state, strict=True))
    y, h, c = _recur("lstm", params, x, states, lengths, dropout, key)
    return y, (h, c)


def _recur(cell: str, params: Any, x: Any, states: dict[str, Any], lengths: Any, rate: Any, key: Any) -> list[Tracer]:
    """The last layer's output, and each of the final states."""
    x = array(x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must be (time, batch, inputs) or (time, inputs), but has shape {x.shape}")
    x = with_fixed(x, [x.ndim - 1])
    stack = checked(params, cell.partition("_")[0], fixed_size(x, -1))
    batch, directions, hidden = x.shape[1:-1], len(stack[0]), stack[0][0]["weight_hh"].shape[1]
    shape, meaning = (len(stack) * directions, *batch, hidden), "(layers * directions, batch, hidden)"
    given = {name: shaped(array(h), shape, f"{name} {meaning}") for name, h in states.items() if h is not None}
    weights = [[w for direction in layer for w in direction.values()] for layer in stack]
    dtype = floating(promote(x, *given.values(), *(w for layer in weights for w in layer))[0]).dtype
    starts = [given[name].astype(dtype) if name in given else scalar(0, dtype).broadcast_to(shape) for name in states]
    counts = [] if lengths is None else [_lengths(lengths, x)]
    if not batch:
        x, *starts = (a.reshape((a.shape[0], 1, a.shape[1])) for a in (x, *starts))
        counts = [count.reshape((1,)) for count in counts]

    def run(y: Any, first: int, layers: int) -> list[Any]:
        skips = "weight_ih" not in stack[first][0]
        what = Recurrent(cell, layers, directions == 2, skips, bool(counts))
        own = [w.astype(dtype) for layer in weights[first : first + layers] for w in layer]
        rows = [wrap(h)[first * directions : (first + layers) * directions] for h in starts]
        return list(labelled(what, partial(_layers, what), [*map(wrap, own), y, *rows, *map(wrap, counts)]))

    y: Any = wrap(x.astype(dtype))
    if is_literal(rate) and rate == 0:
        results = run(y, 0, len(stack))
    else:
        key, rate, finals = masks.drawn(key), wrap(masks.checked_rate(rate)), []
        for layer in range(len(stack)):
            y, *final = run(masks.dropout(random.fold_in(key, layer), y, rate) if layer else y, layer, 1)
            finals.append(final)
        results = [y, *map(np.concatenate, zip(*finals, strict=True))]
    return results if batch else [result[:, 0].copy() for result in results]


def _lengths(lengths: Any, x: Expr) -> Expr:
    counts, steps = shaped(array(lengths), x.shape[1:-1], "lengths, one for each sequence,"), x.shape[0]
    if not is_integer(counts.dtype) and counts.shape != (0,):
        raise TypeError(f"lengths must be integers, not {counts.dtype}")
    counts, most = counts.astype(INT64), x.builder.size(steps).broadcast_to(counts.shape)
    message = f"lengths must be from 0 to the {f'{steps} ' if isinstance(steps, int) else ''}steps of x"
    require_all((counts >= 0) & (counts <= most), ValueError, message)
    return counts


def _layers(what: Recurrent, *operands: Any) -> tuple[Any, ...]:
    """The function that `what` describes. Half floats are rounded only in the results."""
    dtype, remaining = operands[0].dtype, list(operands)
    lengths = remaining.pop() if what.has_lengths else None
    remaining = [operand.astype(accumulator(dtype)) for operand in remaining]
    count = 2 if what.cell == "lstm" else 1
    weights, (y, *starts) = iter(remaining[: -count - 1]), remaining[-count - 1 :]
    live = None
    if lengths is not None:
        live = wrap(lift(y).builder.iota(lift(y).shape[0]))[:, None, None] < lengths[:, None]
        y = np.where(live, y, 0)  # a NaN would reach the gradients, even through steps that are thrown away
    finals: list[Sequence[Any]] = []
    for layer in range(what.layers):
        outputs = []
        for reverse in (False, True)[: 1 + what.bidirectional]:
            from_input = None if what.skip_input and not layer else next(weights)
            from_state, input_bias, state_bias = next(weights), next(weights), next(weights)
            gates = from_state.shape[0] // from_state.shape[1]
            fed = np.concatenate([y] * gates, axis=2) if from_input is None else y @ from_input.T
            step = partial(_step, what.cell, from_state, input_bias, state_bias)
            final, output = scan(step, [h[len(finals)] for h in starts], (fed, live), reverse=reverse)
            finals.append(final)
            outputs.append(output)
        y = np.concatenate(outputs, axis=2)
    return tuple(result.astype(dtype) for result in (y, *map(np.stack, zip(*finals, strict=True))))


def _step(cell: str, matrix: Any, input_bias: Any, state_bias: Any, state: list[Any], row: Any) -> tuple[Any, Any]:
    """In reverse, a sequence keeps its initial state until the loop reaches its end."""
    (fed, live), h = row, state[0]
    if cell == "gru":
        xr, xz, xn = np.split(fed + input_bias, 3, axis=1)
        hr, hz, hn = np.split(h @ matrix.T + state_bias, 3, axis=1)
        n = np.tanh(xn + sigmoid(xr + hr) * hn)
        new = [n + sigmoid(xz + hz) * (h - n)]
    else:
        total = fed + h @ matrix.T + (input_bias + state_bias)
        if cell == "lstm":
            i, f, g, o = np.split(total, 4, axis=1)
            c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
            new = [sigmoid(o) * np.tanh(c), c]
        else:
            new = [relu(total) if cell == "rnn_relu" else np.tanh(total)]
    if live is None:
        return new, new[0]
    return [np.where(live, now, before) for now, before in zip(new, state, strict=True)], np.where(live, new[0], 0)
