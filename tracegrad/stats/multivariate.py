"""Distributions of vectors and matrices. Points and parameters may be stacks, which broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegrad import linalg
from tracegrad.ir import Dim
from tracegrad.numpy.rules.operands import require_all
from tracegrad.numpy.rules.sizes import is_one, product
from tracegrad.ops.linalg.triangular import solve_triangular
from tracegrad.stats.distribution import REQUIRED, Distribution, Formula, as_floats, where
from tracegrad.stats.edges import flat_exp, vanishing_factor
from tracegrad.stats.logarithms import LOG_2PI, finite_df, log_gamma_density, log_student_kernel
from tracegrad.stats.univariate import CHANCE, COUNT
from tracegrad.trace import current_trace, lift, wrap
from tracegrad.trace.linalg_errors import handled_by
from tracegrad.transforms.markers import stop_gradient


def _require(ok: Any, message: str) -> None:
    """About sizes, which may be known only at run time."""
    if not isinstance(ok, bool):
        require_all(lift(ok), ValueError, message)
    elif not ok:
        raise ValueError(message)


def _dim(length: Any) -> Dim:
    return length if isinstance(length, int) else lift(length).value


def _range(like: Any, length: Any) -> Any:
    return wrap(current_trace().iota(_dim(length)).astype(like.dtype))


def _as_matrix(spread: Any, d: Any, name: str) -> Any:
    """A number stands for a multiple of the identity, and a vector for a diagonal."""
    message = f"{name} has shape {spread.shape}, but the distribution has {d} dimensions"
    for size in spread.shape[-2:]:
        _require(size == d, message)
    index = _range(spread, d)
    return spread if spread.ndim > 1 else where(index[:, None] == index, spread, 0)


def _factor(matrix: Any) -> Any:
    """All NaN unless the matrix is positive definite."""
    with handled_by("nan"):
        return linalg.cholesky(matrix, lower=True)


def _diagonal(matrix: Any) -> Any:
    return np.diagonal(matrix, axis1=-2, axis2=-1)


def _whitened(factor: Any, vectors: Any) -> Any:
    """`inv(factor) @ vector` for each. The vectors of leading axes that share a factor are solved together."""
    a, b = lift(factor), lift(vectors)
    shape = current_trace().broadcast_shapes(a.shape[:-1], b.shape)
    shared, own = shape[: len(shape) + 1 - a.ndim], shape[1 - a.ndim :]
    columns = b.broadcast_to(shape).reshape((product(shared), *own)).move_axis(0, len(own))
    solved = solve_triangular(a.broadcast_to((*own, own[-1])), columns, lower=True)
    return wrap(solved.move_axis(len(own), 0).reshape(shape))


def _elliptical(x: Any, centre: Any, spread: Any, name: str) -> tuple[Any, Any, Any]:
    """The squared Mahalanobis distance, half the log-determinant of `spread`, and the number of dimensions."""
    d = centre.shape[-1] if centre.ndim else spread.shape[-1] if spread.ndim else 1
    if x.ndim < 2 and is_one(_dim(d)):
        x = x[..., None]
    if x.ndim:
        _require(x.shape[-1] == d, f"x has shape {x.shape}, but the distribution has {d} dimensions")
    matrix, gap = _as_matrix(spread, d, name), x - centre
    gap = gap if gap.ndim else np.broadcast_to(gap, (d,))
    finite = where(np.isinf(gap), 0, gap)
    if spread.ndim < 2:
        deviations = np.sqrt(where(_diagonal(matrix) > 0, _diagonal(matrix), np.nan))
        whitened = finite / deviations
    else:
        factor = _factor(matrix)
        deviations, whitened = _diagonal(factor), _whitened(factor, finite)
    square = np.sum(whitened * whitened, -1)
    return where(np.isinf(gap).any(-1) & (square == square), np.inf, square), np.log(deviations).sum(-1), d


def _log_normal(x: Any, mean: Any, cov: Any) -> Any:
    square, log_volume, d = _elliptical(x, mean, cov, "cov")
    return where(square == np.inf, -np.inf, -(square + d * LOG_2PI) / 2 - log_volume)


def _log_t(x: Any, loc: Any, shape: Any, df: Any) -> Any:
    square, log_volume, d = _elliptical(x, loc, shape, "shape")
    valid, far = df > 0, square == np.inf
    df, square = finite_df(where(valid, df, 1)), where(far, 0, square)
    log = log_student_kernel(square, np.log1p(square / df), df, d) - log_volume
    return where(valid, where(far, -np.inf, log), np.nan)


def _log_wishart(x: Any, df: Any, scale: Any) -> Any:
    """By Bartlett's decomposition: the whitened factor of `x` has chi-distributed diagonal, and is normal below it."""
    d = scale.shape[-1] if scale.ndim else 1
    if x.ndim < 2 and is_one(_dim(d)):
        x = x[None, None]
    message = f"x has shape {x.shape}, but its first two axes must have the length {d}"
    _require(x.ndim > 1, message)
    _require((x.shape[0] == d) & (x.shape[1] == d), message)
    x, index, valid = np.moveaxis(x, (0, 1), (-2, -1)), _range(x, d), df > d - 1
    # A second factorisation, since the NaN of one that failed would reach the gradient.
    inside = np.isfinite(_diagonal(_factor(stop_gradient(x)))).all(-1)
    own = _factor(where(inside[..., None, None], x, (index[:, None] == index).astype(x.dtype)))
    factor = _factor(_as_matrix(scale, d, "scale"))
    own = np.broadcast_to(own, (*(_diagonal(own) + _diagonal(factor)).shape, d))
    whitened = np.moveaxis(_whitened(factor, np.moveaxis(own, -1, 0)), 0, -1)
    halves, shapes = _diagonal(whitened) ** 2 / 2, (where(valid, df, d)[..., None] - index) / 2
    each = log_gamma_density(halves, shapes) + (index + 1 - d) / 2 * np.log(halves)
    each = each - (d + 1) * np.log(math.sqrt(2) * _diagonal(factor)) - (d - 1) / 4 * math.log(math.pi)
    log = each.sum(-1) - np.sum(where(index[:, None] > index, whitened, 0) ** 2, (-2, -1)) / 2
    return where(valid & (log == log) & ~np.isnan(x).any((-2, -1)), where(inside, log, -np.inf), np.nan)


