"""Convolution and its two gradients, with Theano's options."""

from __future__ import annotations

from typing import Any, NamedTuple

from tracegrad import ops
from tracegrad.ir import Shape
from tracegrad.nn.arguments import checked_shape, coefficient, require_choice, shaped
from tracegrad.nn.convolution import flipped, operands, plan
from tracegrad.numpy.rules.operands import array, cast, dims, floating, promote
from tracegrad.ops import Expr
from tracegrad.ops.convolution import Sliding
from tracegrad.trace import Tracer, traceable, wrap


class _Options(NamedTuple):
    rank: int
    border_mode: Any
    subsample: Any
    dilation: Any
    conv_mode: str
    precision: Any
    algo: str | None
    num_groups: int

    def operands(self, img: Expr, kerns: Expr) -> tuple[Expr, Expr]:
        if not img.ndim == kerns.ndim == self.rank + 2:
            raise ValueError(
                f"a {self.rank}-D convolution has images and kernels of {self.rank + 2} axes, "
                f"not of shapes {img.shape} and {kerns.shape}"
            )
        return operands(img, kerns)

    def plan(self, img: Expr, kerns: Expr, direction: str) -> tuple[Sliding, Shape]:
        steps = (self.subsample, self.border_mode, self.dilation)
        return plan(img, dims(kerns), *steps, self.num_groups, self.precision, {direction: self.algo})

    def oriented(self, kerns: Expr) -> Expr:
        require_choice(self.conv_mode, ("conv", "cross"), "conv_mode")
        return flipped(kerns) if self.conv_mode == "conv" else kerns


def _forward(img: Any, kerns: Any, options: _Options) -> Expr:
    img, kerns = options.operands(array(img), array(kerns))
    sliding, shape = options.plan(img, kerns, "forward")
    return ops.conv(img, options.oriented(kerns), sliding=sliding, shape=shape)


def _by_image(kerns: Any, topgrad: Any, img_shp: Any, options: _Options) -> Expr:
    kerns, topgrad = promote(array(kerns), array(topgrad))
    img, kerns = options.operands(kerns.builder.full(checked_shape(img_shp), 0, kerns.dtype), kerns)
    sliding, shape = options.plan(img, kerns, "backward_data")
    topgrad = _topgrad(topgrad, shape, img, kerns)
    return ops.conv_image(options.oriented(kerns), topgrad, sliding=sliding, shape=img.shape)


def _by_kernels(img: Any, topgrad: Any, kerns_shp: Any, options: _Options) -> Expr:
    img, topgrad = promote(array(img), array(topgrad))
    img, kerns = options.operands(img, img.builder.full(checked_shape(kerns_shp), 0, img.dtype))
    sliding, shape = options.plan(img, kerns, "backward_filter")
    return options.oriented(
        ops.conv_filters(img, _topgrad(topgrad, shape, img, kerns), sliding=sliding, shape=kerns.shape)
    )


def _topgrad(topgrad: Expr, shape: Shape, img: Expr, kerns: Expr) -> Expr:
    name = f"topgrad for images of shape {img.shape} and kernels of shape {kerns.shape}"
    return shaped(topgrad, shape, name).astype(img.dtype)


def _accumulated(result: Expr, alpha: Any, beta: Any, out: Any) -> Tracer:
    """`alpha * result + beta * out`. As in BLAS, `out` is not read if `beta` is 0."""
    alpha, beta = coefficient(alpha, "alpha"), coefficient(beta, "beta")
    has_beta = not isinstance(beta, float) or beta != 0
    if out is None and has_beta:
        raise ValueError("beta scales `out`, which was not given")
    if not isinstance(alpha, float) or alpha != 1:
        result = _scaled(result, alpha)
    if out is None:
        return wrap(result)
    out = shaped(array(out), result.shape, "out")
    if not has_beta:
        return wrap(result)
    out = _scaled(out, beta)
    result, out = promote(result, ops.select(ops.equal(cast(beta, out.dtype), 0), 0, out))
    return wrap(result + out)


def _scaled(x: Expr, factor: Any) -> Expr:
    x = floating(x)
    return x * cast(factor, x.dtype)


@traceable
def dnn_conv(
    img: Any,
    kerns: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    dilation: Any = (1, 1),
    conv_mode: str = "conv",
    algo: str | None = None,
    precision: Any = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """Slides `kerns` (O, C/groups, *window) over `img` (N, C, H, W), and gives `alpha * that + beta * out`.

    `border_mode` is "valid", "full", "half" or numbers. Kernels are flipped unless `conv_mode` is "cross".
    """
    options = _Options(2, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_forward(img, kerns, options), alpha, beta, out)


@traceable
def dnn_conv3d(
    img: Any,
    kerns: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    dilation: Any = (1, 1, 1),
    conv_mode: str = "conv",
    algo: str | None = None,
    precision: Any = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """`dnn_conv` over three axes."""
    options = _Options(3, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_forward(img, kerns, options), alpha, beta, out)


@traceable
def dnn_gradinput(
    kerns: Any,
    topgrad: Any,
    img_shp: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    dilation: Any = (1, 1),
    conv_mode: str = "conv",
    precision: Any = None,
    algo: str | None = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """The gradient of `dnn_conv` by its images, of shape `img_shp`, from the gradient `topgrad` by its result."""
    options = _Options(2, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_by_image(kerns, topgrad, img_shp, options), alpha, beta, out)


@traceable
def dnn_gradinput3d(
    kerns: Any,
    topgrad: Any,
    img_shp: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    dilation: Any = (1, 1, 1),
    conv_mode: str = "conv",
    precision: Any = None,
    algo: str | None = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """`dnn_gradinput` over three axes."""
    options = _Options(3, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_by_image(kerns, topgrad, img_shp, options), alpha, beta, out)


@traceable
def dnn_gradweight(
    img: Any,
    topgrad: Any,
    kerns_shp: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    dilation: Any = (1, 1),
    conv_mode: str = "conv",
    precision: Any = None,
    algo: str | None = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """The gradient of `dnn_conv` by its kernels, of shape `kerns_shp`, from the gradient `topgrad` by its result."""
    options = _Options(2, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_by_kernels(img, topgrad, kerns_shp, options), alpha, beta, out)


@traceable
def dnn_gradweight3d(
    img: Any,
    topgrad: Any,
    kerns_shp: Any,
    border_mode: Any = "valid",
    subsample: Any = (1, 1, 1),
    dilation: Any = (1, 1, 1),
    conv_mode: str = "conv",
    precision: Any = None,
    algo: str | None = None,
    num_groups: int = 1,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
) -> Tracer:
    """`dnn_gradweight` over three axes."""
    options = _Options(3, border_mode, subsample, dilation, conv_mode, precision, algo, num_groups)
    return _accumulated(_by_kernels(img, topgrad, kerns_shp, options), alpha, beta, out)
