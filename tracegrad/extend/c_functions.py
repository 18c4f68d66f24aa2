"""Matches an op's arguments and results with the parameters of a C function."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tracegrad import ops, tree
from tracegrad.extend import result_types
from tracegrad.extend.c_adapters import CCall
from tracegrad.extend.c_signatures import CFunction
from tracegrad.extend.result_types import Results
from tracegrad.ir import Type
from tracegrad.ir.dtypes import INT64, DType, bounds, is_integer
from tracegrad.numpy.rules.sizes import product
from tracegrad.ops import Expr
from tracegrad.ops.foreign import Batching, call_foreign
from tracegrad.trace import Tracer, current_trace, is_value, lift, wrap
from tracegrad.transforms.bodies import type_name
from tracegrad.transforms.closures import traced


def flat_arguments(name: str, args: Sequence[Any]) -> list[Tracer]:
    leaves = [np.bool_(leaf) if type(leaf) is bool else leaf for leaf in tree.leaves(args)]
    for leaf in leaves:
        if not is_value(leaf):
            raise TypeError(f"{name} takes arrays and numbers, not {leaf!r}")
    return traced(leaves)[0]


def passed_as(x: Expr, dtype: DType | None, role: str) -> Expr:
    """`x` in the dtype that compiled code of the user's expects. An integer must fit."""
    if dtype is None:
        return x
    if is_integer(x.dtype) and is_integer(dtype) and not np.can_cast(x.dtype, dtype):
        least, greatest = max(bounds(dtype)[0], bounds(x.dtype)[0]), min(bounds(dtype)[1], bounds(x.dtype)[1])
        message = f"{role} must be {dtype}, which cannot hold {{}}"
        return ops.check(x, (x >= least) & (x <= greatest), error=OverflowError, message=message).astype(dtype)
    if not np.can_cast(x.dtype, dtype, "same_kind"):
        raise TypeError(f"{role} must be {dtype}, and {x.dtype} cannot be converted to that without loss")
    return x.astype(dtype)


