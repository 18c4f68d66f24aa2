"""Small matrices stay on the GPU, and larger ones take a declared trip to the host."""

import numpy as np
import pytest

import tracegrad as tg
from tests.linalg.problems import LARGE, SMALL, assert_close, definite

pytestmark = pytest.mark.usefixtures("gpu")


@tg.value_and_grad
def cost(a):
    return np.linalg.cholesky(a).sum() + np.linalg.solve(a, a[0, 0]).sum() + np.linalg.det(a / 2).sum()


def on_gpu(f, a, **options):
    return tg.tree.map(np.asarray, tg.jit(f, device="cuda", **options)(a))


@pytest.mark.filterwarnings("error")
def test_small_matrices_stay_on_the_device():
    a = definite(3, SMALL, SMALL, dtype="f")
    assert_close(on_gpu(cost, a), cost(a))
    a[1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        on_gpu(np.linalg.inv, a)
    assert np.isnan(on_gpu(np.linalg.cholesky, a, linalg_errors="nan")).any((1, 2)).tolist() == [False, True, False]


def test_larger_ones_go_to_the_host_and_say_so():
    a = definite(2, LARGE, LARGE, dtype="f")
    with pytest.warns(RuntimeWarning, match="runs on the host") as caught:
        assert_close(on_gpu(cost, a), cost(a))
    assert [warning.filename for warning in caught] == [__file__]
