"""`Expr`, a value with operators and broadcasting: the language that rules and decompositions are written in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tracegrad.ir import Constant, Dim, Op, Shape, Value
from tracegrad.ir.dtypes import BOOL, DType, is_complex
from tracegrad.ir.graph import Params
from tracegrad.ops.primitive import PRIMITIVES

if TYPE_CHECKING:
    from tracegrad.ops.builder import Builder


def _binary(name: str, swapped: bool = False) -> Callable[[Expr, Any], Expr]:
    if swapped:
        return lambda self, other: PRIMITIVES[name](other, self)
    return lambda self, other: PRIMITIVES[name](self, other)


class Expr:
    """A value in a builder. Operands broadcast as in NumPy but must share a dtype, which Python numbers take on.

    `==` is not overloaded: use `ops.equal`, or compare `.value` by identity.
    """

    __slots__ = ("builder", "value")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def ndim(self) -> int:
        return len(self.value.type.shape)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)

    def __neg__(self) -> Expr:
        return PRIMITIVES["negative"](self)

    def __invert__(self) -> Expr:
        return PRIMITIVES["invert"](self)

    def __abs__(self) -> Expr:
        return PRIMITIVES["absolute"](self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value")

    def astype(self, dtype: DType) -> Expr:
        """Never drops an imaginary part: for that, take `real` first."""
        if dtype == self.dtype:
            return self
        if is_complex(self.dtype) and not is_complex(dtype):
            if dtype != BOOL:
                raise TypeError(f"real numbers are needed here, not {self.dtype}; take .real or abs() first")
            return PRIMITIVES["not_equal"](self, 0)
        return PRIMITIVES["convert"](self, dtype=dtype)

    @property
    def real(self) -> Expr:
        return PRIMITIVES["real"](self) if is_complex(self.dtype) else self

    @property
    def imag(self) -> Expr:
        return PRIMITIVES["imag"](self) if is_complex(self.dtype) else self.full_like(0)

    def conj(self) -> Expr:
        return PRIMITIVES["conjugate"](self) if is_complex(self.dtype) else self

    def full_like(self, element: Any) -> Expr:
        return self.builder.full(self.shape, element, self.dtype)

    def reshape(self, shape: Iterable[Dim]) -> Expr:
        shape = tuple(shape)
        return self if shape == self.shape else PRIMITIVES["reshape"](self, shape=shape)

    def transpose(self, order: Iterable[int]) -> Expr:
        order = tuple(order)
        return self if order == tuple(range(self.ndim)) else PRIMITIVES["transpose"](self, order=order)

    def move_axis(self, source: int, destination: int) -> Expr:
        order = [axis for axis in range(self.ndim) if axis != source]
        order.insert(destination, source)
        return self.transpose(order)

    def expand(self, shape: Shape, axes: Iterable[int]) -> Expr:
        """Repeats this value along `axes` of `shape`: the inverse, in shape, of a reduction over them."""
        axes = tuple(axes)
        if not axes:
            return self
        if isinstance(self.value, Constant) and self.value.data.ndim == 0:
            return self.builder.full(shape, self.value.data, self.dtype)
        return PRIMITIVES["broadcast"](self, shape=shape, axes=axes)

    def broadcast_to(self, shape: Shape) -> Expr:
        if shape == self.shape:
            return self
        if not self.shape:
            return self.expand(shape, range(len(shape)))
        lead = len(shape) - self.ndim
        pairs = zip(self.shape, shape[lead:], strict=False)
        own = tuple(1 if self.builder.stretches(dim, wanted) else wanted for dim, wanted in pairs)
        if lead < 0 or common_shape(self.shape, own) is None:
            raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        repeated = [axis for axis in range(len(shape)) if axis < lead or own[axis - lead] != shape[axis]]
        kept = [dim for axis, dim in enumerate(shape) if axis not in repeated]
        return self.fitted(own).reshape(kept).expand(shape, repeated)

    def fitted(self, shape: Shape) -> Expr:
        """This value as one of `shape`, which may differ from its own in run-time sizes. Those are checked."""
        if shape == self.shape:
            return self
        starts = tuple(
            0
            if own == wanted
            else self.builder.match(own, wanted, f"shapes {self.shape} and {shape} differ on axis {i}")
            for i, (own, wanted) in enumerate(zip(self.shape, shape, strict=True))
        )
        return PRIMITIVES["slice"](self, starts=starts, steps=(1,) * self.ndim, shape=shape)

    def sum(self, axes: Iterable[int]) -> Expr:
        axes = tuple(axes)
        return PRIMITIVES["sum"](self, axes=axes) if axes else self

    # Matching, for rewrite rules

    def made_by(self, op: Op) -> list[Expr] | None:
        """The operands, if this is a result of `op`."""
        node = self.value.node
        return [Expr(self.builder, value) for value in node.inputs] if node and node.op is op else None

    @property
    def params(self) -> Params:
        """The parameters of the node that made this."""
        return self.value.node.params if self.value.node else {}

    @property
    def uniform(self) -> Any:
        """The one value of all elements, as a NumPy scalar, if it is known; otherwise None."""
        value = self.value
        while value.node and value.node.op.name == "broadcast":
            value = value.node.inputs[0]
        return value.data[()] if isinstance(value, Constant) and value.data.ndim == 0 else None


def common_shape(*shapes: Shape) -> Shape | None:
    """What all can be `fitted` to, with fixed sizes where there are any. None if ranks or fixed sizes differ."""
    if len(set(map(len, shapes))) > 1:
        return None
    axes = [{dim for dim in dims if not isinstance(dim, Value)} or {dims[0]} for dims in zip(*shapes, strict=True)]
    return None if any(len(sizes) > 1 for sizes in axes) else tuple(sizes.pop() for sizes in axes)