class COp:
    """Applies a C function in a trace."""

    def __init__(self, function: CFunction, vectorized: bool, ordered: bool) -> None:
        self.name, self._function, self._ordered = function.name, function, ordered
        self._pointers = [i for i, parameter in enumerate(function.parameters) if parameter.is_pointer]
        self._calls: dict[Hashable, CCall] = {}
        if vectorized and self._pointers:
            raise ValueError(f"{self.name} takes pointers, so it cannot be vectorized; vmap calls it for each instance")

    def __call__(self, result_type: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"{self.name} is a C function, and takes no keywords")
        leaves = flat_arguments(self.name, args)
        results = result_types.read(result_type, tree.unflatten(tree.flatten(args)[1], leaves), {}, leaves)
        result_types.require_purpose(self.name, results, self._ordered)
        outputs = (self._on_arrays if self._pointers else self._on_elements)(leaves, results)
        return tree.unflatten(results.structure, map(wrap, outputs)) if outputs else None

    def _emit(self, operands: Sequence[Expr], types: Sequence[Type], batching: Batching, *layout: Any) -> list[Expr]:
        call = self._calls.setdefault(layout, CCall(self._function, *layout))
        params = {"name": self.name, "function": call, "language": "c", "batching": batching, "ordered": self._ordered}
        return call_foreign(current_trace(), operands, types, **params)

    def _converted(self, arguments: Sequence[Expr], positions: Sequence[int]) -> list[Expr]:
        return [
            passed_as(x, self._function.parameters[i].dtype, f"parameter {i} of {self.name}")
            for x, i in zip(arguments, positions, strict=True)
        ]

    def _on_elements(self, leaves: list[Tracer], results: Results) -> list[Expr]:
        returns, count = self._function.returns, len(self._function.parameters)
        if len(leaves) != count:
            raise TypeError(f"{self.name} takes {count} arguments, but was given {len(leaves)}")
        if len(results.types) != (returns is not None):
            raise TypeError(f"{self.name} returns {returns}, but its result_type has {len(results.types)} arrays")
        shape = result_types.broadcast_shape(leaves)
        operands = [x.broadcast_to(shape) if x.ndim else x for x in self._converted([*map(lift, leaves)], range(count))]
        if returns is None:
            return self._emit(operands, [], "loop")
        (declared,) = results.types
        if declared.shape and ops.common_shape(declared.shape, shape) is None:
            raise ValueError(
                f"{self.name} is mapped over its arguments and gives {type_name(Type(returns, shape))}, but its "
                f"result_type is {type_name(declared)}"
            )
        return [self._as_declared(self._emit(operands, [Type(returns, shape)], "broadcast")[0], declared.dtype)]

    def _as_declared(self, returned: Expr, dtype: DType) -> Expr:
        is_flag = is_integer(returned.dtype) and dtype.kind == "b"
        # An int where a float is declared is most often a restype that was never set, and so garbage.
        is_unset = returned.dtype == np.intc and not is_flag and not is_integer(dtype)
        if is_unset or not (is_flag or np.can_cast(returned.dtype, dtype, "same_kind")):
            fix = "; ctypes assumes that until you set the function's restype" if is_unset else ""
            raise TypeError(f"{self.name} returns {returned.dtype}, but its result_type is {dtype}{fix}")
        return returned.astype(dtype)

    def _on_arrays(self, leaves: list[Tracer], results: Results) -> list[Expr]:
        trace, (*_, parameters, returns, _), types = current_trace(), self._function, results.types
        is_status = returns is not None and is_integer(returns)
        is_status &= not (types and not types[0].shape and types[0].dtype.kind in "iub")
        gives_first = returns is not None and not is_status
        if gives_first and (not types or types[0].shape):
            raise TypeError(f"{self.name} returns one {returns}, so its result_type must begin with a scalar")
        written = types[gives_first:]
        if len(written) > len(self._pointers):
            raise TypeError(f"{self.name} has {len(self._pointers)} pointers, too few for {len(written)} results")
        outputs = tuple(self._pointers[len(self._pointers) - len(written) :])
        for i, type in zip(outputs, written, strict=True):
            if parameters[i].dtype is not None and parameters[i].dtype != type.dtype:
                raise TypeError(f"{self.name} writes {parameters[i].dtype}, but its result_type is {type.dtype}")
        inputs = [i for i in range(len(parameters)) if i not in outputs]
        operands = self._converted(self._with_count([*map(lift, leaves)], inputs, written), inputs)
        for x, i in zip(operands, inputs, strict=True):
            if x.ndim and not parameters[i].is_pointer:
                raise TypeError(f"parameter {i} of {self.name} is one number, but was given {type_name(x.value.type)}")
        copies = [x.value.type for x, i in zip(operands, inputs, strict=True) if parameters[i].is_pointer]
        operands += [trace.size(product((*type.shape, type.dtype.itemsize))) for type in written]
        returned = [] if returns is None else [Type(returns)]
        itemsizes = tuple(type.dtype.itemsize for type in copies)
        made = self._emit(operands, [*returned, *written, *copies], "loop", outputs, itemsizes)
        if is_status:
            status = made[0].astype(INT64)
            ops.check(status, ops.equal(status, 0), error=RuntimeError, message=f"{self.name} returned the status {{}}")
        first = [self._as_declared(made[0], types[0].dtype)] if gives_first else []
        return [*first, *made[len(returned) :][: len(written)]]

    def _with_count(self, arguments: list[Expr], inputs: list[int], written: Sequence[Type]) -> list[Expr]:
        """If the arguments are one short, the last integer parameter is the number of elements."""
        parameters = [self._function.parameters[i] for i in inputs]
        if len(arguments) == len(inputs):
            return arguments
        integers = [i for i, (dtype, on) in enumerate(parameters) if not on and dtype is not None and is_integer(dtype)]
        if len(arguments) != len(inputs) - 1 or not integers:
            raise TypeError(
                f"{self.name} has {len(inputs)} parameters besides its {len(written)} for results, but was given "
                f"{len(arguments)} arguments"
            )
        del parameters[integers[-1]]
        shapes = [x.shape for x, parameter in zip(arguments, parameters, strict=True) if parameter.is_pointer]
        shapes += [type.shape for type in written if type.shape]
        shape = ops.common_shape(*shapes) if shapes else ()
        if shape is None:
            raise ValueError(
                f"{self.name} is told one number of elements, but its arrays have the shapes "
                f"{' '.join(map(str, shapes))}; pass its sizes as arguments"
            )
        trace = current_trace()
        count = trace.size(product(shape))
        for other in shapes:  # run-time sizes may still differ
            for size, wanted in zip(other, shape, strict=True):
                if size != wanted:
                    count += trace.size(trace.match(size, wanted, f"the arrays of {self.name} differ in shape"))
        return [*arguments[: integers[-1]], count, *arguments[integers[-1] :]]
