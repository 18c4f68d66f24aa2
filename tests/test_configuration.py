import os

import pytest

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


def test_threads_follow_affinity(monkeypatch):
    monkeypatch.delenv("TRACEGRAD_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 9}, raising=False)
    assert Config().threads == 3


def test_a_block_restores_settings_even_when_one_is_refused():
    config = Config()
    config.threads = 4
    with config(threads=1, mode="interpret"):
        assert repr(config) == "config(threads=1, mode='interpret')"
    with pytest.raises(ValueError, match=r"config\.mode must be one of"), config(threads=2, mode="fast"):
        pass
    assert config.threads == 4
    with pytest.raises(AttributeError, match="no setting 'thread'"):
        config.thread = 2
