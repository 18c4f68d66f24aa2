"""Python's switch interval is short only while a thread compiles, and a user's own choice stands."""

import sys
import threading

import pytest

from tracegrad.loops.llvm.turns import short_turns


@pytest.fixture(autouse=True)
def usual():
    for thread in threading.enumerate():
        if thread.name == "tracegrad compiler":
            thread.join()
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.008)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


def test_the_outermost_block_restores_the_interval(usual):
    with short_turns():
        with short_turns():
            pass
        assert sys.getswitchinterval() < usual / 10
    assert sys.getswitchinterval() == usual


def test_an_interval_that_was_chosen_meanwhile_stays():
    with short_turns():
        sys.setswitchinterval(0.002)
    assert sys.getswitchinterval() == pytest.approx(0.002)


def test_a_block_that_opens_just_as_another_ends_restores_the_interval_too(usual, monkeypatch):
    first, second = short_turns(), short_turns()

    def set_and_switch_threads(interval):
        monkeypatch.undo()
        sys.setswitchinterval(interval)
        second.__enter__()

    with first:
        monkeypatch.setattr(sys, "setswitchinterval", set_and_switch_threads)
    second.__exit__(None, None, None)
    assert sys.getswitchinterval() == pytest.approx(usual, rel=1e-3)
