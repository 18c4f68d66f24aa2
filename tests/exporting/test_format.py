"""Files of every version still open, the format changes only on purpose, and bad files get clear errors."""

import copy
import dataclasses
import inspect
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.exporting.make_sample import SAMPLES, words_in
from tests.saving.raw import read_raw
from tracegrad import ops
from tracegrad.exporting import versions
from tracegrad.exporting.primitives import ERRORS, STORABLE
from tracegrad.ir import Origin
from tracegrad.ops import labels
from tracegrad.ops.convolution import Sliding
from tracegrad.ops.library import Label
from tracegrad.ops.loop import Layout
from tracegrad.saving import container

ADVICE = "this is part of the file format: see tracegrad/exporting/primitives.py"
MADE_BY_PASSES = "contract multiply_add gamma_integral list_merge parallel_scan run_sums last_turns failed_assertion"
TIED_TO_A_PROCESS = "host_call cudnn foreign start wait ranks_post ranks_collect nccl_exchange nccl_start nccl_wait"
GONE_BY_THEN = "copy missing_tangent"
NEVER_IN_A_NODE = {"windows": {"writeable"}, "qr": {"coupled"}, "reflectors": {"coupled"}}
LABELS = {"pooling", "batch_norm", "local_response", "spatial_transform", "recurrent"}
FIELDS = {
    ops.CustomRule: "name jvp separate linear transpose elementwise reference",
    Origin: "file line stabilize derivative_of backward",
    Layout: "graphs carries xs shape reverse stops truncate",
    Sliding: "strides dilations padding groups algos precision",
    Label: "function sizes operands results stage active seeded",
    labels.Pooling: "mode window strides padding ceil_mode",
    labels.BatchNorm: "axes eps training",
    labels.LocalResponse: "size alpha beta k",
    labels.SpatialTransform: "size",
    labels.Recurrent: "cell layers bidirectional skip_input has_lengths",
}
ALL_PRIMITIVES = """
import importlib, pkgutil, tracegrad, tracegrad.ops
for module in pkgutil.walk_packages(tracegrad.__path__, "tracegrad."):
    if module.name.removeprefix("tracegrad.").startswith(("ops.", "passes.", "extend.", "cudnn.claims", "nccl.claims")):
        importlib.import_module(module.name)
print(*tracegrad.ops.PRIMITIVES)
"""


@pytest.mark.parametrize("version", range(1, versions.VERSION + 1))
def test_the_sample_of_each_version(version, capsys):
    function = tg.load_function(SAMPLES / f"version_{version}.tg", mode="interpret")
    stored = tg.load(SAMPLES / f"version_{version}.safetensors")
    rows, matrix = np.ones((3, 2)), scipy.sparse.csr_array([[0.0, 1.0], [0.0, 0.0]])
    results, summary, label = function(stored["arguments"], rows, matrix, label="static")
    assert (rows == 2).all() and summary.total.tolist() == [6, 6] and summary.rest["nothing"] is None
    assert summary.rest["matrix"].toarray().tolist() == [[0, 1], [0, 0]]
    for got, want in zip(tg.tree.leaves(results), tg.tree.leaves(stored["results"]), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11, strict=True)
    assert (label, int(function.state["count"]), capsys.readouterr().out) == ("static", 1, "call 1\n")


def test_the_samples_use_every_storable_primitive():
    used = [words_in(read_raw(path, "function", versions.VERSION)[0]) for path in SAMPLES.glob("*.tg")]
    assert set().union(*used) == set(STORABLE) | LABELS, ADVICE


def test_every_primitive_is_stored_or_known_not_to_be():
    # In a process of its own, since other tests define primitives.
    names = subprocess.run([sys.executable, "-c", ALL_PRIMITIVES], capture_output=True, text=True, check=True).stdout
    left_out = f"{MADE_BY_PASSES} {TIED_TO_A_PROCESS} {GONE_BY_THEN}"
    assert set(names.split()) ^ set(STORABLE) == set(left_out.split()), ADVICE