def _sums_to_one(shares: Any) -> Any:
    return abs(shares.sum(-1) - 1) <= math.sqrt(np.finfo(shares.dtype).eps)


def _on_simplex(is_log: bool, shares: Any, shapes: Any, size: Any, whole: Any) -> Any:
    """The density of gamma variables `size * shares`, given their sum, whose own log density is `whole`.

    The last term is zero. Its slope makes the gradient by `shares` that of the usual formula, off the simplex too.
    """
    bases, total = size[..., None] * shares, shares.sum(-1)
    log = log_gamma_density(bases, shapes).sum(-1) - whole + size * (total - stop_gradient(total))
    is_zero, is_infinite = (((bases == 0) & side).any(-1) for side in (shapes > 1, shapes < 1))
    if is_log:
        return where(is_zero, -np.inf, where(is_infinite, np.inf, log))
    return where(is_infinite & ~is_zero, np.inf, flat_exp(log) * vanishing_factor(bases, shapes - 1).prod(-1))


def _dirichlet(is_log: bool, x: Any, alpha: Any) -> Any:
    message = f"x has shape {x.shape} and alpha {alpha.shape}, but x needs as many rows as alpha, or one fewer"
    _require(x.ndim > 0 and alpha.ndim > 0, message)
    x, alpha = np.moveaxis(x, 0, -1), np.moveaxis(alpha, 0, -1)
    if (x.shape[-1] == alpha.shape[-1]) is not True and x.shape[-1] + 1 == alpha.shape[-1]:
        x = np.concatenate([x, 1 - x.sum(-1, keepdims=True)], -1)
    _require(x.shape[-1] == alpha.shape[-1], message)
    valid, inside = (alpha > 0).all(-1) & ~np.isnan(x).any(-1), (x >= 0).all(-1) & _sums_to_one(x)
    alpha, x = where(alpha > 0, alpha, 1), where(inside[..., None], x, 1)
    size = alpha.sum(-1)
    result = _on_simplex(is_log, x, alpha, size, log_gamma_density(size, size) - (x.shape[-1] - 1) * np.log(size))
    return where(valid, where(inside, result, -np.inf if is_log else 0), np.nan)


def _multinomial(is_log: bool, x: Any, n: Any, p: Any) -> Any:
    message = f"x has shape {x.shape} and p {p.shape}, but their last axes must have one length"
    _require(x.ndim > 0 and p.ndim > 0, message)
    _require(x.shape[-1] == p.shape[-1], message)
    valid = COUNT.holds(n) & CHANCE.holds(p).all(-1) & _sums_to_one(p) & ~np.isnan(x).any(-1)
    inside = COUNT.holds(x).all(-1) & (x.sum(-1) == n)
    x, n, p = where(inside[..., None], x, 0), where(COUNT.holds(n), n, 0), where(CHANCE.holds(p), p, 1)
    result = _on_simplex(is_log, p, x + 1, n, log_gamma_density(n, n + 1))
    return where(valid, where(inside, result, -np.inf if is_log else 0), np.nan)


def _entry(name: str, parameters: dict[str, Any], formula: Formula, density: str = "pdf") -> Distribution:
    """`formula` is told first whether to give the logarithm."""

    def or_default(given: Any, parameter: str) -> Any:
        """As in SciPy, None asks for the default. That of a centre is 0."""
        value = parameters[parameter] if given is None else given
        if value is REQUIRED:
            raise TypeError(f"{name} needs its {parameter}, not None")
        return 0 if value is None else value

    def method(is_log: bool) -> Formula:
        def in_floats(x: Any, *given: Any) -> Any:
            dtype, values = as_floats(x, *map(or_default, given, parameters))
            return formula(is_log, *values).astype(dtype)

        return in_floats

    return Distribution(name, parameters, {f"log{density}": method(True), density: method(False)})


def _from_log(formula: Formula) -> Callable[..., Any]:
    return lambda is_log, *values: formula(*values) if is_log else flat_exp(formula(*values))


multivariate_normal = _entry("multivariate_normal", {"mean": None, "cov": 1}, _from_log(_log_normal))
multivariate_t = _entry("multivariate_t", {"loc": None, "shape": 1, "df": 1}, _from_log(_log_t))
wishart = _entry("wishart", {"df": REQUIRED, "scale": REQUIRED}, _from_log(_log_wishart))
dirichlet = _entry("dirichlet", {"alpha": REQUIRED}, _dirichlet)
multinomial = _entry("multinomial", {"n": REQUIRED, "p": REQUIRED}, _multinomial, "pmf")
