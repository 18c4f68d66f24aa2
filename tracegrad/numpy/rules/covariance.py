"""Covariance and correlation matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.ir.dtypes import FLOAT64, canonical
from tracegrad.numpy.rules.formulas import by_parts
from tracegrad.numpy.rules.joining import concatenate
from tracegrad.numpy.rules.operands import array, common_dtype, require_all
from tracegrad.numpy.rules.registry import implements
from tracegrad.numpy.rules.shapes import with_rank
from tracegrad.numpy.rules.sizes import is_one
from tracegrad.ops import Expr
from tracegrad.trace import wrap


def _variables(m: Any, y: Any, rowvar: bool, dtype: Any) -> Expr:
    """One in each row."""
    given = [array(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ValueError(f"observations have at most two axes, not shapes {' '.join(str(x.shape) for x in given)}")
    dtype = common_dtype(*(x.dtype for x in given), FLOAT64) if dtype is None else canonical(dtype)
    tables = [with_rank(x.astype(dtype), 2) for x in given]
    # NumPy reads a `y` of one row as one variable even without `rowvar`.
    in_columns = [given[0].ndim == 2, rowvar or y is None or not is_one(tables[-1].shape[0])]
    return concatenate(
        [ops.swap_last(x) if turn and not rowvar else x for x, turn in zip(tables, in_columns, strict=False)]
    )


def _weights(given: Any, name: str, observations: Dim) -> Expr:
    weights = array(given).astype(FLOAT64)
    if name == "fweights":
        require_all(ops.equal(weights, ops.rint(weights)), TypeError, "fweights must be whole numbers")
    if ops.common_shape(weights.shape, (observations,)) is None:
        raise RuntimeError(f"{name} of shape {weights.shape} do not fit {observations} observations")
    require_all(~(weights < 0), ValueError, f"{name} cannot be negative")
    return weights.fitted((observations,))


def _covariances(x: Expr, ddof: Any, fweights: Any = None, aweights: Any = None) -> Any:
    table: Any = wrap(x)
    if fweights is None and aweights is None:
        deviations = weighted = table - table.mean(1, keepdims=True)
        freedom = table.shape[1] - ddof
    else:
        frequency, reliability = (
            1.0 if given is None else wrap(_weights(given, name, x.shape[1]))
            for name, given in (("fweights", fweights), ("aweights", aweights))
        )
        weights: Any = frequency * reliability
        deviations = (table - np.average(table, 1, weights, keepdims=True)).astype(x.dtype)
        weighted, total = deviations * weights, weights.sum()
        freedom = total - ddof * (1 if aweights is None else np.sum(weights * reliability) / total)
    products = deviations @ weighted.T.conj()
    return (products / np.maximum(wrap(array(freedom)), 0.0)).astype(products.dtype)


def _squeezed(matrix: Any) -> Any:
    return matrix.reshape(()) if is_one(array(matrix).shape[0]) else matrix


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None:
        require_all(array(ddof % 1 == 0), ValueError, "ddof must be a whole number")
    x = _variables(m, y, rowvar, dtype)
    return _squeezed(_covariances(x, int(not bias) if ddof is None else ddof, fweights, aweights))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Expr:
    covariances = _covariances(_variables(x, y, rowvar, dtype), 1)
    deviations = np.sqrt(np.diagonal(covariances).real)
    ratios = array(_squeezed(covariances / deviations[:, None] / deviations))
    return by_parts(lambda part: array(np.clip(wrap(part), -1, 1)), ratios)
