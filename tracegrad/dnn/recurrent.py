"""Theano's `RNNBlock`: recurrent layers whose parameters are one flat vector."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracegrad import nn
from tracegrad.ir.dtypes import canonical, is_float
from tracegrad.nn.arguments import require_choice
from tracegrad.nn.geometry import with_fixed
from tracegrad.nn.recurrent_params import GATES, Shapes, stack_shapes
from tracegrad.numpy.rules.operands import array, fixed_size
from tracegrad.pickling import as_call
from tracegrad.trace import Tracer, active_trace, traceable, wrap
from tracegrad.transforms.shared import Shared

_CHOICES = {
    "rnn_mode": ("rnn_relu", "rnn_tanh", "lstm", "gru"),
    "input_mode": ("linear", "skip"),
    "direction_mode": ("unidirectional", "bidirectional"),
}


@dataclass(frozen=True)
class RNNBlock:
    """A stack of recurrent layers whose parameters are one flat vector, `w`.

    For each layer and direction in turn, `w` holds the input's matrix, the state's matrix, and a bias for each.
    """

    dtype: Any
    hidden_size: int
    num_layers: int
    rnn_mode: str
    input_mode: str = "linear"
    direction_mode: str = "unidirectional"

    def __post_init__(self) -> None:
        if not is_float(canonical(self.dtype)):
            raise TypeError(f"an RNNBlock needs a float dtype, not {canonical(self.dtype)}")
        for option, choices in _CHOICES.items():
            require_choice(getattr(self, option), choices, option)
        self._shapes((1, self.hidden_size))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_call("dnn.RNNBlock", **vars(self)) if type(self) is RNNBlock else super().__reduce_ex__(protocol)

    def get_param_size(self, input_size: Sequence[int]) -> int:
        """The number of elements of `w`, for an `input_size` of `[batch, input_dim]`."""
        stack = self._shapes(input_size)
        return sum(math.prod(shape) for layer in stack for shapes in layer for shape in shapes.values())

    def split_params(self, w: Any, layer: int, input_size: Sequence[int]) -> list[Any]:
        """Views of `w`: a matrix and a bias for each gate of the input, and then for each gate of the state.

        In a bidirectional block, `layer` counts each direction. The matrices of an input that is skipped have no
        columns. Outside a trace, the views of a shared variable are those of its borrowed value.
        """
        if isinstance(w, Shared):
            w = w.get_value(borrow=True) if active_trace() is None else w.as_operand()
        directions = [direction for pair in self._tree(w, input_size) for direction in pair]
        if not 0 <= layer < len(directions):
            raise ValueError(f"layer must be from 0 to {len(directions) - 1}, counting each direction, not {layer}")
        hidden, rows = self.hidden_size, GATES[self._cell] * self.hidden_size
        parts = {"weight_ih": w[:0].reshape(rows, 0), **directions[layer]}
        return [
            parts[f"{kind}_{source}"][start : start + hidden]
            for source in ("ih", "hh")
            for start in range(0, rows, hidden)
            for kind in ("weight", "bias")
        ]

    @traceable
    def apply(self, w: Any, x: Any, hx: Any, cx: Any = None) -> tuple[Tracer, ...]:
        """Runs the layers over `x`, and gives `(y, hy)`, or for an LSTM `(y, hy, cy)`.

        `x` is (time, batch, input), and the states are (layers * directions, batch, hidden).
        """
        if cx is not None and self.rnn_mode != "lstm":
            raise ValueError(f"only an LSTM has a cell state, but cx was given to a {self.rnn_mode} block")
        for name, given in {"w": w, "x": x, "hx": hx, "cx": cx}.items():
            if given is not None and (found := array(given).dtype) != (wanted := canonical(self.dtype)):
                raise TypeError(f"this block is {wanted}, but {name} is {found}; convert it with .astype")
        flat, steps = array(w), array(x)
        if steps.ndim != 3:
            raise ValueError(f"x must be (time, batch, input), but has shape {steps.shape}")
        params = self._tree(wrap(with_fixed(flat, range(flat.ndim))), (1, fixed_size(steps, 2)))
        if self.rnn_mode == "lstm":
            y, state = nn.lstm(params, x, (hx, cx))
            return y, *state
        if self.rnn_mode == "gru":
            return nn.gru(params, x, hx)
        return nn.rnn(params, x, hx, activation=self.rnn_mode.removeprefix("rnn_"))

    @property
    def _cell(self) -> str:
        return self.rnn_mode.partition("_")[0]

    def _shapes(self, input_size: Sequence[int]) -> list[list[Shapes]]:
        if not hasattr(input_size, "__len__") or len(input_size) != 2:
            raise ValueError(f"input_size must be [batch, input_dim], not {input_size}")
        directions, skips = 2 if self.direction_mode == "bidirectional" else 1, self.input_mode == "skip"
        return stack_shapes(self._cell, input_size[1], self.hidden_size, self.num_layers, directions, skips)

    def _tree(self, w: Any, input_size: Sequence[int]) -> list[list[dict[str, Any]]]:
        """Views of `w`, as `tg.nn` takes them."""
        size, end = self.get_param_size(input_size), 0
        if np.shape(w) != (size,):
            raise ValueError(f"for {input_size[1]} inputs, w must have shape ({size},), not {np.shape(w)}")

        def take(shape: tuple[int, ...]) -> Any:
            nonlocal end
            start, end = end, end + math.prod(shape)
            return w[start:end].reshape(shape)

        stack = self._shapes(input_size)
        return [[{name: take(shape) for name, shape in shapes.items()} for shapes in layer] for layer in stack]
