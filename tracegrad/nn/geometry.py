"""The options of sliding windows, as users give them: checked, and spelled out for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.numpy.rules.operands import fixed_size, integer
from tracegrad.ops import Expr
from tracegrad.ops.index_maps import Ints, replaced

Margins = tuple[tuple[int, int], ...]  # for each axis, the padding before it and after it
_NAMED_PADDINGS = ("valid", "full", "half", "same")


def per_axis(option: Any, rank: int, name: str, least: int = 1) -> Ints:
    """One whole number for all axes, or one for each."""
    given = tuple(option) if _is_sequence(option) else (option,) * rank
    try:
        numbers = tuple(map(integer, given))
    except TypeError:
        raise TypeError(f"{name} must be a whole number, or one for each axis, not {option!r}") from None
    if len(numbers) != rank:
        raise ValueError(f"{name} {numbers} has {len(numbers)} entries, but windows slide over {rank} axes")
    if any(number < least for number in numbers):
        raise ValueError(f"{name} must be at least {least}, not {numbers if _is_sequence(option) else numbers[0]}")
    return numbers


def _is_sequence(option: Any) -> bool:
    return isinstance(option, tuple | list) or getattr(option, "ndim", 0) > 0


def window_shape(window: Any, x: Expr) -> Ints:
    """For the last axes of `x`. A single number stands for all of them after the batch and the channels."""
    rank = len(window) if _is_sequence(window) else x.ndim - 2
    if not 0 < rank <= x.ndim:
        raise ValueError(
            f"a window of {window} does not suit an array of shape {x.shape}; give a size for each of its last axes "
            "that the window slides over"
        )
    return per_axis(window, rank, "window")


def spans(window: Ints, dilations: Ints) -> Ints:
    """From a dilated window's first element to its last."""
    return tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))


def margins(padding: Any, x: Expr, window: Ints, strides: Ints) -> Margins:
    """For the last axes of `x`: from a name, a number, or for each axis a number or a pair. `window` is dilated."""
    rank = len(window)
    if not isinstance(padding, str):
        axes = padding if _is_sequence(padding) else [padding] * rank
        if len(axes) != rank:
            raise ValueError(f"padding {padding} has {len(axes)} entries, but windows slide over {rank} axes")
        if any(_is_sequence(axis) and len(axis) != 2 for axis in axes):
            raise ValueError(f"an axis is padded by a number, or by a pair (before, after); got {padding}")
        return tuple((low, high) for low, high in (per_axis(axis, 2, "padding", least=0) for axis in axes))
    if padding not in _NAMED_PADDINGS:
        raise ValueError(f"padding must be {', '.join(map(repr, _NAMED_PADDINGS))} or numbers, not {padding!r}")
    if padding != "same":
        return tuple(({"valid": 0, "full": size - 1, "half": size // 2}[padding],) * 2 for size in window)
    totals = (
        max(size - 1 - ((fixed_size(x, axis) - 1) % stride if stride > 1 else 0), 0)
        for axis, (size, stride) in enumerate(zip(window, strides, strict=True), x.ndim - rank)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def window_counts(x: Expr, window: Ints, strides: Ints, padding: Margins) -> list[Dim]:
    """How many whole windows fit along each of the last axes. `window` is dilated."""
    require_windows_fit(x, window, padding)
    axes = zip(x.shape[x.ndim - len(window) :], window, strides, padding, strict=True)
    return [whole_windows(x, size, span - sum(ends), stride) for size, span, stride, ends in axes]


def require_windows_fit(x: Expr, window: Ints, padding: Margins) -> None:
    sizes = x.shape[x.ndim - len(window) :]
    problem = f"a window that spans {window} does not fit into axes of sizes {sizes} with padding {padding}"
    for size, span, ends in zip(sizes, window, padding, strict=True):
        require_size(x, size, span - sum(ends), problem)


def require_size(x: Expr, size: Dim, least: int, problem: str) -> None:
    if isinstance(size, int):
        if size < least:
            raise ValueError(problem)
    elif least > 0:
        message = f"{problem}, where a run-time size is {{}}"
        ops.check(x.builder.size(size), x.builder.size(size) >= least, error=ValueError, message=message)


def whole_windows(x: Expr, size: Dim, least: int, stride: int) -> Dim:
    """Their number along an axis that is known to have the `least` size that one needs."""
    if isinstance(size, int):
        return (size - least) // stride + 1
    if (least, stride) == (1, 1):
        return size
    return x.builder.dim(lambda n: ops.maximum(ops.floor_divide(n - least, stride) + 1, 1), size)


def with_fixed(x: Expr, axes: Sequence[int]) -> Expr:
    """`x`, with the present sizes of these axes built into the code."""
    shape = x.shape
    for axis in axes:
        shape = replaced(shape, axis, fixed_size(x, axis))
    return x.fitted(shape)


def output_dim(
    size: int, window: int, *, stride: int = 1, padding: int = 0, dilation: int = 1, caffe_pooling: bool = False
) -> int:
    """How many windows fit along an axis. Caffe's pooling adds a partial one, unless that starts in the padding."""
    given = {"size": size, "window": window, "stride": stride, "padding": padding, "dilation": dilation}
    size, window, stride, padding, dilation = (
        per_axis(number, 1, name, least=int(name not in ("size", "padding")))[0] for name, number in given.items()
    )
    (span,) = spans((window,), (dilation,))
    slack = size + 2 * padding - span
    count = (-(-slack // stride) if caffe_pooling else slack // stride) + 1
    if count < 1:
        raise ValueError(f"a window that spans {span} does not fit into an axis of size {size} with padding {padding}")
    return count - bool(caffe_pooling and padding > 0 and (count - 1) * stride >= size + padding)
