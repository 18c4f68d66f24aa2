import copy
import os
import re

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.configuration import Config


@pytest.mark.parametrize(("text", "threads"), [("3", 3), (" 5\r\n", 5)])
def test_the_environment_sets_defaults(monkeypatch, text, threads):
    monkeypatch.setenv("TRACEGRAD_THREADS", text)
    assert Config().threads == threads


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("TRACEGRAD_THREADS", text)
    with pytest.raises(ValueError, match=f"TRACEGRAD_THREADS must be a whole number.*{text}"):
        Config()


@pytest.mark.parametrize(("text", "flag"), [("1", True), ("True", True), ("false", False), ("0", False)])
def test_flags_and_the_device_have_variables(monkeypatch, text, flag):
    monkeypatch.setenv("TRACEGRAD_ALLOW_TF32", text)
    monkeypatch.setenv("TRACEGRAD_DEVICE", "cuda:1")
    assert (Config().allow_tf32, Config().device) == (flag, "cuda:1")


def test_a_bad_flag_or_device_is_refused():
    with pytest.raises(ValueError, match=r"config\.deterministic must be True or False, not 'maybe'"):
        Config().deterministic = "maybe"
    with pytest.raises(ValueError, match=r'device must be "cpu", "cuda".*not 0'):
        tg.jit(abs, device=0)


