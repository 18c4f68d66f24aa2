"""A file that was edited and given a right checksum cannot make compiled code leave its arrays."""

import json

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.guard_pages import between_guard_pages
from tests.readers.edits import places
from tests.saving.raw import read_raw
from tracegrad.saving import container

X = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def edited(tmp_path):
    def load(function, *args, edit, dynamic=False):
        """`edit` is given the nodes by their operation, and the arrays."""
        tg.export(tg.jit(function, dynamic=dynamic), *args).save(path := tmp_path / "f.tg")
        contents, arrays = read_raw(path, "function", 1)
        nodes = {}
        for node in (holder for holder, key in places(contents) if key == "op"):
            nodes.setdefault(node["op"], []).append(node)
        edit(nodes, arrays)
        container.write(path, "function", 1, contents, arrays)
        return tg.load_function(path)

    return load


def without_checks(nodes, arrays):
    for node in nodes["check"]:
        node.update(op="maximum", operands=node["operands"][:1] * 2, params={})


@pytest.mark.parametrize("dynamic", [False, True])
def test_indices_without_their_checks_are_clamped(edited, dynamic):
    def function(x, index):
        y = x.copy()
        y[index] = -1
        return x[index], y

    picked, changed = edited(function, X, np.array([0, 1]), edit=without_checks, dynamic=dynamic)(
        between_guard_pages(X, at_end=True), np.array([10**9, -(10**9)])
    )
    assert picked.tolist() == X[[3, 0]].tolist() and changed[:, 0].tolist() == [-1, 3, 6, -1]


def test_sizes_without_their_checks_are_checked_anew(edited):
    loaded = edited(lambda x, y: x + y, np.ones(4), np.ones(4), edit=without_checks, dynamic=True)
    assert loaded(np.ones(3), np.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"does not give a window inside its array.*altered.*test_safeguards\.py"):
        loaded(np.ones(10**5), between_guard_pages(np.ones(2), at_end=True))


def test_a_reshape_keeps_its_elements(edited):
    def edit(nodes, arrays):
        (columns,) = (x for x in arrays.values() if x.tolist() == 3)
        columns[...] = 300

    with pytest.raises(ValueError, match="a reshape that keeps the number of elements"):
        edited(lambda x: x.ravel().sum(), X, edit=edit, dynamic={"x": 0})(X)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_sparse_pattern_is_checked(edited, transposed, index):
    def edit(nodes, arrays):
        (indices,) = (x for x in arrays.values() if x.tolist() == [2, 1, 0])
        indices[0] = index

    matrix = scipy.sparse.csr_array(np.eye(3)[::-1])
    with pytest.raises(ValueError, match="a sparse pattern that is in range"):
        edited(lambda x: (matrix.T if transposed else matrix) @ x, np.ones(3), edit=edit)(np.ones(3))


@pytest.mark.parametrize("op", ["windows", "fold"])
def test_windows_are_checked(edited, op):
    slope, x = tg.grad(lambda x: np.sum(tg.nn.extract_patches(x, (3,)) ** 2)), np.ones((1, 1, 9))
    loaded = edited(slope, x, edit=lambda nodes, _: nodes[op][0]["params"].update(dilation=2), dynamic={"x": 2})
    with pytest.raises(ValueError, match="windows inside their array"):
        loaded(x)


@pytest.mark.parametrize(
    ("function", "op", "params", "wanted"),
    [
        (np.sort, "sort", {"shape": [4, 300]}, "ranks that exist"),
        (np.fft.fft, "fft", {"shape": [4, 1]}, "a transform of its array's length"),
        (np.linalg.svd, "svd", {"least": [1]}, "the shorter side"),
        (lambda x: tg.List([x]).length, "list_length", {"dtype": "list"}, "int64 with 0 axes"),
    ],
)
def test_fixed_sizes_are_checked_on_loading(edited, function, op, params, wanted):
    with pytest.raises(tg.FileFormatError, match=rf"\({op}\): expected {wanted}"):
        edited(function, X, edit=lambda nodes, _: nodes[op][0]["params"].update(params))


@pytest.mark.parametrize("dynamic", [False, {"x": 0}])
def test_ordinary_indexing_is_proved_and_gains_no_node(dynamic):
    def function(x, index):
        rows = tg.scan(lambda _, i: (None, x[i]), None, index)[1]
        return x[index], x[np.argsort(x[:, 0])], rows, x[x[:, 0] > 0]

    exported = tg.export(tg.jit(function, dynamic=dynamic), X, np.array([0, 1]))
    stored = [holder["op"] for holder, key in places(json.loads(exported._text)) if key == "op"]
    loaded = [node.op.name for node in exported._program._graph.all_nodes()]
    assert loaded.count("minimum") == stored.count("minimum") and "gather" in loaded
