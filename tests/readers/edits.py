"""Random edits of bytes, JSON and arrays; and files put together as docs/saving.md says, with the right checksums."""

import copy
import hashlib
import json
import zlib

import numpy as np

from tracegrad.saving.tensors import dtype_name, stored_as

INTEGERS = [-(2**63), -(2**40), -2, -1, 0, 1, 2, 3, 5, 64, 65, 1000, 2**40, 2**62, 2**63 - 1, 2**63, 2**64]
ODD = [None, True, False, 0.5, 1e308, "", "\0", "\ud800", "é", "9" * 5000, [], {}, [[]], [None], {"": None}, *INTEGERS]
DTYPES = [
    "bool",
    "int8",
    "int32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex128",
    "float8_e5m2",
    "list",
    "object",
]
DTYPES += ["<U0", "<U1", "|S0", "<U999999999", "<M8[0s]", "<m8[ns]", "|V8"]
CODES = [
    "BOOL",
    "U8",
    "I8",
    "I32",
    "I64",
    "U64",
    "F16",
    "BF16",
    "F32",
    "F64",
    "C64",
    "F8_E4M3",
    "F8_E8M0",
    "F4",
    "F6_E2M3",
]
DEEP = "a list that is nested too deeply for Python to write"


def edited_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([10, len(data), len(data), len(data)])) + 1)
        other, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 100])
        match rng.randrange(6):
            case 0:
                data[at : at + 1] = [byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]]
            case 1:
                data[at : at + 1] = [rng.choice(b'0123456789-"\\{}[],:= \n\0\xff')]
            case 2:
                data[at : at + length] = data[other : other + length]
            case 3:
                data[at:at] = rng.randbytes(length)
            case 4:
                del data[at : at + length]
            case 5:
                del data[max(at, other) :]
    return bytes(data)


def places(stored):
    """Each holder in a JSON value, with each of its keys."""
    keys = stored if isinstance(stored, dict) else range(len(stored)) if isinstance(stored, list) else ()
    return [place for key in keys for place in ((stored, key), *places(stored[key]))]


def other_integer(number, rng):
    return rng.choice([number + 1, number - 1, 2 * number, -number, rng.choice(INTEGERS)])


def edit_json(stored, rng, words=()):
    """Changes one part in place, most often to something of its own kind."""
    if not (everywhere := places(stored)):
        return
    holder, key = rng.choice(everywhere)
    old, choice = holder[key], rng.random()
    if choice < 0.1:
        del holder[key]
    elif choice < 0.15 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(old))
    elif choice < 0.35:
        holder[key] = copy.deepcopy(rng.choice([*ODD, DEEP, *words]))
    elif choice < 0.7 and type(old) is int:
        holder[key] = other_integer(old, rng)
    elif choice < 0.7 and (old in DTYPES or old in CODES):
        holder[key] = rng.choice(DTYPES if old in DTYPES else CODES)
    else:
        alike = [other[name] for other, name in everywhere if name == key or type(other[name]) is type(old)]
        holder[key] = copy.deepcopy(rng.choice(alike))


def edited_array(array, rng):
    array = np.array(array)
    if array.dtype.kind in "iu" and array.size and rng.random() < 0.85:
        flat, at = array.reshape(-1), rng.randrange(array.size)
        flat[at] = np.array(other_integer(int(flat[at]), rng) % 2**64, np.uint64).astype(array.dtype)
        return array
    noise = np.frombuffer(rng.randbytes(array.nbytes), array.dtype).reshape(array.shape)
    return rng.choice([noise, array.reshape(-1)[1:], array[None], np.zeros(array.shape, rng.choice(DTYPES[:6]))])


def as_json(value):
    return json.dumps(value, separators=(",", ":")).replace(f'"{DEEP}"', "[" * 3000 + "]" * 3000)


def tensor_file(arrays, edit_header=lambda header: None, metadata=lambda header: {}):
    """`metadata` is given the header once that has been edited."""
    header, end = {}, 0
    for name, array in arrays.items():
        (code, shape), start, end = stored_as(array.dtype, array.shape), end, end + array.nbytes
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    edit_header(header)
    text = as_json({"__metadata__": metadata(header), **header}).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in arrays.values())


def our_file(kind, contents, arrays, edit=lambda part: None):
    """`edit` may change the header's entries, and the metadata, before the checksum is taken."""

    def metadata(header):
        tensors = [[name, dtype_name(x.dtype), f"{zlib.crc32(x.tobytes()):08x}"] for name, x in arrays.items()]
        parts = {"kind": kind, "version": "1", "tensors": tensors}
        edit(parts)
        parts |= {"contents": as_json(contents), "tensors": as_json(parts.get("tensors"))}
        entries = [[name, [x.get("dtype"), x.get("shape")]] for name, x in sorted(header.items()) if type(x) is dict]
        covered = [[parts.get(key) for key in ("kind", "version", "contents", "tensors")], entries]
        parts["sha256"] = hashlib.sha256(as_json(covered).encode()).hexdigest()
        return {f"tracegrad.{key}": value for key, value in parts.items()}

    return tensor_file(arrays, edit, metadata)
