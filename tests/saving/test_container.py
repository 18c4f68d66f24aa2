import os

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tracegrad as tg
from tests.saving.raw import read_raw
from tracegrad.saving import container

ARRAYS = {"a": np.arange(3, dtype=np.int8), "b": np.array([[1.5, 2.5]]), "c": np.array(1 + 2j), "d": np.zeros((0, 2))}


@pytest.fixture
def path(tmp_path):
    container.write(tmp_path / "file", "checkpoint", 1, {"note": [1, "é"]}, ARRAYS)
    return tmp_path / "file"


def test_the_library_reads_what_is_written(path):
    np.testing.assert_equal(safetensors.numpy.load_file(path), {**ARRAYS, "c": np.array([1.0, 2.0])})
    np.testing.assert_equal(read_raw(path, "checkpoint", 1), ({"note": [1, "é"]}, ARRAYS))


def test_any_changed_byte_is_noticed(path):
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 1]), position)
            with pytest.raises(tg.FileFormatError, match=str(path)):
                read_raw(path, "checkpoint", 1)
            os.pwrite(file.fileno(), bytes([byte]), position)


def test_any_truncation_is_noticed(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(tg.FileFormatError, match=f"is truncated or damaged: it has {size} bytes"):
            read_raw(path, "checkpoint", 1)


def test_other_versions_kinds_and_formats_are_named(path):
    with pytest.raises(tg.FileFormatError, match=r"holds a checkpoint, not a function; read it with tg\.load$"):
        read_raw(path, "function", 1)
    container.write(path, "checkpoint", 2, None, {})
    with pytest.raises(tg.FileFormatError, match="format version 2, and this tracegrad reads up to 1; upgrade"):
        read_raw(path, "checkpoint", 1)
    safetensors.numpy.save_file({"a": ARRAYS["a"]}, path)
    with pytest.raises(tg.FileFormatError, match="from another tool, not a function"):
        read_raw(path, "function", 1)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(tg.FileFormatError, match="is not a safetensors file"):
        read_raw(path, "checkpoint", 1)


@pytest.mark.parametrize("dtype", [">f8", ml_dtypes.bfloat16])
def test_large_strided_arrays_go_in_pieces(path, dtype):
    array = np.random.default_rng(0).normal(size=(3, 600_000, 2)).astype(dtype).T[:, ::-1]
    container.write(path, "checkpoint", 1, None, {"x": array})
    assert np.array_equal(safetensors.numpy.load_file(path)["x"], array)


def test_a_file_that_is_replaced_while_it_is_opened_is_read_whole(path, monkeypatch):
    def replace_first(*args, safe_open=safetensors.safe_open):
        monkeypatch.undo()
        container.write(path, "checkpoint", 1, "new", {"x": np.ones(5)})
        return safe_open(*args)

    monkeypatch.setattr(safetensors, "safe_open", replace_first)
    np.testing.assert_equal(read_raw(path, "checkpoint", 1), ("new", {"x": np.ones(5)}))


def test_a_path_may_be_bytes_and_anything_else_is_named(path):
    tg.save(os.fsencode(path), 3)
    assert tg.load(os.fsencode(path)) == 3
    with pytest.raises(TypeError, match="first argument must be the path of a file, not a dict"):
        tg.save({"w": np.ones(2)}, str(path))
