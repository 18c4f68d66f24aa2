"""Real jobs; and on one rank, what is refused, so that a script fails before it gets to a cluster."""

import pickle
import re

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.distributed.jobs import launch
from tests.distributed.ranks import training
from tracegrad.distributed import data_parallel, shard

W, X = np.arange(3.0), np.arange(9.0).reshape(3, 3) / 9
VARIABLE = tg.shared(W)


def loss(w, x):
    return np.tanh(x @ w).mean()


def test_training_resumes_at_other_numbers_of_ranks_and_matches_one_process(tmp_path):
    path, alone = tmp_path / "run.safetensors", training.Run(0)
    for ranks, first, last in ((2, 0, 4), (3, 4, 8), (None, 8, 12)):
        done = launch(ranks, training.__file__, first, last, path)
        assert done.returncode == 0, done.stderr
        alone.train(training.BATCHES[first:last], lambda f: f)
        assert_allclose(tg.load(path, into=training.Run(1)).weights(), alone.weights(), rtol=1e-11)
    assert list(tmp_path.iterdir()) == [path]


def test_the_example_trains_on_two_ranks():
    done = launch(2, "examples/digits_parallel.py", "--epochs", 3)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("trained on 2 ranks")
    (accuracy,) = re.findall(r"([\d.]+)%", done.stdout)
    assert float(accuracy) >= 90


def test_one_rank_draws_what_the_plain_function_does():
    def draws(transform):
        streams = tg.random.RandomStreams(0)
        f = transform(lambda w, x, key: streams.random() + tg.random.uniform(key))
        return [f(W, X, tg.random.key(1)), f(W, X, tg.random.key(1)), *streams.get_state()]

    assert draws(data_parallel) == draws(lambda f: f)


def test_decorators_methods_and_pickles():
    class Model:
        w = tg.shared(W)

        @data_parallel(reduction="sum")
        def total(self, x):
            return (x @ self.w).sum()

    assert Model().total(X) == pytest.approx((X @ W).sum())
    copy = pickle.loads(pickle.dumps(data_parallel(tg.grad(loss))))
    assert_array_equal(copy(W, X), tg.grad(loss)(W, X))
    assert_array_equal(data_parallel(tg.jit(tg.grad(lambda x: loss(Model.w, x), wrt=Model.w)))(X), copy(W, X))


def test_jit_sees_what_the_function_reads():
    scale = 1.0
    f = tg.jit(data_parallel(lambda w, x: scale * loss(w, x)))
    before = f(W, X)
    scale = 2.0
    assert f(W, X) == 2 * before


@pytest.mark.parametrize(
    ("f", "problem"),
    [
        (tg.grad(lambda w, x: (loss(w, x), x @ w), has_aux=True), r"result\[1\] is f64\[3\] and neither"),
        (lambda w, x: (x > 0).sum(), r"result is i64\[\] and neither"),
        (lambda w, x: len(x), r"result is i64\[\] and neither"),
        (lambda w, x: w - tg.grad(loss)(w, x), "update parameters outside"),
        (lambda w, x: tg.grad(loss, 1)(w, 2 * x), "a gradient by the batch"),
    ],
)
def test_results_that_cannot_be_averaged(f, problem):
    with pytest.raises(TypeError, match=problem):
        data_parallel(f)(W, X)


def test_updates_inside_the_function():
    w, count, outside = tg.shared(W), tg.shared(0), np.zeros(3)
    optimizer = tg.optim.adam()
    state = optimizer.init(w)

    def write_outside(x):
        x[0] = 1

    for f, problem in [
        (lambda x: optimizer.update(tg.grad(loss)(w, x), state, w), "gradient of its own shard"),
        (lambda x: w.set_value(w - tg.grad(loss)(w.get_value(), x)), "gradient of its own shard"),
        (lambda x: count.set_value(count + 1), "is averaged"),
        (write_outside, "cannot write to its arguments"),
        (data_parallel(np.mean, 0), "cannot be nested"),
        (lambda x: tg.sparse.csr_array(x), "another pattern"),
    ]:
        with pytest.raises(tg.UnsupportedError, match=problem):
            data_parallel(f, 0)(X)
    with pytest.raises(tg.UnsupportedError, match="cannot write to its arguments"):
        data_parallel(lambda outside, x: write_outside(outside))(outside, X)
    assert_array_equal(w, W)


@pytest.mark.parametrize(
    ("call", "error", "problem"),
    [
        (lambda: data_parallel(np.mean)(X), ValueError, "no array to shard.*in_axes=0"),
        (lambda: data_parallel(lambda x, y: loss(VARIABLE, x * y))(X, X), ValueError, "in_axes=0"),
        (lambda: data_parallel(loss, 0)(W[:2], X), ValueError, r"args\[0\] has 2 examples, but args\[1\] has 3"),
        (lambda: data_parallel(loss, (None, 2))(W, X), ValueError, r"in_axes is 2 for args\[1\], which has 2 axes"),
        (lambda: data_parallel(loss, (None, 0, 0))(W, X), ValueError, "does not match"),
        (lambda: data_parallel(loss, ("key", 0))(W, X), TypeError, r"'key' for args\[0\], which is f64\[3\]"),
        (lambda: data_parallel(print)(W, X[:2], tg.random.key(0)), ValueError, "a key or a batch of two"),
        (lambda: data_parallel(lambda w, x: x[1:], out_axes=0)(W, X), ValueError, "2 entries along it for 3"),
        (lambda: data_parallel(loss, out_axes=0)(W, X), ValueError, r"out_axes is 0, but result is f64\[\]"),
        (lambda: data_parallel(loss, out_axes="max"), TypeError, "'mean', 'sum' and None, not 'max'"),
        (lambda: data_parallel(loss, reduction="max"), ValueError, "'mean' or 'sum'"),
        (lambda: data_parallel(loss, bucket_bytes=-1), ValueError, "must not be negative"),
        (lambda: data_parallel(3), TypeError, "takes a function"),
        (lambda: shard([1, 2, 3]), ValueError, "no array to shard"),
        (lambda: shard((X, scipy.sparse.csr_array(X[:2]))), ValueError, r"batch\[1\] has 2"),
    ],
)
def test_bad_input(call, error, problem):
    with pytest.raises(error, match=problem):
        call()


def test_the_cost_model_by_hand():
    figures = "--latency 1e-3 --bandwidth 1048576e3 --step 0.03 --gradient-bytes 2097152"
    rows = launch(None, "benchmarks/ranks.py", *figures.split()).stdout.splitlines()
    # A hop and a bucket take 1 ms each. The second of two buckets is ready as the step ends.
    assert "| 2 | 6.00 ms | 83.3% | 90.9% |" in rows
    assert "| 512 | 54.00 ms | 35.7% | 40.5% |" in rows
