import numpy as np
import pytest

import tracegrad as tg

pytestmark = pytest.mark.filterwarnings("ignore:this runs on the host")


def on_gpu(*values):
    return tg.device_put(np.array(values, np.float32), "cuda")


def test_prints_checks_and_guards(gpu, capsys):
    def step(total, x):
        tg.debug.print("{}", total + x)
        tg.debug.check(x < 5, "{} is too large", x)
        tg.debug.check(x != 0, "zero")
        tg.debug.print("ok")
        return total + x, None

    @tg.jit
    def f(xs):
        total = tg.scan(step, np.float32(0), xs)[0]
        return total if xs[0] > 0 else -total

    assert [float(f(on_gpu(x, 2))) for x in (1, -1, 1)] == [3, -1, 3]
    assert capsys.readouterr().out.split()[::2] == ["1.0", "3.0", "-1.0", "1.0", "1.0", "3.0"]
    for x, words in [(7, r"7.0 is too large \(at .*test_debug.py"), (0, "zero")]:
        with pytest.raises(AssertionError, match=words):
            f(on_gpu(1, x))
        assert capsys.readouterr().out.split() == ["1.0", "ok", f"{1.0 + x}"]


def test_nans_and_monitor(gpu):
    f, names = tg.jit(lambda x: np.sqrt(x).sum()), []
    f(on_gpu(1, 4)), f(on_gpu(1, 4))
    with tg.debug.nans():
        assert float(f(on_gpu(1, 4))) == 3
        assert np.isnan(np.asarray(np.sqrt(on_gpu(-1))))
        with pytest.raises(FloatingPointError, match=r"sqrt\(-4.0\)"):
            f(on_gpu(1, -4))
        with pytest.raises(FloatingPointError, match="backward pass"):
            tg.grad(f)(on_gpu(1, 0))
    with tg.debug.monitor(lambda op: names.append(op.name)):
        assert isinstance(f(on_gpu(1, 4)), tg.DeviceArray) and names == ["sqrt", "sum"]
        assert isinstance(tg.grad(f)(on_gpu(1, 4)), tg.DeviceArray)
