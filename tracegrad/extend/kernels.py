"""`ptx_kernel`: a user's own GPU kernel as an operation."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tracegrad import tree
from tracegrad.errors import UnsupportedError
from tracegrad.extend.c_functions import flat_arguments, passed_as
from tracegrad.extend.ptx_text import Entry, Parameter, read_entry
from tracegrad.extend.python_functions import PythonCall, PythonOp
from tracegrad.extend.result_types import call_with_some, require_readable
from tracegrad.extend.rules import Differentiable, Signature, as_function
from tracegrad.ir import Type
from tracegrad.ir.dtypes import canonical
from tracegrad.pickling import as_call
from tracegrad.trace import Skeleton, lift, wrap
from tracegrad.trace.recording import HOLE

if TYPE_CHECKING:
    from tracegrad.cuda.devices import Device
    from tracegrad.cuda.modules import Kernel
    from tracegrad.cuda.streams import Stream

_THREADS = 256
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


def ptx_kernel(
    ptx: str,
    entry: str,
    result_type: Any,
    *,
    dtypes: Any,
    launch: Callable[..., Any] | None = None,
    scalars: Callable[..., Any] | None = None,
    cpu: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
    vjp: Any = None,
    vectorized: bool = False,
) -> Callable[..., Any]:
    """A function that launches the kernel `entry` of the text `ptx`. See `as_op` for the options that it shares.

    The kernel takes the address of each argument, then that of each result, then the numbers from `scalars`. Arguments
    are converted to `dtypes`: one for all, or one each. `launch` gives `(blocks, threads)`, each of up to three axes.
    Both functions are given arrays of the arguments' shapes, with no contents. By default there is a thread for each
    element of the first result, and a last parameter may take their number. `cpu` is a NumPy function for the CPU.
    """
    if not isinstance(ptx, str):
        raise TypeError(f"ptx must be the text of a PTX module, not a {type(ptx).__name__}")
    require_readable(result_type)
    functions = {"launch": launch, "scalars": scalars, "cpu": cpu}
    for role, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"the {role} of {entry} must be a function of its arguments, not {function!r}")
    dtypes = [*map(canonical, dtypes)] if isinstance(dtypes, tuple | list) else canonical(dtypes)
    op = _KernelOp(read_entry(ptx, entry), dtypes, launch, scalars, cpu, vectorized)
    options = {"dtypes": dtypes, **functions, "jvp": jvp, "vjp": vjp, "vectorized": vectorized}
    made_by = partial(as_call, "extend.ptx_kernel", ptx, entry, result_type, **options)
    return as_function(entry, Differentiable(entry, partial(op, result_type), Signature(None), jvp, vjp).call, made_by)


def _no_cpu(name: str, *_: Any) -> NoReturn:
    raise UnsupportedError(
        f"{name} is a GPU kernel, and is needed on the CPU: the function runs there, is interpreted, or asks in Python "
        'for a value that depends on it. Use device="cuda", or give ptx_kernel a NumPy function as cpu='
    )


class _KernelCall(PythonCall):
    op: _KernelOp

    def launch(
        self, stream: Stream, record: int, addresses: Sequence[int], operands: Sequence[Type], results: Sequence[Type]
    ) -> None:
        op, count = self.op, math.prod(results[0].shape)  # type: ignore[arg-type]
        args, _ = self.arguments.fill(np.broadcast_to(np.zeros((), dtype), shape) for dtype, shape in operands)  # type: ignore[arg-type]
        geometry = call_with_some(op.geometry, args, {}) if op.geometry else (-(-count // _THREADS), _THREADS)
        if not isinstance(geometry, tuple | list) or len(geometry) != 2:
            raise TypeError(f"the launch function of {self} must give (blocks, threads), not {geometry!r}")
        blocks, threads = map(self._axes, geometry, (_MOST_BLOCKS, _MOST_THREADS), ("blocks", "threads"))
        parameters = op.entry.parameters[len(addresses) :]
        numbers = call_with_some(op.scalars, args, {}) if op.scalars else [count] * len(parameters)
        numbers = numbers if isinstance(numbers, tuple | list) else [numbers]
        if len(numbers) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters) or "none"
            raise TypeError(f"scalars gives {len(numbers)} numbers, but after its arrays {self} takes: {names}")
        words = [*map(self._word, numbers, parameters)]
        if 0 in blocks or 0 in threads:
            if any(0 not in shape for _, shape in results):
                raise ValueError(f"{self} has results to write, but {blocks} blocks of {threads} threads")
            return
        if math.prod(threads) > _MOST_THREADS[0]:
            raise ValueError(f"a block of {self} cannot have {threads} threads; {_MOST_THREADS[0]} are allowed in all")
        op.loaded(stream.device).launch_grid(stream, blocks, threads, [*addresses, *words, record])

    def _axes(self, given: Any, most: tuple[int, ...], role: str) -> tuple[int, ...]:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
        if not 1 <= len(sizes) <= 3 or not all(0 <= size <= limit for size, limit in zip(sizes, most, strict=False)):
            raise ValueError(f"{self} cannot be launched with {given} {role}; the most are {most}")
        return (*sizes, 1, 1)[:3]

    def _word(self, number: Any, parameter: Parameter) -> int:
        """The bits of a parameter. Compilers declare C's `int` as unsigned, so a negative number may be one too."""
        name, dtype, is_untyped = parameter
        is_float, bits = isinstance(number, float | np.floating), 8 * dtype.itemsize
        if not (isinstance(number, int | np.integer) or (is_float and (dtype.kind == "f" or is_untyped))):
            raise TypeError(f"the parameter {name} of {self} is {dtype}, but scalars gives {number!r}")
        if is_float or dtype.kind == "f":
            data = np.array(number, f"<f{dtype.itemsize}").tobytes()
        elif -(2 ** (bits - 1)) <= number < 2 ** (bits - (dtype.kind == "i")):
            data = (int(number) % 2**bits).to_bytes(8, "little")
        else:
            raise OverflowError(f"the parameter {name} of {self} is {dtype}, and cannot hold {number}")
        return struct.unpack("<q", data.ljust(8, b"\0"))[0]


