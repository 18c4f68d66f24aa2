import os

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
