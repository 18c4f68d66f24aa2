"""Edited checkpoints, and edited files of other tools."""

import copy
import json
from functools import cache

import ml_dtypes
import numpy as np
import scipy.sparse

import tracegrad as tg
from tests.readers.edits import edit_json, edited_array, edited_bytes, our_file, tensor_file
from tests.saving.raw import read_raw
from tests.saving.sample import sample

ENDLESS = {"range": [0, {"int": hex(2**62)}, 1]}
WORDS = [ENDLESS, {"list": [ENDLESS]}, {"float": "nan"}, {"scalar": ["<U1", "ffffffff"]}, {"kind": "again", "id": 0}]
WORDS += [{"kind": "value", "value": ENDLESS}, "array", "scalar", "shared", "stream", "record", "object", "List", "coo"]
OTHERS = [
    lambda n: {name: np.random.Generator(getattr(np.random, name)(n)) for name in ("MT19937", "Philox")},
    lambda n: [np.random.RandomState(n), np.array([n], "M8[s]"), np.array(["é" * 2]), np.zeros((0, 2)), range(n)],
    lambda n: [scipy.sparse.coo_array(np.eye(3) * n), scipy.sparse.csr_matrix((2, 3)), tg.shared(n)],
]
TREES = [*(lambda n, name=name: sample(n)[name] for name in sample(1)), *OTHERS]
FOREIGN = {"a.0": np.arange(6.0).reshape(2, 3), "a.1": np.zeros((0, 2), np.int8), "b": np.ones((), ml_dtypes.bfloat16)}


@cache
def _saved(number, path):
    tg.save(path, TREES[number](2))
    return path.read_bytes(), *read_raw(path, "checkpoint", 1)


def _use(value, seen):
    """NumPy and SciPy trust what is inside these."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, np.random.Generator | np.random.RandomState | tg.random.RandomStreams):
        value.random(3)
    elif scipy.sparse.issparse(value):
        value.tocoo().tocsr().sum_duplicates()
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _use(part, seen)
    else:
        repr(value)


def damaged(seed, rng, path):
    """Changed bytes are either noticed or harmless."""
    whole, *parts = _saved(seed % len(TREES), path)
    path.write_bytes(edited_bytes(whole, rng))
    tg.load(path)
    np.testing.assert_equal(read_raw(path, "checkpoint", 1), tuple(parts))


def rewritten(seed, rng, path):
    """With a right checksum, so that what lies behind it is reached."""
    make = TREES[seed % len(TREES)]
    _, contents, arrays = copy.deepcopy(_saved(seed % len(TREES), path))
    holder, choice = [contents], rng.random()
    if choice < 0.2 and arrays:
        name = rng.choice(sorted(arrays))
        arrays[name] = edited_array(arrays[name], rng)
    elif choice < 0.85:
        for _ in range(rng.choice([1, 1, 2])):
            edit_json(holder, rng, WORDS)

    def edit_container(part):
        if choice >= 0.85 and rng.random() < 0.6:
            edit_json(part, rng)

    path.write_bytes(our_file("checkpoint", holder[0] if holder else None, arrays, edit_container))
    if not (keyword := rng.choice([None, None, "like", "into"])):
        return _use(tg.load(path), {})
    template = make(1)
    variables = {w: w.get_value().tobytes() for w in tg.shared_variables(template)}
    try:
        _use(tg.load(path, **{keyword: template}), {})
    except (ValueError, tg.UnsupportedError) as error:
        assert all(w.get_value().tobytes() == before for w, before in variables.items()), "a variable has changed"
        if " does not match " not in str(error) and "into has no shared variable" not in str(error):
            raise
        return "unlike the template"


def foreign(seed, rng, path):
    """There is no checksum, so whatever loads must be what the header now says."""
    if seed % 2:
        data = edited_bytes(tensor_file(FOREIGN), rng)
    else:
        data = tensor_file(FOREIGN, lambda header: [edit_json(header, rng) for _ in range(rng.choice([1, 2]))])
    path.write_bytes(data)
    loaded = tg.load(path)
    start = 8 + int.from_bytes(data[:8], "little")
    header = {name: entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
    assert loaded.keys() == header.keys()
    for name, entry in header.items():
        _, shape, (first, last) = entry if type(entry) is list else map(entry.get, ("dtype", "shape", "data_offsets"))
        assert (list(loaded[name].shape), loaded[name].tobytes()) == (shape, data[start + first : start + last])
