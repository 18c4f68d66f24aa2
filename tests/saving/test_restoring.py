import json
import re
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tracegrad as tg
from tests.saving.raw import read_raw
from tests.saving.sample import Layer, Model, Pair


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def state_of(model):
    variables = [w.get_value().tolist() for w in tg.shared_variables(model)]
    random = model.stream.get_state().tolist(), model.generator.bit_generator.state
    return variables, random, model.steps, model.losses, model.mean.tolist()


def test_an_object_is_restored_in_place_and_compiled_code_sees_it(path):
    tg.save(path, {"model": Model(3), "epoch": np.int64(7)})
    model, x = Model(1), np.full(2, 0.1)
    held = [model.w, model.parts, model.stream, model.generator]
    model.compiled(x)
    loaded = tg.load(path, into={"epoch": 0, "model": model})
    assert loaded == {"epoch": 7, "model": model} and state_of(model) == state_of(Model(3))
    assert list(map(id, held)) == list(map(id, [model.w, model.parts, model.stream, model.generator]))
    np.testing.assert_allclose(model.compiled(x), np.tanh(0.6) + 3)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"a": Layer(np.ones(3))}, "['a'].w: the file has float64[2], not float64[3]"),
        ({"a": Layer(tg.shared(np.ones(2, "f")))}, "['a'].w: the file has float64[2], not float32[2]"),
        ({"a": Layer(None)}, "['a'].w: the file has array, not None"),
        ({"a": Layer(0.0)}, "['a'].w: the file has array, not 0.0"),
        ({"a": Layer(np.ones(2), heads=3)}, "['a']: the file has {'heads': 2, 'activation': 'tanh'}, not {'heads': 3"),
        ({"a": [1]}, "['a']: the file has Layer, not list"),
        ({"b": 1}, ": the file lacks 'b', and also has 'a'"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(path, last, message):
    tg.save(path, [Model(2), {"a": Layer(np.ones(2))}])
    model = Model(1)
    with pytest.raises(ValueError, match=re.escape(f"{path} does not match into[1]{message}")):
        tg.load(path, into=[model, last])
    assert state_of(model) == state_of(Model(1))


def test_damage_in_the_last_tensor_changes_nothing(path):
    tg.save(path, [Model(2), np.ones(4, np.int8)])
    path.write_bytes(path.read_bytes()[:-1] + b"\2")
    model = Model(1)
    with pytest.raises(tg.FileFormatError, match="tensor '1' does not match its checksum"):
        tg.load(path, into=[model, ...])
    assert state_of(model) == state_of(Model(1))


def test_ties_are_the_templates(path):
    u, v = tg.shared(np.ones(2)), tg.shared(np.zeros(2))
    tg.save(path, [u, v])
    with pytest.raises(ValueError, match=r"into\[1\]: this variable is '0' too"):
        tg.load(path, into=[v, v])
    with pytest.raises(ValueError, match="the file has 2 items, not 1"):
        tg.load(path, into=[v])
    tg.save(path, [u, u])
    tg.load(path, into=[u, v])
    assert v.get_value().tolist() == [1, 1]
    assert not np.shares_memory(u.get_value(borrow=True), v.get_value(borrow=True))


def test_like_leaves_its_template_alone(path):
    tg.save(path, {"w": np.ones(2), "b": tg.shared(np.ones(1)), "rest": [np.ones(4)]})
    w = tg.shared(np.zeros(2), "w")
    loaded = tg.load(path, like={"w": w, "b": np.zeros(1), "rest": ...})
    assert repr(loaded) == "{'w': shared('w', float64[2]), 'b': array([1.]), 'rest': [array([1., 1., 1., 1.])]}"
    assert (w.get_value().tolist(), loaded["w"].get_value().tolist()) == ([0, 0], [1, 1])


def test_the_wrong_keyword_is_refused(path):
    tg.save(path, [np.ones(2)])
    with pytest.raises(TypeError, match=r"use x = tg\.load\(path, like=x\)"):
        tg.load(path, into=[np.zeros(2)])
    with pytest.raises(TypeError, match="like or into, not both"):
        tg.load(path, like=[], into=[])
    tg.save(path, Model(1))
    with pytest.raises(ValueError, match=r"a Model is not a tree.*use into="):
        tg.load(path, like=Model(1))


def test_other_tools_files_are_read_by_dotted_name(path):
    arrays = {"layers.0.w": np.float32([1, 2]), "layers.0.b": np.array([3], ml_dtypes.bfloat16), "head": np.ones(1)}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    assert repr(tg.load(path)) == repr(dict(sorted(arrays.items())))
    layer, tied = Pair(tg.shared(np.zeros(2, "f")), np.zeros(1, ml_dtypes.bfloat16)), tg.shared(np.zeros(1))
    random = tg.random.RandomStreams(0), np.random.RandomState(0)
    loaded = tg.load(path, into={"embedding": tied, "layers": [layer], "head": tied, "random": random, "p": 0.5})
    assert (layer.w[1], loaded["layers"][0].b[0], tied[0], loaded["p"], loaded["random"]) == (2, 3, 1, 0.5, random)
    with pytest.raises(ValueError, match=r"like: the file lacks 'top', and also has 'head'"):
        tg.load(path, like={"layers": [layer], "top": tied})
    with pytest.raises(ValueError, match=r"like\['head'\]: the file has float64\[1\], not float64\[2\]"):
        tg.load(path, like={"layers": [layer], "head": np.zeros(2)})
    with pytest.raises(ValueError, match="are one array, but the file has different values"):
        tg.load(path, like={"layers": [Pair(tied, tied)], "head": tied})


def test_8_bit_floats_from_another_tool(path):
    entries = [("a", "F8_E4M3", [0, 1]), ("b", "F8_E5M2", [1, 2])]
    header = json.dumps({name: {"dtype": code, "shape": [], "data_offsets": at} for name, code, at in entries}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes([0b0_0111_100, 0b1_10000_01]))
    assert {name: float(x) for name, x in tg.load(path).items()} == {"a": 1.5, "b": -2.5}


def training(seed):
    stream, batches = tg.random.RandomStreams(seed), np.random.default_rng(seed)
    params = {"w": tg.shared(batches.normal(size=3))}
    optimizer = tg.optim.adam(0.1)
    state = optimizer.init(params)

    @tg.jit
    def step(x):
        grads = tg.grad(lambda p: np.sum(np.tanh(x * stream.random(3) @ p["w"]) ** 2))(params)
        optimizer.update(grads, state, params)

    def run(steps):
        for _ in range(steps):
            step(batches.normal(size=(4, 3)))
        return params["w"].get_value().tobytes()

    return run, [params, state, stream, batches]


def test_resumed_training_matches_bit_for_bit(path):
    run, everything = training(0)
    run(5)
    tg.save(path, everything)
    resumed, others = training(1)
    resumed(2)
    tg.load(path, into=others)
    assert resumed(5) == run(5)


KILLED = """
import os, signal, sys, zlib
import numpy as np, tracegrad as tg

def kill(*args):
    os.kill(os.getpid(), signal.SIGKILL)

def third_piece(*args, calls=[]):
    calls.append(None)
    return kill() if len(calls) == 3 else 0

save = tg.save
if child := os.fork():
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.replace = kill
else:
    zlib.crc32 = third_piece
save(sys.argv[1], np.zeros(500_000))
"""


def test_a_process_killed_while_writing_or_before_the_rename_leaves_the_old_file(path):
    tg.save(path, "old")
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == -signal.SIGKILL
    assert tg.load(path) == "old"
    partial, complete = sorted(file.stat().st_size for file in path.parent.glob("*.tmp"))
    assert 0 < partial < 4_000_000 < complete


def test_a_class_is_no_template(path):
    tg.save(path, Pair(np.ones(2), np.ones(3)))
    with pytest.raises(ValueError, match=r"not the class .*Pair; a template is an instance"):
        tg.load(path, like=Pair)


def test_the_state_of_an_exported_function_is_saved_with_its_owner(path):
    saved, restored = Model(1), Model(0)
    for model in (saved, restored):
        model.frozen = tg.export(model.forward, np.ones(2))
    saved.frozen.state["w"].set_value(np.array([0.25, 0.5]))
    tg.save(path, saved)
    tg.load(path, into=restored)
    assert restored.frozen(np.ones(2)) == pytest.approx(np.tanh(0.75))


def test_transformed_functions_and_optimisers_leave_no_internal_name_in_a_file(path):
    def wrapper(**parts):
        return {"kind": "wrapper", "keys": [*parts], "children": [*parts.values()]}

    transforms = [tg.grad, tg.value_and_grad, tg.vmap, tg.hessian, tg.jacfwd, tg.checkpoint, tg.custom_jvp, tg.jit]
    model = Model(1)
    model.tools = [tg.optim.adam(tg.optim.cosine_decay(0.1, 10)), *(transform(np.sin) for transform in transforms)]
    tg.save(path, model)
    optimiser, *functions = read_raw(path, "checkpoint", 1)[0]["children"][-1]["children"]
    assert functions == [wrapper(__wrapped__={"kind": "name", "name": "sin"})] * len(transforms)
    # Files hold these, so a change needs a new version of the format.
    assert optimiser["keys"] == ["rule", "learning_rate", "moments", "real_moments"]
    assert optimiser["children"][:2] == [wrapper(), wrapper()]
