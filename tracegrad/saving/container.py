"""A safetensors file whose metadata has a kind, a version, JSON contents and checksums.

The library checks the header. The bytes are streamed here, since it would hold them twice and has no 8-bit floats
for NumPy.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from typing import Any, TypeAlias

import numpy as np
import safetensors

from tracegrad.errors import FileFormatError
from tracegrad.files import replacing
from tracegrad.runtime.residence import on_host
from tracegrad.saving.tensors import NAMES, Tensor, dtype_name, dtype_named, pieces, require_text, stored_as

FilePath: TypeAlias = str | os.PathLike[str]
Table: TypeAlias = dict[str, tuple[str, list[int]]]  # the code and shape of each tensor

RESERVED_NAME = "__metadata__"
_KIND, _VERSION, _CONTENTS, _TENSORS, _DIGEST = _KEYS = tuple(
    f"tracegrad.{key}" for key in ("kind", "version", "contents", "tensors", "sha256")
)
_READERS = {"checkpoint": "tg.load", "function": "tg.load_function"}
_LARGEST_HEADER = 100_000_000  # that safetensors reads


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _digest(metadata: Mapping[str, str], table: Table) -> str:
    covered = [[metadata.get(key) for key in _KEYS if key != _DIGEST], sorted(table.items())]
    return hashlib.sha256(_json(covered).encode()).hexdigest()


def _as_text(path: FilePath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"the first argument must be the path of a file, not a {type(path).__name__}")
    return os.fsdecode(path)


def write(path: FilePath, kind: str, version: int, contents: Any, arrays: Mapping[str, Any]) -> None:
    """Atomically. `contents` is anything that JSON holds, and `arrays` are NumPy's or device arrays."""
    table = {name: stored_as(array.dtype, array.shape) for name, array in arrays.items()}
    # The widest come first, so that each is aligned for tools that map the file.
    order = sorted(arrays, key=lambda name: -dtype_named(NAMES[table[name][0]]).itemsize)
    entries, end = {}, 0
    for name in order:
        start, end = end, end + arrays[name].nbytes
        entries[name] = {"dtype": table[name][0], "shape": table[name][1], "data_offsets": [start, end]}
    checksums, text = dict.fromkeys(arrays, 0), _json(contents)

    def header() -> bytes:
        tensors = [[name, dtype_name(array.dtype), f"{checksums[name]:08x}"] for name, array in arrays.items()]
        metadata = {_KIND: kind, _VERSION: str(version), _CONTENTS: text, _TENSORS: _json(tensors)}
        encoded = _json({RESERVED_NAME: {**metadata, _DIGEST: _digest(metadata, table)}, **entries}).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    if (size := len(header())) > _LARGEST_HEADER:
        raise ValueError(
            f"what is not in arrays takes {size} bytes, and a file has room for {_LARGEST_HEADER}; "
            "make arrays of long lists and strings"
        )
    with replacing(_as_text(path)) as file:
        file.seek(size)  # the checksums change what the header says, but not its length
        for name in order:
            for piece in pieces(np.asarray(on_host(arrays[name]))):
                checksums[name] = zlib.crc32(piece.data, checksums[name])
                file.write(piece.data)
        file.seek(0)
        file.write(header())


class Reader:
    """An open file whose header has been checked. `kind` is None if another tool wrote it."""

    def __init__(self, path: str, file: BufferedReader, metadata: Mapping[str, str], table: Table) -> None:
        self.path, self._file, self._metadata, self._table = path, file, metadata, table
        self.kind = metadata.get(_KIND, "") if any(key in metadata for key in _KEYS) else None
        self.tensors: dict[str, Tensor] = {}
        self._starts: dict[str, int] = {}
        self._checksums: dict[str, int] = {}
        start = 8 + int.from_bytes(file.read(8), "little")
        for name, (code, shape) in table.items():
            if code not in NAMES:
                raise FileFormatError(f"{path}: tensor {name!r} has dtype {code}, which NumPy cannot hold")
            self.tensors[name], self._starts[name] = Tensor(dtype_named(NAMES[code]), tuple(shape)), start
            start += math.prod(shape) * self.tensors[name].dtype.itemsize

    def contents(self, kind: str, newest: int) -> Any:
        """Checks the kind, the version and the metadata. From here on, `read` checks each array too."""
        if self.kind is None:
            raise FileFormatError(f"{self.path} holds arrays from another tool, not a {kind}; read it with tg.load")
        version = self._metadata.get(_VERSION, "")
        # First, since a later version may have other checksums.
        number = int(version) if version.isdecimal() and len(version) < 10 else 0
        if self.kind == kind and number > newest:
            raise FileFormatError(
                f"{self.path} has format version {number}, and this tracegrad reads up to {newest}; upgrade tracegrad"
            )
        if self._metadata.get(_DIGEST) != _digest(self._metadata, self._table):
            raise FileFormatError(f"{self.path} is damaged or was altered: its header does not match its checksum")
        if self.kind != kind:
            reader = _READERS.get(self.kind, "a newer tracegrad")
            raise FileFormatError(f"{self.path} holds a {self.kind}, not a {kind}; read it with {reader}")
        with self.parsing():
            if not number:
                raise ValueError(f"there is no version {version!r}")
            for name, given, checksum in json.loads(self._metadata[_TENSORS]):
                dtype, stored = dtype_named(given), self.tensors[name]
                shape = stored.shape if dtype == stored.dtype else stored.shape[:-1]
                if stored_as(dtype, shape) != self._table[name]:
                    raise ValueError(f"{stored} cannot hold {dtype}")
                self.tensors[name], self._checksums[name] = Tensor(dtype, shape), int(checksum, 16)
            return json.loads(self._metadata[_CONTENTS])

    def read(self, name: str) -> np.ndarray:
        """A new array, which owns its memory."""
        with self.parsing():  # an empty tensor's shape may be one that NumPy cannot hold
            array = np.empty(self.tensors[name].shape, self.tensors[name].dtype)
        memory = array.reshape(-1).view(np.uint8).data
        self._file.seek(self._starts[name])
        if self._file.readinto(memory) != array.nbytes:
            raise FileFormatError(f"{self.path} was truncated while tensor {name!r} was being read")
        if name in self._checksums and zlib.crc32(memory) != self._checksums[name]:
            raise FileFormatError(f"{self.path} is damaged or was altered: tensor {name!r} does not match its checksum")
        with self.parsing():
            return require_text(array)

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """For code that interprets the contents, which may be nonsense even though their checksum is right."""
        try:
            yield
        except FileFormatError:
            raise
        except RecursionError:
            raise FileFormatError(f"{self.path} is malformed: its contents are nested too deeply") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FileFormatError(f"{self.path} is malformed: {type(error).__name__}: {error}") from error


@contextmanager
def opened(path: FilePath) -> Iterator[Reader]:
    path = _as_text(path)
    while True:
        with open(path, "rb") as file:
            metadata, table = _header(path, file)
            # The library opened it again by name, and a writer may have replaced it in between.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                yield Reader(path, file, metadata, table)
                return


def _header(path: str, file: BufferedReader) -> tuple[dict[str, str], Table]:
    try:
        with safetensors.safe_open(path, "numpy") as library:
            slices = {name: library.get_slice(name) for name in library.offset_keys()}
            return library.metadata() or {}, {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}
    except safetensors.SafetensorError as error:
        size, start = os.fstat(file.fileno()).st_size, file.read(9)
        problem = "is truncated or damaged" if start[8:] in (b"", b"{") else "is not a safetensors file"
        raise FileFormatError(f"{path} {problem}: it has {size} bytes ({error})") from None