def test_parameters_are_those_of_the_format():
    for kind, names in FIELDS.items():
        fields = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        assert list(fields) == names.split(), ADVICE
    for name, entry in STORABLE.items():
        rule = ops.PRIMITIVES[name].evaluate
        declared = inspect.signature(rule).parameters.values() if inspect.isfunction(rule) else []
        named = [each for each in declared if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        params = {each.name for i, each in enumerate(named) if each.kind is each.KEYWORD_ONLY or i >= entry.operands[0]}
        assert params - NEVER_IN_A_NODE.get(name, set()) <= set(entry.params), f"{name}: {ADVICE}"


def test_errors_keep_their_names():
    names = [
        "Assertion",
        "FloatingPoint",
        "Index",
        "Overflow",
        "Type",
        "Value",
        "ZeroDivision",
        "LinAlg",
        "Unsupported",
    ]
    assert {"PathNotExported", *(f"{name}Error" for name in names)} <= set(ERRORS), ADVICE


def model(x, index, scale):
    smooth = tg.custom_jvp(np.abs)
    smooth.defjvps(lambda tangent, result, x: tangent * np.tanh(x))
    total = tg.scan(lambda total, row: (total + row[index], None), 0.0, smooth(x["a"]))[0]
    STEPS.set_value(STEPS + 1)
    return {"total": tg.cond(total > 0, lambda: total * scale, lambda: total), "rest": (x["a"][1:].T @ TABLE[1:], "!")}


STEPS, TABLE = tg.shared(0, "steps"), np.arange(3.0)
ARGS = ({"a": np.ones((3, 2)), "on": True}, 1, 2.0)


@pytest.fixture
def path(tmp_path):
    tg.export(tg.jit(model, static_argnames="scale", dynamic={"x": 1}), *ARGS).save(tmp_path / "model.tg")
    return tmp_path / "model.tg"


def rewritten(path, change, version=1):
    contents, arrays = read_raw(path, "function", 1)
    change(contents)
    container.write(path, "function", version, contents, arrays)
    return path


def test_truncated_and_altered_files(path):
    data = path.read_bytes()
    for size in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(tg.FileFormatError, match="truncated"):
            tg.load_function(path)
    for altered in (data.replace(b"multiply", b"subtract"), data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(altered)
        with pytest.raises(tg.FileFormatError, match="checksum"):
            tg.load_function(path)


def test_newer_files_and_other_kinds(path):
    with pytest.raises(tg.FileFormatError, match=r"version 2.*upgrade"):
        tg.load_function(rewritten(path, lambda _: None, version=2))
    tg.save(path, {"w": TABLE})
    with pytest.raises(tg.FileFormatError, match=r"read it with tg\.load"):
        tg.load_function(path)


def test_older_files_go_through_the_migrations(path, monkeypatch):
    monkeypatch.setattr(versions, "VERSION", 2)
    monkeypatch.setitem(versions.MIGRATIONS, 1, lambda contents, arrays: contents.update(name="migrated"))
    assert tg.load_function(path).__name__ == "migrated"


def first(contents, op):
    return next(node for node in contents["graph"]["nodes"] if node["op"] == op)


def nest(contents):
    node = first(contents, "cond")
    for _ in range(70):
        node["params"]["graphs"] = [
            {"inputs": [], "nodes": [{**copy.deepcopy(node), "operands": ["c0"]}], "outputs": []}
        ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: first(c, "dot").update(op="host_call"), "unknown primitive, 'host_call'"),
        (lambda c: first(c, "dot").update(op="add"), r"\(add\): add is not defined"),
        (lambda c: first(c, "dot").update(operands=[0, 999]), "an earlier value, found 999"),
        (lambda c: first(c, "slice")["params"].update(starts=[2, 0]), "window out of range"),
        (lambda c: first(c, "slice")["params"].update(steps="1"), "steps: expected a list"),
        (lambda c: c["graph"]["inputs"][1].update(shape=[1] * 65), "at most 64 axes"),
        (lambda c: c["graph"]["inputs"][1].update(shape=[2**40] * 2), "a shape that an array can have"),
        (lambda c: c["graph"]["inputs"][1].update(dtype="object"), "expected a dtype"),
        (lambda c: c["graph"]["outputs"].pop(), "a graph of 3 outputs"),
        (lambda c: c.update(writes=[1]), "a write to an argument or to state"),
        (lambda c: c["results"]["tree"].update(data=1), "expected a tree"),
        (nest, "nested at most 68 deep"),
    ],
)
def test_nonsense_with_a_right_checksum(path, change, message):
    with pytest.raises(tg.FileFormatError, match=f"model.tg is malformed: .*{message}"):
        tg.load_function(rewritten(path, change))