class _KernelOp(PythonOp):
    language, call_type = "ptx", _KernelCall

    def __init__(self, entry: Entry, dtypes: Any, geometry: Any, scalars: Any, cpu: Any, vectorized: bool) -> None:
        super().__init__(entry.name, cpu or partial(_no_cpu, entry.name), vectorized, ordered=False)
        self.entry, self.geometry, self.scalars, self._dtypes = entry, geometry, scalars, dtypes
        self.signature = Signature(None)
        self._loaded: dict[Device, Kernel] = {}

    def __call__(self, result_type: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"{self.name} is a GPU kernel, and takes no keywords")
        leaves = flat_arguments(self.name, args)
        dtypes = self._dtypes if isinstance(self._dtypes, list) else [self._dtypes] * len(leaves)
        if len(dtypes) != len(leaves):
            raise TypeError(f"{self.name} has dtypes for {len(dtypes)} arguments, but was given {len(leaves)}")
        arrays = [
            wrap(passed_as(lift(x), dtype, f"argument {i} of {self.name}"))
            for i, (x, dtype) in enumerate(zip(leaves, dtypes, strict=True))
        ]
        results = super().__call__(result_type, *Skeleton(tree.flatten(args)[1], (HOLE,) * len(arrays)).fill(arrays))
        self._require_parameters(len(arrays), len(tree.leaves(results)))
        return results

    def _require_parameters(self, arguments: int, results: int) -> None:
        parameters, count = self.entry.parameters, arguments + results
        addresses, rest = parameters[:count], parameters[count:]
        fits = len(addresses) == count and all(x.dtype.itemsize == 8 and x.dtype.kind != "f" for x in addresses)
        if not fits or not (self.scalars or not rest or (len(rest) == 1 and rest[0].dtype.kind != "f")):
            declared = ", ".join(f"{x.dtype} {x.name}" for x in parameters)
            raise TypeError(
                f"the PTX declares {self.name}({declared}), but it is given {count} addresses of 64 bits, for "
                f"{arguments} arguments and {results} results, and then the numbers from scalars="
            )

    def loaded(self, device: Device) -> Kernel:
        from tracegrad.cuda.modules import Module

        if device not in self._loaded:
            self._loaded.setdefault(device, Module(device, self.entry.ptx).kernel(self.name))
        return self._loaded[device]
