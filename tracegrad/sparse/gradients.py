"""The gradients that `tg.grad` does not give: dense ones by sparse arguments, and sparse ones by dense tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegrad import ops, tree
from tracegrad.errors import UnsupportedError
from tracegrad.ir.dtypes import BOOL, INT64
from tracegrad.ops import Expr
from tracegrad.pickling import wraps
from tracegrad.sparse.entries import Entries, distinct, from_pointers, summed_at
from tracegrad.sparse.values import entries, is_filled_in, is_sparse, outward
from tracegrad.trace import Tracer, lift, traceable, wrap
from tracegrad.transforms.differentiate import grad


def _filled_in(like: Entries, dense: Expr) -> Entries:
    """With every position stored."""
    (majors, minors), builder = like.layout.stored_shape, dense.builder
    data = (dense if like.layout.format == "csr" else ops.swap_last(dense)).reshape((majors * minors,))
    indices = builder.iota(minors).expand((majors, minors), [0]).reshape(data.shape)
    return from_pointers(like.layout, data, indices, builder.iota(majors + 1) * minors, like.indices.dtype)


def regular_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, as a dense array for a sparse argument; otherwise as `tg.grad`.

    The zeros have derivatives too, so it takes the time and memory of a dense matrix. `f` may not read which entries
    are stored.
    """
    grad(f, argnums, has_aux)  # checks them

    @wraps(f, "sparse.regular_grad", argnums=argnums, has_aux=has_aux)
    @traceable
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        chosen = {n % len(args) for n in np.ravel(argnums).tolist() if -len(args) <= n < len(args)}
        originals: dict[int, list[Any]] = {}

        def made_dense(position: int) -> Any:
            originals[position], structure = tree.flatten(args[position], sparse="leaf")
            leaves = [wrap(entries(x).dense()) if is_sparse(x) else x for x in originals[position]]
            return tree.unflatten(structure, leaves)

        def made_sparse(position: int, given: Any) -> Any:
            leaves, structure = tree.flatten(given)
            pairs = zip(originals[position], leaves, strict=True)
            return tree.unflatten(
                structure, [outward(_filled_in(entries(x), lift(y))) if is_sparse(x) else y for x, y in pairs]
            )

        def on_dense(*given: Any) -> Any:
            token = is_filled_in.set(True)
            try:
                return f(*(made_sparse(i, x) if i in chosen else x for i, x in enumerate(given)), **kwargs)
            finally:
                is_filled_in.reset(token)

        return grad(on_dense, argnums, has_aux)(*(made_dense(i) if i in chosen else x for i, x in enumerate(args)))

    return gradient_of


class Rows(NamedTuple):
    """An array that is zero but for `values[i]` in row `indices[i]`. The indices are distinct, and ascend."""

    indices: Any
    values: Any


def _lookups(x: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The pairs of row numbers and updates that add up to `x`."""
    pending = [x]
    while pending:
        x = pending.pop()
        if (operands := x.made_by(ops.copy) or x.made_by(ops.add)) is not None:
            pending += operands
        elif (operands := x.made_by(ops.scatter_add) or x.made_by(ops.scatter_onto)) is not None:
            if x.made_by(ops.scatter_onto):
                pending.append(operands.pop(0))
            if len(operands) != 2:
                raise UnsupportedError("by_rows needs lookups of whole rows, as in table[ids], not of single elements")
            yield operands[1], operands[0]
        elif (operands := x.made_by(ops.pad)) is not None and operands[0].shape[1:] == x.shape[1:]:
            if set(x.params["starts"][1:]) - {0} or set(x.params["steps"][1:]) - {1}:
                raise UnsupportedError("by_rows needs lookups of whole rows, as in table[ids], in their own order")
            rows = x.builder.iota(operands[0].shape[0]) * x.params["steps"][0] + x.builder.size(x.params["starts"][0])
            yield rows, operands[0]
        elif x.uniform is None or x.uniform != 0:
            raise UnsupportedError(
                "by_rows takes a gradient as tg.grad or tg.gradients gives it, by a table that is used only through "
                "lookups of rows; make lookups before a loop or branch, and not inside it"
            )


def by_rows(gradient: Any) -> Rows:
    """The gradient by a table of embeddings, as the rows that were looked up. The dense one is then never computed."""
    if not isinstance(gradient, Tracer):
        raise TypeError("by_rows reads how a traced gradient is made; call it inside the function that tg.jit compiles")
    whole = lift(gradient)
    if not whole.ndim or whole.dtype == BOOL:
        raise ValueError(f"by_rows needs a gradient with an axis of rows, not {gradient}")
    builder, row = whole.builder, whole.shape[1:]
    ids, updates = [builder.full((0,), 0, INT64)], [builder.full((0, *row), 0, whole.dtype)]
    for rows, values in _lookups(whole):
        count = ops.element_count(builder, rows.shape)
        ids.append(rows.reshape((count,)))
        updates.append(values.reshape((count, *row)))
    all_ids = ops.join(ids[1:] or ids, 0)
    firsts, slots = distinct(all_ids)
    values = summed_at(ops.join(updates[1:] or updates, 0).fitted((*all_ids.shape, *row)), slots, firsts.shape[0])
    return Rows(wrap(ops.gather(all_ids, firsts)), wrap(values))
