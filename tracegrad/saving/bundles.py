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
_LAST_POSITIONS = {"pos": 624, "buffer_pos": 4}  # in the buffers of MT19937 and Philox
_LARGEST_POOL = 4096  # words; NumPy's default is 4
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
    state, make_bits = parts[0], getattr(np.random, _algorithm(parts[0]))
    if _algorithm(state) != static:
        raise ValueError(f"the state of a {_algorithm(state)} is labelled {static!r}")
    if kind == "RandomState":
        legacy = np.random.RandomState(make_bits(0))
        _require_like(state, legacy.get_state(legacy=False))
        legacy.set_state(state)
        return legacy
    bits = make_bits(None if parts[1] is None else _seed_sequence(**parts[1]))
    _require_like(state, bits.state)
    bits.state = state
    return np.random.Generator(bits)


def _require_like(state: Any, model: Any, name: str = "state") -> None:
    """NumPy trusts a generator's state, and reads wherever a position in it points."""
    fits = type(state) is type(model) and np.shape(state) == np.shape(model)
    if not fits or (name in _LAST_POSITIONS and not 0 <= state <= _LAST_POSITIONS[name]):
        raise ValueError(f"a generator has an impossible {name}")
    for key in model if isinstance(model, dict) else ():
        _require_like(state[key], model[key], key)


def _seed_sequence(entropy: Any, spawn_key: Any, pool_size: Any, n_children_spawned: Any) -> np.random.SeedSequence:
    """A range, or a great pool, would keep NumPy busy for ever."""
    ranges = [seeds for seeds in tree.leaves([entropy, spawn_key]) if isinstance(seeds, range)]
    if pool_size > _LARGEST_POOL or any(seeds[_LARGEST_POOL:] for seeds in ranges):
        raise ValueError("a generator has impossible seeds")
    return np.random.SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=n_children_spawned
    )


def _sparse(static: dict[str, Any], arrays: list[Any], device: Device | None) -> Any:
    from tracegrad.sparse.host import Layout, corruption, to_scipy

    if static["format"] not in _SPARSE_FORMATS:
        raise ValueError(f"there is no sparse format {static['format']!r}")
    layout = Layout("csc" if static["format"] == "csc" else "csr", static["is_matrix"], static["shape"])
    data, indices, indptr = arrays
    if problem := corruption(data, indices, indptr, *layout.stored_shape):  # SciPy's own check has gaps
        raise ValueError(f"a sparse matrix is corrupt: {problem}")
    if data.dtype != static["dtype"]:
        raise ValueError(f"a sparse matrix of {data.dtype} is labelled {static['dtype']}")
    matrix = to_scipy(layout, data, indices, indptr)
    if device is None:
        return matrix.asformat(static["format"])
    leaves, structure = tree.flatten(matrix, sparse="whole")
    return tree.unflatten(structure, [moved(leaf, device) for leaf in leaves])


def copy_state(target: Any, source: Any) -> None:
    """From one generator to another of the same kind."""
    if isinstance(target, np.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    else:
        target.bit_generator.__setstate__(source.bit_generator.__getstate__())
