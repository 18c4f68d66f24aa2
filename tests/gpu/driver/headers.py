"""Prototypes and constants, read from NVIDIA's own headers."""

import ctypes
import re
from functools import cache
from pathlib import Path

_FILES = {"cuda.h": "cudart", "driver_types.h": "cudart", "library_types.h": "cudart", "cublas_api.h": "cublas"}
_FILES |= {f"cudnn_{part}.h": "cudnn" for part in ("graph", "ops", "cnn", "adv")} | {"nccl.h": "nccl"}
_SCALARS = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "unsigned": ctypes.c_uint,
    "int32_t": ctypes.c_int,
    "uint32_t": ctypes.c_uint,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "long long int": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
    "CUdevice": ctypes.c_int,
    "CUdeviceptr": ctypes.c_uint64,
    "cudaDataType": ctypes.c_int,
    "char": ctypes.c_ubyte,
}


@cache
def _text():
    from cuda.pathfinder import find_nvidia_header_directory

    texts = []
    for file, library in _FILES.items():
        folder = find_nvidia_header_directory(library)
        assert folder, f"{file} was not found: install tracegrad[test]"
        texts.append(Path(folder, file).read_text())
    return re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED\w*", "", "\n".join(texts), flags=re.DOTALL)


@cache
def _enums():
    return {name: body for body, name in re.findall(r"typedef enum\s*\w*\s*\{([^}]*)\}\s*(\w+)", _text())}


@cache
def constants():
    """Every enumerator and macro that is written as a number."""
    number = r"(-?(?:0x[\da-fA-F]+|\d+))\s*"
    found = re.findall(rf"(\w+)\s*=\s*{number}(?:,|$)", ",".join(_enums().values()))
    found += re.findall(rf"#define (\w+)[ \t]+{number}\n", _text())
    flags = {name: 1 << int(bit) for name, bit in re.findall(r"#define (\w+)[ \t]+\(1U << (\d+)\)", _text())}
    return {name: int(value, 16 if "x" in value else 10) for name, value in found} | flags


@cache
def _declarations():
    results = r"CUresult CUDAAPI|cublasStatus_t CUBLASWINAPI|CUDNNWINAPI|ncclResult_t|const char\*"
    found = re.findall(rf"(?:{results})\s+(\w+)\s*\(([^)]*)\)\s*;", _text())
    declared = dict(reversed(found))  # later ones are for the driver's own use
    renamed = re.findall(r"#define (cu\w+)[ \t]+(cu\w+)\n", _text())
    return {new: declared[old] for old, new in renamed if old in declared} | declared


@cache
def _handles():
    return set(re.findall(r"typedef (?:__device_builtin__ )?struct \w+\s*\*\s*(\w+)\s*;", _text()))


def parameters(function):
    """The ctypes type of each parameter of a function that returns a status. Every pointer is a `c_void_p`."""
    declared = _declarations()[function]
    return [] if declared.strip() in ("void", "") else [_type(parameter) for parameter in declared.split(",")]


def cudnn_result(function):
    end = re.search(rf"CUDNNWINAPI\s+{function}\(", _text()).start()
    written = _text()[:end].rpartition("\n")[2].replace("const ", "").strip()
    special = {"void": None, "char *": ctypes.c_char_p}
    return special[written] if written in special else _type(f"{written} x")


@cache
def fields(struct):
    """As a `ctypes.Structure` lists them."""
    body = re.search(rf"typedef struct\s*\w*\s*\{{([^}}]*)\}}\s*{struct}\s*;", _text())[1]
    body = re.sub(r"\[([A-Z_]+)\]", lambda macro: f"[{constants()[macro[1]]}]", body)
    found = re.findall(r"(\w+)\s+(\w+)(?:\[(\d+)\])?\s*;", body)
    return [(name, _type(f"{kind} x") * int(count) if count else _type(f"{kind} x")) for kind, name, count in found]


@cache
def _structure(name):
    return type(name, (ctypes.Structure,), {"_fields_": fields(name)})


def nccl_result(function):
    written = re.search(rf"(ncclResult_t|const char\*)\s+{function}\(", _text())[1]
    return ctypes.c_int if written == "ncclResult_t" else ctypes.c_char_p


def _type(parameter):
    name = " ".join(parameter.replace("const ", "").split()[:-1])
    if "*" in parameter or "[" in parameter or name in _handles():
        return ctypes.c_void_p
    if name == "ncclUniqueId":
        return _structure(name)
    return ctypes.c_int if name in _enums() else _SCALARS[name]
