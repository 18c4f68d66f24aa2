"""A closure cannot be pickled, but the public call that made it can. Such pickles name nothing that may move."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, ParamSpec

P = ParamSpec("P")


class _Public:
    """Unpickles as `tracegrad.<name>`, wherever that is defined by then. A colon follows a module to import."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        resolve, (name,) = self.__reduce__()
        return resolve(name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (f"tracegrad.{self.name}" if ":" in self.name else f"tracegrad:{self.name}",)


def name_publicly(package: dict[str, Any]) -> None:
    """Makes pickles name a package's public functions by the package, and not by the modules inside it."""
    for name in package["__all__"]:
        if isinstance(function := package[name], FunctionType):
            function.__module__, function.__qualname__ = package["__name__"], name


def as_name(name: str) -> tuple[Any, ...]:
    """What `__reduce__` gives for `tracegrad.<name>` itself."""
    return _Public(name).__reduce__()


def as_call(name: str, /, *args: Any, **options: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for the result of `tracegrad.<name>(*args, **options)`."""
    return operator.call, (functools.partial(_Public(name), *args, **options),)


class Deferred:
    """Stands, among the arguments of one reduction, for the result of another."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def travels_by_value(function: Any) -> bool:
    """Whether cloudpickle is at work, and sends this function whole. `__reduce__` is not told who pickles."""
    frame: Any = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith("tracegrad."):
        frame = frame.f_back
    registered = frame and frame.f_globals.get("list_registry_pickle_by_value")
    if not registered:
        return False
    is_local = "<" in function.__qualname__
    return is_local or any(f"{function.__module__}.".startswith(f"{name}.") for name in ("__main__", *registered()))


def global_name(wrapper: Any) -> str | None:
    """The name to pickle it by, if it has replaced the function that it decorates."""
    name, holder = getattr(wrapper, "__qualname__", ""), sys.modules.get(wrapper.__module__)
    found = functools.reduce(lambda outer, part: getattr(outer, part, None), name.split("."), holder)
    return name if found is wrapper and not travels_by_value(wrapper) else None


class Wrapper(functools.partial[Any]):
    """Calls and binds as `function` does, has the name and signature of `like`, and pickles as `reduce()` says.

    A third item of `reduce()` holds the arguments of methods to call afterwards, which may lead back to the wrapper.
    """

    _reduce: Callable[[], tuple[Any, ...]]

    @classmethod
    def of(cls, function: Callable[..., Any], like: Any, reduce: Callable[[], tuple[Any, ...]]) -> Wrapper:
        wrapper = cls(function)
        functools.update_wrapper(wrapper, function, updated=())  # for a `like` that has no name
        functools.update_wrapper(wrapper, like, updated=())
        wrapper._reduce = reduce
        return wrapper

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        """Python pickles a bound method by its function's name."""
        if name != self.__name__:  # type: ignore[has-type]
            self.__module__, self.__name__, self.__qualname__ = owner.__module__, name, f"{owner.__qualname__}.{name}"

    def __repr__(self) -> str:
        return f"<function {self.__qualname__} at {id(self):#x}>"

    def __reduce__(self) -> Any:
        return global_name(self) or self._reduce()

    def __setstate__(self, calls: Mapping[str, Sequence[Any]]) -> None:
        for method, args in calls.items():
            getattr(self, method)(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        try:
            reduced = self.__reduce__()
        except TiedToGlobals:
            return self  # as a plain function is its own copy
        return self if isinstance(reduced, str) else copy._reconstruct(self, memo, *reduced)  # type: ignore[attr-defined]


class TiedToGlobals(TypeError):
    """A copy would part the function from the variables that it finds by itself."""


def wraps(like: Any, name: str, /, **options: Any) -> Callable[[Callable[..., Any]], Wrapper]:
    """As `functools.wraps`, for what `tracegrad.<name>(like, **options)` gives."""
    return lambda function: Wrapper.of(function, like, lambda: as_call(name, like, **options))


def gives_picklable(factory: Callable[P, Any]) -> Callable[P, Any]:
    """For a function that makes a closure, and is public in its subpackage of tracegrad."""

    @functools.wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> Wrapper:
        made, name = factory(*args, **kwargs), f"{factory.__module__.split('.')[1]}.{factory.__name__}"
        return Wrapper.of(made, made, lambda: as_call(name, *args, **kwargs))

    return make
