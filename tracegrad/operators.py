"""Python's arithmetic and comparison operators, for each class that stands in for an array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any


def _methods(name: str) -> tuple[Callable[..., Any], ...]:
    """An operator's plain, reflected and in-place methods."""
    function, augmented = getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}")
    return (
        lambda self, other: self._operate(function, self, other),
        lambda self, other: self._operate(function, other, self),
        lambda self, other: self._operate_in_place(function, augmented, other),
    )


def _method(name: str) -> Callable[..., Any]:
    """For an operator that has no reflected method."""
    function = getattr(operator, name)
    return lambda self, *other: self._operate(function, self, *other)


class Arithmetic:
    """Since `==` is elementwise, a subclass has no hash unless it defines one."""

    __slots__ = ()

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)`, of which this object is one."""
        raise NotImplementedError

    def _operate_in_place(self, function: Callable[..., Any], augmented: Callable[..., Any], other: Any) -> Any:
        """For `+=` and the like: `function` is then `operator.add`, and `augmented` is `operator.iadd`."""
        raise NotImplementedError

    __add__, __radd__, __iadd__ = _methods("add")
    __sub__, __rsub__, __isub__ = _methods("sub")
    __mul__, __rmul__, __imul__ = _methods("mul")
    __truediv__, __rtruediv__, __itruediv__ = _methods("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _methods("floordiv")
    __mod__, __rmod__, __imod__ = _methods("mod")
    __pow__, __rpow__, __ipow__ = _methods("pow")
    __matmul__, __rmatmul__, __imatmul__ = _methods("matmul")
    __and__, __rand__, __iand__ = _methods("and_")
    __or__, __ror__, __ior__ = _methods("or_")
    __xor__, __rxor__, __ixor__ = _methods("xor")
    __lshift__, __rlshift__, __ilshift__ = _methods("lshift")
    __rshift__, __rrshift__, __irshift__ = _methods("rshift")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_method, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("neg", "pos", "abs", "invert"))
