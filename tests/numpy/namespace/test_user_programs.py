"""Whole programs run under `jit` and `grad` with only their import changed. The unchanged ones are the oracle."""

from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tests.numpy.namespace import user_programs

CHANGED = {"__name__": "changed"}
_source = Path(user_programs.__file__).read_text().replace("import numpy as np", "import tracegrad.numpy as np")
exec(compile(_source, user_programs.__file__, "exec"), CHANGED)

RING = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [1, 3]])
ARGUMENTS = {
    "kmeans": lambda rng: (rng.normal(size=(12, 2)),),
    "jacobi": lambda rng: (rng.normal(size=(5, 5)) * 30,),
    "bouncing_particles": lambda rng: (rng.random((5, 2)), rng.normal(size=(5, 2))),
    "viterbi": lambda rng: (rng.dirichlet([3, 3], 2), rng.integers(3, size=6)),
    "gaussian_elimination": lambda rng: (rng.normal(size=(4, 4)), rng.normal(size=4)),
    "game_of_life": lambda rng: (rng.integers(2, size=(6, 7)),),
    "mandelbrot": lambda rng: (rng.normal(size=2) / 2, rng.uniform(0.5, 1.5)),
    "em_step": lambda rng: (rng.normal(size=9), rng.dirichlet([3, 3]), rng.normal(size=2), rng.uniform(1, 2, 2)),
    "floyd_warshall": lambda rng: (rng.permutation(5)[RING], rng.uniform(1, 2, 6)),
    "edit_distance": lambda rng: (rng.integers(3, size=4), rng.integers(3, size=3)),
    "lotka_volterra": lambda rng: (rng.uniform(0.5, 1.5, 4), rng.uniform(1, 2, 2)),
    "train_network": lambda rng: (rng.normal(size=(6, 2)), rng.integers(3, size=6), 0.3),
}
DISCRETE = ("game_of_life", "mandelbrot", "edit_distance")


@pytest.mark.parametrize("name", ARGUMENTS)
def test_compiled(name):
    compiled, rng = tg.jit(CHANGED[name]), np.random.default_rng(0)
    for _ in range(2):  # the second call may take other branches
        args = ARGUMENTS[name](rng)
        assert_same(compiled(*args), getattr(user_programs, name)(*args))


def is_float(x):
    return not isinstance(x, int) and (isinstance(x, float) or x.dtype.kind == "f")


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name not in DISCRETE])
def test_differentiated(name):
    rng = np.random.default_rng(1)
    args = ARGUMENTS[name](rng)
    directions = {i: rng.normal(size=np.shape(x)) for i, x in enumerate(args) if is_float(x)}

    def cost(program):
        return lambda *args: sum(np.sum(np.sin(x)) for x in tg.tree.leaves(program(*args)) if is_float(x))

    def moved(step):
        return cost(getattr(user_programs, name))(
            *(x + step * directions[i] if i in directions else x for i, x in enumerate(args))
        )

    slopes = tg.grad(cost(CHANGED[name]), tuple(directions))(*args)
    got = sum(np.sum(slope * direction) for slope, direction in zip(slopes, directions.values(), strict=True))
    assert got == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-6)
