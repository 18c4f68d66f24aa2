"""`jit`: trace once for each kind of arguments, compile, and reuse."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from tracegrad.configuration.values import parse_device, parse_linalg_errors, parse_mode, parse_names
from tracegrad.ir import Graph
from tracegrad.pickling import as_call, global_name
from tracegrad.trace import user_errors
from tracegrad.transforms.jit.arguments import BoundMethod
from tracegrad.transforms.jit.cache import Cache, CacheInfo, Options
from tracegrad.transforms.jit.lowered import Lowered
from tracegrad.transforms.jit.reasons import name_of
from tracegrad.transforms.jit.selection import DynamicAxes, Selection
from tracegrad.transforms.jit.settings import require_known

P = ParamSpec("P")
Bound = ParamSpec("Bound")
R = TypeVar("R")

if TYPE_CHECKING:

    class _Keywords(TypedDict, total=False):
        static_argnums: int | Iterable[int]
        static_argnames: str | Iterable[str]
        donate_argnums: int | Iterable[int]
        dynamic: bool | Mapping[str, int | Iterable[int]]
        device: str | None
        fastmath: bool
        stabilize: bool
        linalg_errors: str | None
        mode: str | None
        include: str | Iterable[str]
        exclude: str | Iterable[str]


@overload
def jit(f: Callable[P, R], **options: Unpack[_Keywords]) -> Jitted[P, R]: ...
@overload
def jit(**options: Unpack[_Keywords]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    f: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    dynamic: bool | Mapping[str, int | Iterable[int]] = False,
    device: str | None = None,
    fastmath: bool = False,
    stabilize: bool = True,
    linalg_errors: str | None = None,
    mode: str | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Any:
    """Compiles `f` to machine code, once for each combination of shapes, dtypes and static values that it meets.

    Also a decorator, with or without options, for functions and methods.

    static_argnums, static_argnames: arguments that `f` sees as they are, and that are part of the key
    donate_argnums: arguments whose arrays the caller has no more use for, so that results may take their memory
    dynamic: axes for which one compilation serves every size: True for all, or by parameter, as in {"x": (0,)}
    device: where it runs, such as "cuda:0"; None is the GPU that has its arrays, or else `tg.config.device`
    fastmath: lets the compiler make changes that alter rounding
    stabilize: with False, unstable formulas such as `log(1 + x)` stay as they are written
    linalg_errors: whether a factorisation that fails should "raise" or give "nan"; None follows an enclosing `jit`,
        or else `tg.config.linalg_errors`, which starts as "raise"
    mode: "compile"; "interpret" to run the graph with NumPy; or "debug" to check every pass and kernel against that.
        None follows `tg.config.mode`
    include, exclude: names of passes to switch on or off for this function, from `tg.debug.passes()`
    """
    mode, device = _parsed("mode", parse_mode, mode), _parsed("device", parse_device, device)
    linalg_errors = _parsed("linalg_errors", parse_linalg_errors, linalg_errors)
    passes = _parsed("include", parse_names, include or ()), _parsed("exclude", parse_names, exclude or ())
    require_known("include", passes[0])
    require_known("exclude", passes[1])
    if both := {*passes[0]}.intersection(passes[1]):
        raise ValueError(f"the pass {min(both)!r} cannot be both included and excluded")

    def decorate(function: Callable[..., Any]) -> Jitted:
        if not callable(function):
            raise TypeError(f"jit takes a function, not a {type(function).__name__}; options go by keyword")
        static = Selection.of(function, static_argnums, static_argnames, "static")
        donated = Selection.of(function, donate_argnums, (), "donate")
        if both := static.positions & donated.positions:
            raise ValueError(f"argument {min(both)} cannot be both static and donated")
        axes = DynamicAxes.of(function, dynamic)
        options = Options(static, donated, axes, bool(fastmath), bool(stabilize), mode, device, linalg_errors, *passes)
        return Jitted(function, options)

    return decorate if f is None else decorate(f)


def _parsed(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return value if value is None else parse(value)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


class Jitted(Generic[P, R]):
    """What `jit` makes: a function with the signature of the one that it wraps."""

    # As a slot, `__call__` can be the native entry itself, with no Python frame before it.
    __slots__ = ("__call__", "__dict__", "__weakref__", "_jit_cache")

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._jit_cache = Cache(function, options, functools.partial(_install_entry, weakref.ref(self)))
        self.__call__ = self._jit_cache.call  # type: ignore[method-assign]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Jitted[Concatenate[Any, Bound], R], instance: Any, owner: type | None = None
    ) -> Jitted[Bound, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else BoundMethod(self, instance)

    def __repr__(self) -> str:
        from tracegrad.transforms.jit.views import counts, signature

        return f"<jit {signature(self._jit_cache.function)}: {counts(self._jit_cache)}>"

    def _repr_html_(self) -> str:
        from tracegrad.transforms.jit.views import jitted_card

        return jitted_card(self._jit_cache)

    def __reduce__(self) -> Any:
        """Pickles by name where it replaced the function that it decorates. Compiled code does not travel."""
        return global_name(self) or as_call("jit", self._jit_cache.function, **_keywords(self._jit_cache.options))

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        """Traces a call with these arguments, to show what would run. The cache is left alone."""
        from tracegrad.transforms.jit.views import with_names

        cache = self._jit_cache

        def traced(for_gpu: bool) -> Graph:
            with user_errors():
                arguments = cache.arguments(args, kwargs)
                recording = cache.trace(arguments, cache.new_path(), for_gpu)
            return with_names(cache.function, arguments, recording)

        return Lowered(name_of(cache.function), traced, cache.passes())

    def cache_info(self) -> CacheInfo:
        """The counts of `traces`, `compiles` and `disk_hits`, and the reason for the `last_retrace`."""
        return self._jit_cache.info

    def clear_cache(self) -> None:
        """Forgets every specialisation, frees its code, and sets the counts of `cache_info` to zero."""
        self._jit_cache.clear()


def _keywords(options: Options) -> dict[str, Any]:
    """Those that make `jit` choose these options. Defaults are left out."""
    keywords = options._asdict()
    static, donated, axes = map(keywords.pop, ("static", "donated", "dynamic"))
    keywords |= {
        "static_argnums": tuple(sorted(static.positions)),
        "static_argnames": tuple(sorted(static.names)),
        "donate_argnums": tuple(sorted(donated.positions)),
        "dynamic": {name: chosen for name, _, chosen in axes.named} or axes.everywhere,
    }
    return {name: value for name, value in keywords.items() if value != (jit.__kwdefaults__ or {})[name]}


def _install_entry(weak: weakref.ref[Jitted], tables: list[Any], otherwise: Callable[..., Any]) -> None:
    from tracegrad.codegen_cpu.entry import make_entry

    if jitted := weak():
        jitted.__call__ = make_entry(tables, otherwise)  # type: ignore[method-assign]
