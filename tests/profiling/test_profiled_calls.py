"""What `profile` takes, and what it leaves behind."""

import ctypes
import functools
import threading

import numpy as np
import pytest

import tracegrad as tg

X = np.linspace(1, 2, 1024)


def operations(profile):
    return {total.name for total in profile.operations}


def test_the_options_of_jit_apply_and_its_cache_is_left_alone():
    def f(x, name):
        return getattr(np, name)(1 + x)

    stable, plain = (tg.jit(f, static_argnames="name", stabilize=choice) for choice in (True, False))
    assert "log1p" in operations(tg.profile(stable, X, name="log"))
    assert operations(tg.profile(functools.partial(plain, name="log"), X)) == {"add", "log"}
    assert stable.cache_info().traces == 0


def test_methods_and_gradients():
    class Model:
        scale = 3.0

        @tg.jit(stabilize=False)
        def __call__(self, x, f=None):
            return np.log(1 + self.scale * x).sum()

    for f in (Model(), Model().__call__):
        assert {"log", "multiply"} <= operations(tg.profile(f, X, f=None))

    def loss(x):
        return np.sin(x).sum()

    profile = tg.profile(tg.grad(loss), X)
    assert (profile.name, operations(profile)) == ("loss", {"cos"})
    assert [total.name.text for total in profile.lines] == ["return np.sin(x).sum()"]


def test_state_and_arguments_end_as_they_began():
    total, stream, twin = tg.shared(X.copy()), tg.random.RandomStreams(1), tg.random.RandomStreams(1)

    @tg.jit(donate_argnums=0)
    def f(donated, written):
        total.set_value(total + stream.normal(size=1024))
        written += 1
        return donated * 2

    donated, written = X.copy(), X.copy()
    tg.profile(f, donated, written)
    assert tg.profile(tg.jit(lambda x: x * 2, donate_argnums=0), donated).memory.results == 0
    for array in (total.get_value(), donated, written):
        np.testing.assert_array_equal(array, X)
    assert stream.normal() == twin.normal()
    writer = threading.Thread(target=total.set_value, args=(-X,), daemon=True)
    writer.start()
    writer.join(10)
    assert not writer.is_alive()


def test_effects_happen_once_even_with_guards(capsys):
    def f(xs):
        tg.debug.print("begin")
        if xs[0] == 0:
            return tg.map(lambda x: (tg.debug.print("{}", x), x)[1], xs)

    profile = tg.profile(f, np.arange(3))
    assert capsys.readouterr().out.split() == ["begin", "0", "1", "2"]
    assert sorted(row.calls for row in profile.kernels if row.kind == "host") == [1, 3]


def test_an_error_of_the_function_passes_and_leaves_the_state():
    count = tg.shared(np.int64(0))
    with pytest.raises(IndexError, match="2000"):
        tg.profile(lambda x, i: (count.set_value(count + 1), x[i]), X, np.int64(2000))
    assert count.get_value() == 0


def test_lists_and_programs_with_no_kernel():
    def f(x):
        items = tg.List([x])
        return items.append(x * 2)

    assert "multiply" in operations(tg.profile(f, X))
    empty = tg.profile(lambda: None)
    assert (len(empty.kernels), empty.kernel_seconds, empty.memory.peak) == (0, 0, 0)
    assert "Profile of <lambda>" in str(empty)


def test_the_disk_cache_is_never_asked(tmp_path):
    with tg.config(cache=str(tmp_path)):
        tg.jit(np.exp)(X)
        profile = tg.profile(np.exp, X)
    names = [row.name for row in profile.stages if len(row.path) == 1]
    assert names.index("trace") < names.index("simplify") < names.index("write LLVM") < names.index("LLVM")
    assert sum(row.seconds for row in profile.stages if len(row.path) == 1) == pytest.approx(profile.compile_seconds)


def test_what_cannot_be_profiled():
    with pytest.raises(TypeError, match="not a ndarray"):
        tg.profile(X)
    with pytest.raises(ValueError, match="the mode is 'interpret'"):
        tg.profile(tg.jit(np.exp, mode="interpret"), X)
    with pytest.raises(tg.TracerError, match="outermost"):
        tg.jit(lambda x: tg.profile(np.exp, x))(X)
    with pytest.raises(ValueError, match="debug block"), tg.debug.nans():
        tg.profile(np.exp, X)
    with pytest.raises(ValueError, match="runs uncompiled"), pytest.warns(RuntimeWarning, match="uncompiled"):
        tg.profile(lambda x: [bool(each > 0) for each in x], X)


@pytest.mark.parametrize("in_c", [False, True])
def test_an_ordered_operation_of_the_users_runs_once(in_c):
    seen = []

    def note(x):
        seen.append(x)
        return 2.0

    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(note) if in_c else note
    op = tg.as_op(function, np.float64, ordered=True, name="note")
    profile = tg.profile(lambda x: op(x[0]) * x, X)
    assert seen == [1.0]
    assert [row.description for row in profile.kernels if row.kind == "host"] == ["note"]
