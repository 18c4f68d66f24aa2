"""Values that are saved as several parts, and always built anew: sparse matrices, lists and NumPy's generators."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracegrad import tree
from tracegrad.cuda.array import moved
from tracegrad.cuda.devices import Device
from tracegrad.saving.branches import Branch
from tracegrad.transforms.lists import List

GENERATORS = ("Generator", "RandomState")
KINDS = ("sparse", "List", *GENERATORS)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SPARSE_FORMATS = ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")


def split(value: Any) -> Branch | None:
    """`static` has all that must agree with a template's."""
    if isinstance(value, tree.Sparse) or tree.is_scipy_sparse(type(value)):
        arrays, structure = tree.flatten(value, sparse="whole")
        _, is_matrix, shape = structure.data
        static = {"format": value.format, "is_matrix": is_matrix, "shape": shape, "dtype": arrays[0].dtype}
        return Branch("sparse", ["data", "indices", "indptr"], arrays, static=static)
    if isinstance(value, List):
        return Branch("List", None, list(value), static={"dtype": value.dtype, "ndim": value.ndim})
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        seeds = getattr(bits.seed_seq, "state", None)  # for `spawn`
        return Branch("Generator", ["state", "seeds"], [bits.state, seeds], static=_algorithm(dict(bits.state)))
    if isinstance(value, np.random.RandomState):
        state: Any = value.get_state(legacy=False)
        return Branch("RandomState", ["state"], [state], static=_algorithm(state))
    return None


def _algorithm(state: dict[str, Any]) -> str:
    if (name := state["bit_generator"]) not in _BIT_GENERATORS:
        raise ValueError(f"{name} is not one of NumPy's bit generators")
    return name


def join(kind: str, static: Any, parts: list[Any], device: Device | None) -> Any:
    if kind == "sparse":
        return _sparse(static, parts, device)
    if kind == "List":
        return List(parts, **static)
    make_bits = getattr(np.random, _algorithm(parts[0]))
    if kind == "RandomState":
        legacy = np.random.RandomState(make_bits(0))
        legacy.set_state(parts[0])
        return legacy
    bits = make_bits(parts[1] and np.random.SeedSequence(**parts[1]))
    bits.state = parts[0]
    return np.random.Generator(bits)


def _sparse(static: dict[str, Any], arrays: list[Any], device: Device | None) -> Any:
    from tracegrad.sparse.host import Layout, to_scipy

    if static["format"] not in _SPARSE_FORMATS:
        raise ValueError(f"there is no sparse format {static['format']!r}")
    layout = Layout("csc" if static["format"] == "csc" else "csr", static["is_matrix"], static["shape"])
    matrix = to_scipy(layout, *arrays)
    if device is None and static["format"] == layout.format:
        matrix.check_format()
        return matrix
    leaves, structure = tree.flatten(matrix, sparse="whole")  # which checks the indices
    if device is None:
        return matrix.asformat(static["format"])
    return tree.unflatten(structure, [moved(leaf, device) for leaf in leaves])


def copy_state(target: Any, source: Any) -> None:
    """From one generator to another of the same kind."""
    if isinstance(target, np.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.bit_generator.__setstate__(source.bit_generator.__getstate__())
