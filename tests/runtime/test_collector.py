import gc

import pytest

import tracegrad as tg


def test_the_collector_is_as_it_was_after_a_compilation_that_fails():
    before, during = gc.get_threshold(), []

    def f(x):
        during.append(gc.get_threshold())
        raise ValueError

    with pytest.raises(ValueError):
        tg.jit(f)(1.0)
    assert during[0] > before == gc.get_threshold() and gc.isenabled()


def test_a_choice_made_meanwhile_stands():
    before = gc.get_threshold()
    try:
        tg.jit(lambda x: gc.set_threshold(123) or x)(1.0)
        assert gc.get_threshold()[0] == 123
    finally:
        gc.set_threshold(*before)
