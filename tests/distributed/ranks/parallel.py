"""`data_parallel` gives what the plain function gives for the whole batch. For three ranks."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.distributed.jobs import run_cases
from tracegrad import distributed as dist
from tracegrad.distributed import data_parallel
from tracegrad.loops.lower import lower
from tracegrad.loops.steps import HostCall, Product

R, N = dist.rank(), dist.size()
RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(3, 4)), "b": RNG.normal(size=4), "v": RNG.normal(size=4)}
X, Y = RNG.normal(size=(7, 3)), RNG.normal(size=7)


def predict(params, x):
    return np.tanh(x @ params["w"] + params["b"]) @ params["v"]


def loss(params, x, y, decay=0.1):
    return ((predict(params, x) - y) ** 2).mean() + decay * (params["w"] ** 2).sum()


def agree(found, expected, tolerance=1e-12):
    def leaf(a, b):
        assert (np.shape(a), np.asarray(a).dtype) == (np.shape(b), np.asarray(b).dtype)
        assert_allclose(np.asarray(a, complex), np.asarray(b, complex), rtol=tolerance, atol=tolerance)

    tg.tree.map(leaf, found, expected)


def identical_on_all_ranks(values):
    flat = np.concatenate([np.asarray(x).reshape(-1).view(np.uint8) for x in tg.tree.leaves(values)])
    assert (dist.all_gather(flat) == flat).all()


def case_uneven_and_empty_shards_with_one_compilation():
    plain = tg.value_and_grad(loss)
    eager = data_parallel(plain, bucket_bytes=40)
    compiled = tg.jit(eager, dynamic={"x": 0, "y": 0})
    for rows in (7, 6, 2, 1):
        for f in (eager, compiled):
            agree(found := f(PARAMS, X[:rows], Y[:rows], 0.3), plain(PARAMS, X[:rows], Y[:rows], 0.3))
            identical_on_all_ranks(found)
    info = compiled.cache_info()
    assert info.compiles + info.disk_hits == 1  # the ranks share a cache, and another may be ahead
    for f in (eager, compiled):
        value, gradient = f(PARAMS, X[:0], Y[:0], 0.5)
        assert np.isnan(value)
        agree(gradient["w"], PARAMS["w"])


def case_a_rank_without_examples_still_has_shapes():
    f = tg.value_and_grad(lambda w, x: np.log(x.reshape(len(x), -1) @ w).mean())
    w, x = np.ones(3), abs(X[:1])
    agree(data_parallel(f)(w, x), f(w, x))
    agree(data_parallel(f, sharded=True)(w, dist.shard(x)), f(w, x))


def case_sums_and_results_for_each_example():
    def total(params, x, y):
        errors = predict(params, x) - y
        return (errors**2).sum(), {"count": x.shape[0], "each": errors, "high": (errors > 0).sum(), "x": x.T > 0}

    plain = tg.value_and_grad(total, has_aux=True)
    out_axes = ((None, {"count": "sum", "each": 0, "high": "sum", "x": -1}), None)
    f = data_parallel(plain, out_axes=out_axes, reduction="sum")
    compiled = tg.jit(f, dynamic={"x": 0, "y": 0})
    for rows in (7, 1):
        agree(f(PARAMS, X[:rows], Y[:rows]), expected := plain(PARAMS, X[:rows], Y[:rows]))
        agree(compiled(PARAMS, X[:rows], Y[:rows]), expected)


def case_gradients_by_the_batch_and_other_axes():
    plain = tg.grad(lambda params, xt, y: loss(params, xt.T, y), (0, 1))
    agree(data_parallel(plain, (None, 1), out_axes=(None, 1))(PARAMS, X.T, y=Y), plain(PARAMS, X.T, Y))


def case_ranks_that_load_their_own_shards():
    def with_predictions(params, x, y):
        return loss(params, x, y), predict(params, x)

    plain = tg.grad(with_predictions, has_aux=True)
    f = data_parallel(plain, out_axes=(None, 0), sharded=True)
    gradient, predictions = plain(PARAMS, X, Y)
    for each in (f, tg.jit(f, dynamic={"x": 0, "y": 0})):
        for cuts in ([1, 3], [0, 7]):
            own = np.split(np.arange(7), cuts[: N - 1])[R]
            agree(each(PARAMS, X[own], Y[own]), (gradient, predictions[own]))
    with pytest.raises(ValueError, match="every rank's shard is empty"):
        f(PARAMS, X[:0], Y[:0])
    with pytest.raises(tg.UnsupportedError, match=r"args\[1\] differs between ranks"):
        tg.grad(data_parallel(loss, sharded=True), 1)(PARAMS, X, Y)


def case_shard():
    parts = dist.shard({"x": X, "rows": range(7), "t": X.T, "rate": 0.1}, {"x": 0, "rows": 0, "t": 1, "rate": 0})
    own = np.array_split(np.arange(7), N)[R]
    assert list(parts.pop("rows")) == list(own) and np.shares_memory(parts["x"], X)
    agree(parts, {"x": X[own], "t": X[own].T, "rate": 0.1})
    assert_array_equal(tg.jit(lambda x: dist.shard(x), dynamic=True)(X), X[own])


def case_differentiating_from_outside():
    def of(loss):
        return lambda params, x: np.sin(loss(params, x, Y[: len(x)])) + (params["b"] ** 3).sum()

    whole, shared = of(loss), of(data_parallel(loss))
    agree(tg.jit(tg.grad(shared, (0, 1)))(PARAMS, X), tg.grad(whole, (0, 1))(PARAMS, X))
    agree(tg.grad(shared)(PARAMS, X[:1]), tg.grad(whole)(PARAMS, X[:1]))
    curvature = tg.hvp(lambda p: whole(p, X), PARAMS, PARAMS)
    agree(tg.hvp(lambda p: shared(p, X), PARAMS, PARAMS), curvature)

    def slope(gradient):
        return lambda p: sum((g * PARAMS[name]).sum() for name, g in gradient(p, X).items())

    agree(tg.grad(slope(tg.grad(shared)))(PARAMS), curvature)
    inner = tg.grad(lambda p, x: predict(p, x).mean())
    agree(tg.grad(slope(data_parallel(inner)))(PARAMS), tg.grad(slope(inner))(PARAMS))
    for jacobian in (tg.jacrev, tg.jacfwd):
        agree(jacobian(data_parallel(predict, out_axes=0))(PARAMS, X), jacobian(predict)(PARAMS, X))
    by_both = tg.jit(tg.grad(data_parallel(loss), (0, 1)), dynamic={"x": 0, "y": 0})
    agree(by_both(PARAMS, X[:2], Y[:2]), tg.grad(loss, (0, 1))(PARAMS, X[:2], Y[:2]))
    variables = tg.tree.map(tg.shared, PARAMS)
    on_variables = data_parallel(lambda x, y: loss(variables, x, y), 0)
    agree(tg.grad(on_variables, wrt=variables)(X, Y), tg.grad(loss)(PARAMS, X, Y))


def case_in_loops_and_under_vmap():
    def descend(gradient):
        return lambda p, xs: tg.foldl(lambda p, x: tg.tree.map(np.subtract, p, gradient(p, x, Y)), p, xs)

    plain, xs = tg.grad(loss), np.stack([X, X**2])
    agree(tg.jit(descend(data_parallel(plain)))(PARAMS, xs), descend(plain)(PARAMS, xs))
    agree(tg.vmap(data_parallel(plain), (None, 0, None))(PARAMS, xs, Y), tg.vmap(plain, (None, 0, None))(PARAMS, xs, Y))


def case_dtypes():
    plain = tg.grad(lambda ws, x: sum((abs(w * x) ** 2).mean() for w in ws))
    ws = [np.ones(3, dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float32)] + [np.full(3, 1 + 2j)]
    for found, expected, error in zip(
        tg.jit(data_parallel(plain))(ws, X), plain(ws, X), (1e-3, 8e-3, 2e-7, 1e-14), strict=True
    ):
        agree(found, expected, error)
    large = np.full(7, 60000, np.float16)
    assert data_parallel(np.mean, 0)(large) == 60000


def case_sparse_parameters_and_batches():
    w, rows = scipy.sparse.csr_array(np.triu(PARAMS["w"])), scipy.sparse.csr_array(X * (X > 0))
    by_sparse = tg.grad(lambda w, x: np.tanh(x @ w).mean())
    agree(data_parallel(by_sparse)(w, X).toarray(), by_sparse(w, X).toarray())
    agree(tg.jit(data_parallel(tg.grad(loss)))(PARAMS, rows, Y), tg.grad(loss)(PARAMS, rows.toarray(), Y))


def case_running_statistics_are_averaged():
    running, scale = (tg.shared(np.zeros(3)), tg.shared(np.ones(3))), tg.shared(np.ones(3))
    f = tg.grad(lambda x: (tg.nn.batch_norm(x, scale, np.zeros(3), running)[0] ** 3).mean(), wrt=scale)
    data_parallel(f)(X)
    agree(running[0].get_value(), 0.1 * X.mean(axis=0))
    identical_on_all_ranks([x.get_value() for x in running])


def case_each_rank_draws_its_own_numbers():
    streams, rows = tg.random.RandomStreams(0), np.zeros(N)
    draw = tg.jit(data_parallel(lambda x, key: (streams.random(1), tg.random.uniform(key, 1)), (0, "key"), out_axes=0))
    (first, keyed), (second, again) = draw(rows, tg.random.key(1)), draw(rows, tg.random.key(1))
    assert len({*first, *second, *keyed}) == 3 * N and (keyed == again).all()
    assert_array_equal(streams.get_state(), [0, 0, 2])
    by_default = data_parallel(lambda _, x, key: tg.random.uniform(key, len(x)), out_axes=0)
    assert len({*by_default(None, np.zeros(3 * N), tg.random.key(1))}) == 3 * N
    same = data_parallel(lambda x, key: tg.random.uniform(key, 1), (0, None), out_axes=0)
    assert len({*same(rows, tg.random.key(1))}) == 1


def case_replicate():
    class Model:
        def __init__(self, seed):
            self.w, self.scale = tg.shared(np.full(2, seed)), tg.shared(float(seed))
            self.streams = tg.random.RandomStreams(seed)

    model, expected = Model(R), Model(N - 1)
    state = dist.replicate({"model": model, "b": np.full(2, R), "epoch": R, "name": "a"}, root=N - 1)
    assert state["model"] is model and type(state["epoch"]) is int and state["epoch"] == state["b"][0] == N - 1
    assert (model.w[0], model.scale, model.streams.random()) == (N - 1, N - 1, expected.streams.random())
    model.scale += 1


def case_ranks_that_disagree_are_told():
    f = data_parallel(tg.grad(lambda params, x: sum(np.tanh(x @ w).mean() for w in params.values())))
    w = np.ones(3)
    other_names, more = {"a" if R else "b": w}, dict.fromkeys("ab"[: 1 + bool(R)], w)
    for params, x in ((other_names, X), (more, X), ({"a": w}, X[: 6 + bool(R)])):
        with pytest.raises(ValueError, match=r"ranks disagree.*same names, shapes and order of.*sharded=True"):
            f(params, x)


def case_buckets_start_during_the_backward_pass():
    def deep(ws, x):
        for name in "cadb":
            x = np.tanh(x @ ws[name])
        return (x**2).mean()

    ws = {name: np.ones((64, 64)) for name in "abcd"}
    # Four products forward and three back give the last two layers' gradients. Four more give the others'.
    for sharded, rest in ((False, "post collect collect"), (True, "post post collect collect collect")):
        f = tg.jit(data_parallel(tg.grad(deep), sharded=sharded, bucket_bytes=2**16))
        steps = lower(f.lower(ws, np.ones((192, 64))).optimized).steps
        order = ["@" if isinstance(x, Product) else x.node.op.name for x in steps if isinstance(x, Product | HostCall)]
        assert [name.removeprefix("ranks_") for name in order] == [*"@" * 7, "post", *"@" * 4, *rest.split()]


def case_python_control_flow_that_differs_between_ranks():
    def f(w, x):
        return np.tanh(x @ w).mean() if x.min() > 0 else np.tanh((x * w).sum(axis=1)).mean()

    compiled, w = tg.jit(data_parallel(tg.grad(f), sharded=True)), X[0]
    for x in (abs(X), np.concatenate([abs(X[:5]), -abs(X[5:])]), abs(X)):
        agree(compiled(w, dist.shard(x)), tg.grad(f)(w, x))


run_cases(globals())
