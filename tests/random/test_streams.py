import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import tracegrad as tg
from tracegrad import random
from tracegrad.random import RandomStreams


def test_the_sequence_is_the_same_in_and_out_of_jit_and_loops():
    rng = RandomStreams(3)
    expected = [random.normal(key, 4) for key in random.split(random.key(3), 6)]
    np.testing.assert_array_equal([rng.normal(size=4) for _ in range(6)], expected)

    def three():
        first = rng.normal(size=4)
        return [first, *tg.scan(lambda _, __: (None, rng.normal(size=4)), None, length=2)[1]]

    jitted = tg.jit(three)
    rng.seed(3)
    np.testing.assert_array_equal([*jitted(), *jitted()], expected)
    assert jitted.cache_info().traces == 1


def test_state_is_saved_and_restored():
    rng = RandomStreams()
    draw = tg.jit(lambda: rng.random(3))
    state, twin = rng.get_state(), pickle.loads(pickle.dumps(rng))
    first = draw()
    assert not np.isin(draw(), first).any() and not np.isin(RandomStreams().random(3), first).any()
    rng.set_state(state)
    np.testing.assert_array_equal(draw(), first)
    np.testing.assert_array_equal(twin.random(3), first)
    with pytest.raises(TypeError, match="get_state"):
        rng.set_state(random.key(0))


def test_a_failed_draw_leaves_the_state():
    rng = RandomStreams(0)
    with pytest.raises(ValueError, match="scale"):
        rng.normal(0, -1)
    assert rng.get_state()[2] == 0


def test_instances_of_vmap_draw_independently():
    rng = RandomStreams(0)
    grid = tg.vmap(tg.vmap(lambda x: x + np.stack([rng.random(), rng.random()])))
    jitted = tg.jit(grid)
    draws = np.array([jitted(np.zeros((5, 7))), jitted(np.zeros((5, 7)))])
    assert len(np.unique(draws)) == draws.size
    rng.seed(0)
    np.testing.assert_array_equal(grid(np.zeros((5, 7))), draws[0])


@pytest.mark.parametrize("transform", [lambda f: f, tg.checkpoint])
def test_a_gradient_sees_the_draw_of_its_value(transform):
    rng = RandomStreams(0)
    step = tg.jit(tg.value_and_grad(transform(lambda scale: rng.normal(0, scale))))
    (first, slope), (second, _) = step(2.0), step(2.0)
    assert first == 2 * slope and first != second


CALLS = {
    "random": {"size": 2, "dtype": np.float32},
    "uniform": {"low": [0, 10], "high": 20},
    "standard_normal": {},
    "normal": {"loc": 5, "scale": np.array([1, 2]), "size": (3, 2)},
    "standard_exponential": {"size": 2},
    "exponential": {"scale": 3},
    "standard_gamma": {"shape": 2},
    "gamma": {"shape": 2, "scale": [1, 2]},
    "beta": {"a": 1, "b": 2, "size": 3},
    "lognormal": {"mean": [0, 1], "sigma": 2},
    "laplace": {"loc": 1, "scale": 2, "size": 3},
    "logistic": {"loc": 1, "scale": [2, 3]},
    "gumbel": {"loc": [1, 2], "scale": 2, "size": (3, 2)},
    "chisquare": {"df": [1, 2.5]},
    "standard_t": {"df": 3, "size": 2},
    "dirichlet": {"alpha": [1, 2, 3], "size": (4, 2)},
    "integers": {"low": 5, "size": 3, "dtype": np.int16},
    "poisson": {"lam": 3, "size": 2},
    "binomial": {"n": [3, 4], "p": 0.5},
    "multinomial": {"n": 5, "pvals": [0.5, 0.5], "size": 3},
    "choice": {"a": [1.5, 2.5, 3.5], "size": 2, "replace": False, "p": [0.2, 0.3, 0.5]},
    "permutation": {"x": np.ones((2, 3)), "axis": 1},
    "permuted": {"x": np.ones((2, 3))},
}