def test_threads_follow_affinity(monkeypatch):
    monkeypatch.delenv("TRACEGRAD_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 9}, raising=False)
    assert Config().threads == 3


def test_a_call_that_is_no_block_warns_and_a_decorator_does_not():
    config = Config()
    with pytest.warns(RuntimeWarning, match="has changed no setting") as caught:
        config(mode="debug")
        read = config(mode="interpret")(lambda: config.mode)
        assert (read(), read(), config.mode) == ("interpret", "interpret", "compile")
    assert [each.filename for each in caught] == [__file__]


def test_a_block_restores_settings_even_when_one_is_refused():
    config = Config()
    config.threads = 4
    with config(threads=1, mode="interpret"):
        assert repr(config).startswith("config(threads=1, mode='interpret', default_float='float64', device='cpu', ")
    with pytest.raises(ValueError, match=r"config\.mode must be one of"), config(threads=2, mode="fast"):
        pass
    assert config.threads == 4
    with pytest.raises(AttributeError, match="no setting 'thread'"):
        config.thread = 2


@pytest.mark.parametrize("spelling", ["float32", np.float32, np.dtype("f4")])
def test_the_default_float_is_kept_by_name(spelling):
    with tg.config(default_float=spelling):
        assert tg.config.default_float == "float32"


@pytest.mark.parametrize("wrong", ["int32", np.complex64, None, 32])
def test_the_default_float_must_be_a_float(wrong):
    with pytest.raises(ValueError, match=r"config\.default_float must be one of"):
        Config().default_float = wrong


@pytest.mark.parametrize("mode", ["compile", "interpret"])
def test_jitted_functions_follow_the_default_float(mode):
    draw = tg.jit(lambda key: (tg.random.normal(key, 2), tg.random.normal(key, 2, np.float64)), mode=mode)
    key = tg.random.key(0)
    for name in ["float64", "float64", "float32", "float32", "float64", "float32"]:
        with tg.config(default_float=name):
            assert [x.dtype for x in draw(key)] == [name, np.float64]
    assert draw.cache_info().traces == 2


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The user's file, the working folder's and another, none of which exists yet."""
    for variable in [name for name in os.environ if name.startswith("TRACEGRAD_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tracegrad").mkdir()
    return tmp_path / "tracegrad" / "config.toml", tmp_path / "tracegrad.toml", tmp_path / "named.toml"


def sources(config):
    return {line.split()[0]: line[line.rindex("(") + 1 : -1] for line in str(config).splitlines()}


def test_code_beats_the_environment_which_beats_the_merged_files(files, monkeypatch):
    user, local, named = files
    user.write_text('threads = 2\nmode = "compile"\ncudnn = "auto"\ndevice = "a"\nallow_tf32 = true')
    local.write_text('threads = 3\nmode = "compile"\ncudnn = "require"\ndevice = "b"')
    named.write_text('threads = 4\nmode = "compile"\ncudnn = "off"')
    monkeypatch.setenv("TRACEGRAD_CONFIG", "named.toml")
    monkeypatch.setenv("TRACEGRAD_MODE", "interpret")
    monkeypatch.setenv("TRACEGRAD_THREADS", "5")
    config = Config()
    with config(threads=6):
        names = ["threads", "mode", "cudnn", "device", "allow_tf32", "deterministic"]
        assert [getattr(config, name) for name in names] == [6, "interpret", "off", "b", True, False]
        expected = ["code", "TRACEGRAD_MODE", str(named), str(local), str(user), "default"]
        assert [sources(config)[name] for name in names] == expected
    assert (config.threads, sources(config)["threads"]) == (5, "TRACEGRAD_THREADS")
    assert str(copy.deepcopy(config)) == str(config)


def test_files_can_be_turned_off_as_they_are_for_the_tests(files, monkeypatch):
    for file in files:
        file.write_text("nonsense")
    monkeypatch.undo()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(files[1].parent))
    monkeypatch.chdir(files[1].parent)
    assert Config().cudnn == "auto"


def test_a_file_from_a_windows_editor(files):
    files[1].write_bytes(b'\xef\xbb\xbf# caf\xc3\xa9\r\nthreads = 7\r\ncudnn = "off"\r\n')
    assert (Config().threads, Config().cudnn) == (7, "off")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"default-float = 'float32'", ": there is no setting 'default-float'; did you mean default_float?"),
        (b"zzz = 1", ": there is no setting 'zzz'; the settings are threads, "),
        (b"[global]\nthreads = 1", ": there is no setting 'global'; remove the heading [global]"),
        (b"threads = true", ": threads must be a whole number from 1 to 256, not True"),
        (b"mode = []", ": mode must be one of"),
        (b"\nmode = compile", " is not valid TOML: Invalid value (at line 2, column 8)"),
        ("threads = 1".encode("utf-16"), " is not UTF-8 text"),
        (b"cache = 'here'", ": cache cannot be set from the working folder; set TRACEGRAD_CACHE"),
    ],
)
def test_a_fault_in_a_file_is_named(files, text, message):
    files[1].write_bytes(text)
    with pytest.raises(ValueError, match=re.escape(f"{files[1]}{message}")):
        Config()


def test_a_named_file_must_exist(files, monkeypatch):
    monkeypatch.setenv("TRACEGRAD_CONFIG", "named.toml")
    with pytest.raises(ValueError, match=f"TRACEGRAD_CONFIG must be .* no file {files[2]}"):
        Config()


def test_an_unknown_variable_is_named(files, monkeypatch):
    monkeypatch.setenv("TRACEGRAD_THREAD", "1")
    monkeypatch.setenv("TRACEGRAD_TEST_GPU", "1")
    with pytest.warns(UserWarning, match="TRACEGRAD_THREAD is not a setting.*mean TRACEGRAD_THREADS") as caught:
        Config()
    assert len(caught) == 1


@pytest.mark.parametrize(("text", "folder"), [("here", "tracegrad/here"), ("on", "cached/tracegrad")])
def test_a_cache_folder_starts_from_its_file(files, tmp_path, monkeypatch, text, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cached"))
    files[0].write_text(f"cache = {text!r}")
    assert Config().cache == str(tmp_path / folder)


def test_the_libraries_constructors_follow_the_default_float():
    with tg.config(default_float="float32"):
        recurrent = tg.tree.leaves(tg.nn.init_recurrent(tg.random.key(0), "rnn", 1, 1))
        assert {x.dtype.name for x in [tg.nn.one_hot(1, 2), tg.sparse.eye_array(2), *recurrent]} == {"float32"}
        assert tg.nn.one_hot(1, 2, dtype=float).dtype == np.float64


def test_a_setting_cannot_be_deleted():
    with pytest.raises(AttributeError, match=r"config\.progress cannot be deleted"):
        del Config().progress
