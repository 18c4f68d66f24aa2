"""The primitives under `tg.List`, on handles to the maps of `ir.maps`. `add` joins two maps.

Elements go in and out as flat vectors of float64 or int64. `entry` and `read` are linear and each other's transposes,
and so are `split` and `flatten`: derivatives of any order need nothing else, and cost what the values cost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracegrad.ir import Dim, Type
from tracegrad.ir.dtypes import FLOAT64, HANDLE, INT64, DType, is_differentiable
from tracegrad.ir.maps import ArrayMap, as_map, dims_of, elements_of, make_entry
from tracegrad.ops.effects import External, check
from tracegrad.ops.elementwise import equal
from tracegrad.ops.expr import Expr
from tracegrad.ops.index_maps import slice_axis
from tracegrad.ops.primitive import PRIMITIVES
from tracegrad.ops.reduction import reduce_min


def _primitive(name: str, evaluate: Callable[..., Any], transposed: str = "") -> Callable[..., Expr]:
    """Defines an operation that is told its result's type. With `transposed`, it is linear in its first operand."""

    def apply(*operands: Expr, dtype: DType, shape: tuple[Dim, ...] = ()) -> Expr:
        return operands[0].builder.apply(primitive, operands, {"dtype": dtype, "shape": shape})[0]

    def run(*arrays: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> list[np.ndarray]:
        result = np.asarray(evaluate(*arrays))
        return [result.view(dtype) if result.ndim else result.astype(dtype)]

    def jvp(tangents: Sequence[Any], outs: Sequence[Expr], x: Expr, *rest: Expr, **type: Any) -> list[Expr | None]:
        moves = tangents[0] is not None and is_differentiable(outs[0].dtype)
        return [apply(tangents[0], *rest, **type) if moves else None]

    def transpose(cotangents: Sequence[Expr], x: Any, *rest: Expr, **_: Any) -> list[Expr | None]:
        type = {"dtype": x.dtype, "shape": x.shape}
        return [*cotangents[0].builder.apply(PRIMITIVES[transposed], [*cotangents, *rest], type), *[None] * len(rest)]

    rules: dict[str, Any] = {"jvp": jvp, "transpose": transpose} if transposed else {}
    primitive = External(name, lambda *_, dtype, shape: [Type(dtype, shape)], run, **rules)
    return apply


def _map(handle: np.ndarray) -> ArrayMap:
    return as_map(handle.item())


def _words(source: ArrayMap, key: int, count: int) -> np.ndarray:
    words = elements_of(source.entry(key))
    return words if len(words) == count else np.zeros(count, INT64)


def _evaluate_dims(handle: np.ndarray, key: np.ndarray, default: np.ndarray) -> np.ndarray:
    found = dims_of(_map(handle).entry(int(key)))
    return found if len(found) == len(default) else default


def _evaluate_flatten(handle: np.ndarray, like: np.ndarray) -> np.ndarray:
    parts = [_words(_map(handle), key, len(elements_of(entry))) for key, entry in enumerate(_map(like).entries())]
    return np.concatenate([np.zeros(0, INT64), *parts])


def _evaluate_split(x: np.ndarray, like: np.ndarray) -> ArrayMap:
    entries, start = [], 0
    for model in _map(like).entries():
        stop = start + len(elements_of(model))
        entries.append(make_entry(dims_of(model), x[start:stop]))
        start = stop
    return ArrayMap.of(entries)


# (x, key, dims): the map of one entry.
entry = _primitive("list_entry", lambda x, key, dims: ArrayMap.single(int(key), make_entry(dims, x)), "list_read")
# (map, key, dims): the elements at `key`, or zeros unless there are as many as `dims` says.
read = _primitive("list_read", lambda handle, key, dims: _words(_map(handle), int(key), dims.prod()), "list_entry")
# (map, like): all that `read` gives for the keys and dimensions of `like`, end to end.
flatten = _primitive("list_flatten", _evaluate_flatten, "list_split")
# (x, like): `x` cut into entries with the dimensions of those of `like`.
split = _primitive("list_split", _evaluate_split, "list_flatten")
# (map, key, default): the dimensions at `key`, or `default` unless their number is the same.
dims = _primitive("list_dims", _evaluate_dims)
length = _primitive("list_length", lambda handle: _map(handle).length)
_elements = _primitive("list_elements", lambda handle: sum(len(elements_of(each)) for each in _map(handle).entries()))

_packed_size = _primitive("list_packed_size", lambda handle: 1 + sum(map(len, _map(handle).entries())))
_pack = _primitive("list_pack", lambda handle: _map(handle).packed())
unpack = _primitive("list_unpack", ArrayMap.unpacked)


def _compiled_only(*arrays: np.ndarray) -> None:
    raise NotImplementedError("the addresses of native maps mean nothing to the interpreter")


# (a, b): `add` for two vectors of maps, once they have become addresses.
merge = _primitive("list_merge", _compiled_only)


def element_total(handle: Expr) -> Dim:
    return _elements(handle, dtype=INT64).value


def pack(handle: Expr) -> Expr:
    return _pack(handle, dtype=INT64, shape=(_packed_size(handle, dtype=INT64).value,))


def shaped_like(handle: Expr, like: Expr) -> Expr:
    """A derivative, which may lack entries or have spare ones, with just those of the value that it belongs to."""
    return split(flatten(handle, like, dtype=FLOAT64, shape=(element_total(like),)), like, dtype=HANDLE)


def require_same_shapes(handle: Expr, like: Expr, message: str) -> None:
    first, second = (pack(shaped_like(x.full_like(0), x)) for x in (handle, like))
    size, wanted = (x.builder.size(x.shape[0]) for x in (first, second))
    start = check(size, equal(size, wanted), error=ValueError, message=message) - size
    check(
        size,
        reduce_min(equal(slice_axis(first, 0, start.value, wanted.value), second), axes=(0,)),
        error=ValueError,
        message=message,
    )
