"""`elementwise`: a user's primitive, which NumPy evaluates by a reference and the compiler by a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ParamSpec

import numpy as np

from tracegrad.extend.python_functions import untraced
from tracegrad.extend.rules import as_function
from tracegrad.ir.dtypes import DType, is_differentiable
from tracegrad.numpy.rules.operands import cast, common_dtype, is_weak, operand, promotable
from tracegrad.ops import CustomRule
from tracegrad.pickling import as_call
from tracegrad.trace import Tracer, current_trace, is_value, lift, wrap
from tracegrad.transforms.bodies import type_name
from tracegrad.transforms.closures import stateless
from tracegrad.transforms.custom import CustomCall, CustomJvp
from tracegrad.transforms.directional import jvp

P = ParamSpec("P")


def elementwise(
    name: str,
    formula: Callable[P, Any],
    *,
    reference: Callable[..., Any] | None = None,
    derivative: Callable[..., Any] | None = None,
) -> Callable[P, Any]:
    """A new primitive on arrays that broadcast together. `formula` is traced, and fuses into the kernels around it.

    `reference` takes NumPy arrays, and stands in for the formula wherever nothing is compiled. `derivative` is traced,
    and gives the partial derivative, or a tuple with one for each argument. Without it, the formula is differentiated.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"elementwise takes the op's name first, and then its formula; {name!r} is no name")
    for role, function in {"formula": formula, "reference": reference, "derivative": derivative}.items():
        if not callable(function) and (function is not None or role == "formula"):
            raise TypeError(f"the {role} of {name} must be a function, not {function!r}")
    op = _Elementwise(formula, [], (derivative or formula,), name, reference, derivative)
    made_by = partial(as_call, "extend.elementwise", name, formula, reference=reference, derivative=derivative)
    return as_function(name, op.apply, made_by)


@dataclass(eq=False)
class _Elementwise(CustomJvp):
    label: str = ""
    reference: Callable[..., Any] | None = None
    partials: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        return self.label

    def apply(self, *args: Any) -> Any:
        if not args:
            raise TypeError(f"{self.name} needs at least one argument")
        given = [operand(x) for x in args]
        dtype = common_dtype(*dict.fromkeys(map(promotable, given)))
        arrays = [cast(x, dtype) if is_weak(x) else x for x in given]
        shape = current_trace().broadcast_shapes(*(x.shape for x in arrays))
        return CustomCall(self, [wrap(x.broadcast_to(shape)) for x in arrays]).emit()

    def completed(self, call: CustomCall, rule: CustomRule) -> CustomRule:
        stateless(call.primal, f"the formula of {self.name}")
        if call.primal.results.structure.kind or len(call.results) != 1:
            raise TypeError(f"the formula of {self.name} must give one array")
        given, made = call.leaves[0].value.type, call.results[0].type
        if made.shape != given.shape:
            raise ValueError(
                f"the formula of {self.name} is not elementwise: {type_name(given)} gave {type_name(made)}"
            )
        reference = self.reference and partial(_evaluate, self.name, self.reference, made.dtype)
        return replace(rule, elementwise=len(call.leaves), reference=reference)

    def derivative(self, call: CustomCall, primals: list[Tracer], tangents: list[Tracer]) -> list[Tracer]:
        result, (slot,) = CustomCall(self, primals).emit(), call.results
        moving = [i for i, x in enumerate(primals) if is_differentiable(x.dtype)]
        if not moving or not is_differentiable(slot.type.dtype):
            return [result, slot.zeros()]
        if self.partials is None:
            point, direction = (tuple(values[i] for i in moving) for values in (primals, tangents))
            return [result, jvp(partial(self._with_some, primals, moving), point, direction)[1]]
        slopes = self.partials(*primals)
        slopes = slopes if isinstance(slopes, tuple | list) else [slopes]
        if len(slopes) != len(primals) or not all(slope is None or is_value(slope) for slope in slopes):
            raise TypeError(
                f"the derivative of {self.name} must give {len(primals)} partial derivatives, one for each argument"
            )
        terms = [slopes[i] * tangents[i] for i in moving if slopes[i] is not None]
        total = lift(sum(terms[1:], terms[0]) if terms else slot.zeros())
        total = total if slot.type.dtype.kind == "c" else total.real
        return [result, *call.like_results(wrap(total), "its derivative")]

    def _with_some(self, primals: Sequence[Tracer], positions: Sequence[int], *values: Tracer) -> Any:
        changed = dict(zip(positions, values, strict=True))
        return self.function(*(changed.get(i, x) for i, x in enumerate(primals)))


def _evaluate(name: str, reference: Callable[..., Any], dtype: DType, *arrays: np.ndarray) -> np.ndarray:
    """A reference may work in another precision."""
    result = np.asarray(untraced(reference, *(array.copy() for array in arrays)))
    if result.shape != arrays[0].shape:
        raise ValueError(f"the reference of {name} is not elementwise: shape {arrays[0].shape} gave {result.shape}")
    if not np.can_cast(result.dtype, dtype, "same_kind"):
        raise TypeError(f"the reference of {name} gives {result.dtype}, but its formula gives {dtype}")
    return result.astype(dtype)