@pytest.mark.parametrize("name", CALLS)
def test_methods_take_and_give_what_numpys_do(name):
    with tg.config(mode="interpret"):
        found = getattr(RandomStreams(0), name)(**CALLS[name])
    expected = np.asarray(getattr(np.random.default_rng(0), name)(**CALLS[name]))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    parameters = [x for x in inspect.signature(getattr(RandomStreams, name)).parameters if x in CALLS[name]]
    assert parameters == list(CALLS[name])


@pytest.mark.parametrize(("name", "shapes"), [("standard_exponential", ()), ("standard_gamma", (2.5,))])
def test_standard_forms_have_their_distributions(name, shapes):
    with tg.config(mode="interpret"):
        draws = getattr(RandomStreams(0), name)(*shapes, size=5000)
    assert scipy.stats.kstest(draws, "gamma" if shapes else "expon", shapes).pvalue > 1e-3


def test_permuted_gives_each_slice_its_own_order():
    x, rng = np.arange(120).reshape(10, 12), RandomStreams(0)
    with tg.config(mode="interpret"):
        rows, columns, whole = rng.permuted(x, axis=-1), rng.permuted(x.T, axis=0), rng.permuted(x)
    for found in (rows, columns.T):
        np.testing.assert_array_equal(np.sort(found), x)
        assert len(np.unique(found % 12, axis=0)) == len(x)
    np.testing.assert_array_equal(np.sort(whole, None), x.ravel())
    assert (whole // 12 != x // 12).any() and (whole % 12 != x % 12).any()


def test_a_stream_in_a_tree_stays_a_stream():
    rng, x = RandomStreams(3), np.ones(3)
    expected = [rng.normal() for _ in range(5)]
    rng.seed(3)
    gradient = tg.grad(lambda model: model["w"] * model["rng"].normal())({"w": 1.0, "rng": rng})
    assert gradient["rng"] is rng
    carry, draws = tg.jit(lambda stream: tg.scan(lambda s, _: (s, s.normal()), stream, length=3))(rng)
    assert carry is rng
    last = tg.cond(np.True_, lambda stream: stream, lambda stream: stream, rng).normal()
    np.testing.assert_allclose([gradient["w"], *draws, last], expected, rtol=1e-14)
    assert len(set(tg.vmap(lambda x, stream: x * stream.normal())(x, rng))) == 3


def test_seeding_in_a_trace():
    rng, seed = RandomStreams(0), tg.shared(5)
    tg.jit(lambda: rng.seed(seed))()
    assert rng.normal() == RandomStreams(5).normal()
    with pytest.raises(TypeError, match="frozen"):
        tg.jit(lambda: rng.seed())()


def test_threads_never_get_the_same_draw():
    rng, scale = RandomStreams(0), tg.shared(1.0)

    def draw():
        return rng.normal(0, scale, 20_000)[0]  # long enough to let go of the GIL

    jitted = tg.jit(draw)
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda f: f(), [draw, draw, jitted] * 100))
    assert len(set(draws)) == rng.get_state()[2] == 300


@pytest.mark.parametrize("transform", [lambda f: f, tg.jit])
@pytest.mark.parametrize("axis", [0, -1])
def test_shuffle_is_permutation_in_place(transform, axis):
    rng, x = RandomStreams(0), np.arange(30.0).reshape(5, 6)
    expected, shared = RandomStreams(0).permutation(x, axis), tg.shared(x)
    assert transform(lambda x: rng.shuffle(x, axis))(x) is None
    rng.seed(0)
    transform(lambda: rng.shuffle(shared, axis))()
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(shared.get_value(), expected)


def test_shuffle_takes_any_items_outside_a_trace():
    rng, letters = RandomStreams(0), list("abcdefgh")
    expected = [letters[i] for i in RandomStreams(0).permutation(8)]
    with pytest.raises(TypeError, match="tuple"):
        rng.shuffle(tuple(letters))
    with pytest.raises(tg.TracerError, match="permutation"):
        tg.jit(lambda: rng.shuffle(letters))()
    rng.shuffle(letters)
    assert letters == expected
