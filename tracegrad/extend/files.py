"""`load_npy`: an array that is read from a file each time its function runs."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np

from tracegrad.extend.functions import as_op
from tracegrad.extend.result_types import shape_and_dtype
from tracegrad.ir.dtypes import DType, canonical, is_integer
from tracegrad.numpy.rules.operands import array
from tracegrad.trace import traceable, user_errors, wrap

Sizes = tuple[int | None, ...]


def load_npy(path: Any, file_type: Any, *args: Any, rows: Any = None, mmap: bool = False, ordered: bool = False) -> Any:
    """The array in a `.npy` file, read on each call of the traced function. Nothing is ever unpickled.

    `file_type` is an example array or a `(shape, dtype)` pair, where None stands for any size. `path` may be a
    function of the real values of `args`. `rows` are integers that index the first axis; with `mmap`, only those are
    read. If `ordered`, the file is read in its turn among side effects.
    """
    with user_errors():
        shape, dtype = shape_and_dtype(file_type) or (None, None)
        if shape is None:
            raise TypeError(f"load_npy needs an example array or a (shape, dtype) pair, not {file_type!r}")
        if args and not callable(path):
            raise TypeError("load_npy takes more arguments only if `path` is a function of them")
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        sizes = tuple(None if size is None else int(size) for size in sizes)
        file = _File(path if callable(path) else os.fspath(path), sizes, canonical(dtype), mmap)
        return traceable(partial(_load, file, ordered))(rows, args)


def _load(file: _File, ordered: bool, rows: Any, args: tuple[Any, ...]) -> Any:
    op = partial(as_op, name="load_npy", ordered=ordered)
    shape: list[Any] = list(file.shape)
    if rows is not None:
        rows = wrap(array(np.asarray(rows) if isinstance(rows, range) else rows))
        if not is_integer(rows.dtype) or not shape:
            raise TypeError(f"rows must be integers, for a file with axes; they are {rows.dtype}, for {file.shape}")
    first = int(rows is not None)
    if any(size is None for size in shape[first:]):
        found = op(file.measure, ((len(shape),), np.int64))(*args)
        shape = [found[axis] if size is None else size for axis, size in enumerate(shape)]
    return op(file.read, ((*(rows.shape if first else ()), *shape[first:]), file.dtype))(rows, *args)


class _File:
    def __init__(self, path: Any, shape: Sizes, dtype: DType, mmap: bool) -> None:
        self._path, self.shape, self.dtype, self._mmap = path, shape, dtype, mmap

    def measure(self, *args: Any) -> np.ndarray:
        return np.array(self._open(args, mmap=True).shape, np.int64)

    def read(self, rows: Any, *args: Any) -> np.ndarray:
        contents = self._open(args, self._mmap)
        return contents if rows is None else contents[rows]

    def _open(self, args: tuple[Any, ...], mmap: bool) -> np.ndarray:
        """Mapping checks the header against the file's length before any memory is asked for."""
        path = os.fspath(self._path(*args)) if callable(self._path) else self._path
        try:
            mapped = np.lib.format.open_memmap(path, mode="r")
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{path!r} is not a whole .npy file of numbers: {error}") from None
        if mapped.dtype.newbyteorder("=") != self.dtype:
            raise TypeError(f"{path!r} holds {mapped.dtype}, but {self.dtype} was declared")
        pairs = zip(self.shape, mapped.shape, strict=False)
        if mapped.ndim != len(self.shape) or any(size not in (None, found) for size, found in pairs):
            raise ValueError(f"{path!r} has shape {mapped.shape}, but {self.shape} was declared")
        return mapped if mmap else np.load(path, allow_pickle=False)
