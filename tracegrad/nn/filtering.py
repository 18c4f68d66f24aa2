"""Every image convolved with every filter."""

from __future__ import annotations

from typing import Any

from tracegrad import ops
from tracegrad.nn.convolution import conv
from tracegrad.numpy.rules.operands import array, dims
from tracegrad.trace import Tracer, traceable, wrap


@traceable
def conv_outer(images: Any, filters: Any, *, stride: Any = 1, padding: Any = "valid", flip: bool = True) -> Tracer:
    """Convolves each of `images` (*A, H, W) with each of `filters` (*B, h, w), which gives (*A, *B, H', W').

    This is Theano's `signal.conv2d`. Options are as in `conv`, but filters are flipped by default.
    """
    x, w = array(images), array(filters)
    if min(x.ndim, w.ndim) < 2:
        raise ValueError(f"images and filters need two axes at least, but have shapes {x.shape} and {w.shape}")
    w = w.fitted(dims(w))
    stacks = (wrap(a.reshape((ops.element_count(a.builder, a.shape[:-2]), 1, *a.shape[-2:]))) for a in (x, w))
    y = array(conv(*stacks, stride=stride, padding=padding, flip=flip))
    return wrap(y.reshape((*x.shape[:-2], *w.shape[:-2], *y.shape[2:])))
