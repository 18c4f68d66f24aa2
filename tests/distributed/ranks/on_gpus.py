"""Messages between GPUs, against NumPy on all the ranks' arrays. It runs in simulation, and on real GPUs."""

import runpy
import warnings
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracegrad as tg
from tests.distributed.gpus import take_gpu
from tests.distributed.jobs import ROOT, run_cases
from tracegrad import distributed as dist
from tracegrad.distributed import world
from tracegrad.nccl import api
from tracegrad.nccl.communicator import Communicator, Payload, new_id
from tracegrad.ops.communication import Kind, Message

REAL_LOADER = api._open_library
machine, nccl = take_gpu()
warnings.simplefilter("error", RuntimeWarning)  # so no case goes through the host unnoticed
R, N = dist.rank(), dist.size()
LEFT, RIGHT = (R - 1) % N, (R + 1) % N
ALL = np.random.default_rng(0).normal(size=(N, N, 3))
X = tg.device_put(ALL[R])
on_cpu = np.asarray


@contextmanager
def without_the_host():
    """Nothing is copied either way, and the host never waits for the GPU."""
    kinds = ("uploads", "downloads", "synchronizations", "graph_launches")
    before = machine and [machine.counts[kind] for kind in kinds]
    yield
    after = machine and [machine.counts[kind] for kind in kinds]
    assert before == after, (before, after)


def from_left(x):
    sending = dist.send(x, RIGHT, wait=False)
    got = dist.recv(x, LEFT)
    sending.wait()
    return got


def everything(x):
    sums = dist.all_reduce(x), dist.reduce_scatter(x)
    return *sums, dist.all_gather(x), dist.all_to_all(x), dist.broadcast(x, N - 1), from_left(x)


def assert_everything(got, xs):
    total = xs.sum(0, dtype=None if xs.dtype == bool else xs.dtype)
    for found, wanted in zip(got, (total, total[R], xs, xs[:, R], xs[-1], xs[LEFT]), strict=True):
        assert (type(found), found.dtype, found.shape) == (type(X), wanted.dtype, wanted.shape)
        assert_allclose(on_cpu(found).astype(complex), wanted.astype(complex), rtol=1e-13)


def case_two_ranks_meet_before_all_have():
    if N > 1 and R == 0:
        dist.send(X, N - 1)
    elif N > 1 and R == N - 1:
        assert_array_equal(on_cpu(dist.recv(X, 0)), ALL[0])
    assert_array_equal(on_cpu(from_left(X)), ALL[LEFT])


def case_the_library_by_itself():
    """A job of one rank would never reach it otherwise."""
    stream, got = tg.cuda.current_stream(), dist.all_reduce(X) * 0  # after which no buffered send is left
    tg.cuda.synchronize()
    unique_id = world.job().notes.bcast(new_id()) if N > 1 else new_id()
    communicator = Communicator(stream.device, range(N), R, unique_id)
    for kind, nbytes, wanted in (Kind.ALL_REDUCE, X.nbytes, ALL.sum(0)), (Kind.ALL_TO_ALL, 24, ALL[:, R]):
        addresses = X.contents.address, got.contents.address
        communicator.queue(stream, [Payload(Message(kind, 1, 1), X.dtype, nbytes, *addresses)])
        assert_allclose(on_cpu(got), wanted)
    communicator.check()
    communicator.close(abort=False)


def case_every_kind_is_queued_on_the_programs_stream():
    jitted, reduced = tg.jit(everything), lambda: dist.all_reduce(X)
    assert_everything(jitted(X), ALL)
    reduced()
    with tg.cuda.new_stream() as stream:
        with without_the_host():
            for _ in range(4):  # by now, any other program would be replayed as a graph
                got = jitted(X)
            total = reduced()
        assert not nccl or N == 1 or nccl.streams[-1] == int(stream)
    assert_everything(got, ALL)
    assert_allclose(on_cpu(total), ALL.sum(0))


def case_dtypes_that_nccl_lacks():
    whole = np.round(ALL * 20).astype(int)
    groups = [whole > 0, (whole * 2000).astype("int16"), whole.astype("uint16"), whole.astype("int8")]
    groups += [whole.astype(ml_dtypes.bfloat16), (whole + 1j * whole[::-1]).astype("complex64")]
    results = tg.jit(lambda xs: (dist.all_reduce(xs), dist.all_gather(xs)))([xs[R] for xs in groups])
    for xs, total, gathered in zip(groups, *results, strict=True):
        assert_array_equal(on_cpu(total), xs.sum(0, dtype=None if xs.dtype == bool else xs.dtype), strict=True)
        assert_array_equal(on_cpu(gathered), xs, strict=True)
    halves = tg.jit(tg.grad(lambda x: (dist.all_gather(x) * (R + 1)).sum()))(np.ones(2, "float16"))
    assert_array_equal(on_cpu(halves), np.full(2, N * (N + 1) / 2, "float16"), strict=True)


def case_data_parallel_sums_short_integers():
    counts = np.full(N, 30_000, np.int16)
    total = dist.data_parallel(lambda x: x[0], 0, out_axes="sum")(tg.device_put(counts))
    assert_array_equal(on_cpu(total), counts.sum(dtype=np.int16), strict=True)


def case_dynamic_and_empty():
    jitted = tg.jit(everything, dynamic={"x": 1})
    for width in (3, 2, 0):
        assert_everything(jitted(ALL[R, :, :width]), ALL[..., :width])


def case_messages_that_start_early_overlap():
    @tg.jit
    def f(x):
        first, second = dist.all_reduce(x * 2, wait=False), dist.all_gather(x + 1, wait=False)
        total = dist.all_reduce(np.tanh(x).sum(0))
        return second.wait(), total, first.wait()

    f(X)
    with without_the_host():
        got = f(X)
    assert not nccl or N == 1 or [x == int(tg.cuda.current_stream()) for x in nccl.streams[-3:]] == [False, False, True]
    for found, wanted in zip(got, (ALL + 1, np.tanh(ALL).sum((0, 1)), 2 * ALL.sum(0)), strict=True):
        assert_allclose(on_cpu(found), wanted)


def case_a_message_that_is_awaited_on_another_stream_keeps_its_memory():
    pending = dist.all_gather(X, wait=False)
    with tg.cuda.new_stream():
        got = pending.wait()
    pool = tg.cuda.current_stream().device.pool
    reused = [pool.allocate(X.nbytes) for _ in range(pool.statistics().cached // X.nbytes)]
    tg.cuda.current_stream().synchronize()
    assert_array_equal(on_cpu(got), ALL)
    del reused


def case_tickets_cross_loops_calls_and_devices():
    def one_step_behind(xs):
        first = dist.all_reduce(xs[0], wait=False)
        return tg.scan(lambda pending, x: (dist.all_reduce(x, wait=False), pending.wait()), first, xs[1:])

    last, sums = tg.jit(one_step_behind)(X)
    assert_allclose(np.vstack([on_cpu(sums), on_cpu(last.wait())]), ALL.sum(0))
    if N > 1:
        with pytest.raises(ValueError, match="awaited already"):
            last.wait()
        with pytest.warns(RuntimeWarning, match="started on the CPU"):
            assert_allclose(on_cpu(tg.jit(dist.Pending.wait)(dist.all_reduce(ALL[R], wait=False))), ALL.sum(0))


def case_tags_and_rings_in_any_order():
    """Each rank shuffles its starts and its waits, so that no two launch alike unless they agree to."""
    arrays = [X + tag for tag in range(3)]
    for seed in range(3):
        rng = np.random.default_rng([seed, R])
        starts = [(dist.send, RIGHT, 0), (dist.send, RIGHT, 1), (dist.send, LEFT, 2), (dist.all_reduce, None, 0)]
        starts += [(dist.recv, LEFT, 0), (dist.recv, LEFT, 1), (dist.recv, RIGHT, 2)]
        pending = []
        for function, peer, tag in map(starts.__getitem__, rng.permutation(len(starts))):
            route = () if peer is None else (peer, tag)
            wanted = None if function is dist.send else ALL[peer] + tag if route else ALL.sum(0)
            pending.append((function(arrays[tag], *route, wait=False), wanted))
        for message, wanted in map(pending.__getitem__, rng.permutation(len(pending))):
            got = message.wait()
            assert got is None if wanted is None else np.allclose(on_cpu(got), wanted)


def case_a_ring_of_blocking_sends():
    def shifted(x):
        for _ in range(2):  # the second operand takes the memory of the first
            dist.send(x * 2, RIGHT)
            x = dist.recv(x, LEFT)
        return x

    assert_array_equal(on_cpu(tg.jit(shifted)(X)), 4 * ALL[(R - 2) % N])
    assert_array_equal(on_cpu(tg.jit(tg.grad(lambda x: R * shifted(x).sum()))(X)), 4 * ((R + 2) % N))
    dist.send([X, X + 1], RIGHT)
    assert_array_equal([*map(on_cpu, dist.recv([X, X], LEFT))], [ALL[LEFT], ALL[LEFT] + 1])


def case_a_rank_answers_while_it_waits_for_something_else():
    sending = dist.send(X, RIGHT, wait=False)
    if R:
        assert_array_equal(on_cpu(dist.recv(X, LEFT)), ALL[LEFT])
    dist.barrier()  # on the CPU
    if not R:
        assert_array_equal(on_cpu(dist.recv(X, LEFT)), ALL[LEFT])
    sending.wait()


def case_gradients():
    def cost(x):
        return sum(np.sin(y * (R + 1)).sum() for y in everything(np.tanh(x)))

    def total(xs):
        xs = np.tanh(xs)
        results = [(xs.sum(0), xs.sum(0)[r], xs, xs[:, r], xs[-1], xs[r - 1]) for r in range(N)]
        return sum(np.sin(y * (r + 1)).sum() for r in range(N) for y in results[r])

    steps = 1e-6 * np.eye(ALL.size).reshape(N, -1, *ALL.shape)[R]
    wanted = [(total(ALL + step) - total(ALL - step)) / 2e-6 for step in steps]
    gradient = tg.jit(tg.grad(cost))
    assert_allclose(on_cpu(gradient(X)).ravel(), wanted, atol=1e-7)
    with without_the_host():
        gradient(X)


def case_the_gradient_of_a_loop_under_vmap():
    def cost(x):
        return tg.fori_loop(0, 2, lambda _, h: dist.all_reduce(h * h), x).sum()

    assert_allclose(on_cpu(tg.vmap(tg.grad(cost))(X)), 4 * N * N * ALL[R] * (ALL**2).sum(0))


def case_data_parallel():
    def loss(params, x):
        return np.mean((x @ params[0] + params[1]) ** 2)

    batch, (w, b) = ALL.reshape(-1, 3).repeat(2, 0)[1:], (ALL[0, 0], ALL[0, 0, 0])
    step = tg.jit(dist.data_parallel(tg.value_and_grad(loss), bucket_bytes=16))
    arguments = tg.device_put(((w, np.array(b)), batch))
    step(*arguments)
    with without_the_host():
        value, gradients = step(*arguments)
    error = batch @ w + b
    wanted = np.mean(error**2), 2 * error @ batch / len(batch), 2 * error.mean()
    for found, number in zip((value, *gradients), wanted, strict=True):
        assert_allclose(on_cpu(found), number)


def case_a_guard_that_fails_on_one_rank():
    @tg.jit
    def f(x):
        total = dist.all_reduce(x)
        return total if x > 0 else -total

    for step in range(3):
        signs = [-1 if step == rank + 1 else 1 for rank in range(N)]
        assert float(f(np.float64(signs[R] * (step + 1)))) == signs[R] * sum(signs) * (step + 1)


def case_a_failed_check_sends_no_garbage():
    jitted = tg.jit(lambda x, i: dist.all_reduce(x[i] * 2))
    if R == 0:
        with pytest.raises(IndexError):
            jitted(X, np.array([N]))
    assert_allclose(on_cpu(jitted(X, np.array([0]))), 2 * ALL.sum(0)[:1])

    looped = tg.jit(lambda x, rows: tg.scan(lambda _, i: (None, dist.all_reduce(x[i] * 2)), None, rows)[1])
    if R == 0:
        with pytest.raises(IndexError):
            looped(X, np.array([0, N]))
        assert_allclose(on_cpu(dist.all_reduce(X[0] * 2)), 2 * ALL.sum(0)[0])
    else:
        assert_allclose(on_cpu(looped(X, np.array([0, 0]))), 2 * ALL.sum(0)[[0, 0]])


def case_ranks_that_disagree_are_told_so_and_can_go_on():
    if N == 1:
        return
    with pytest.raises(ValueError, match=r"shape in all_reduce: rank 0 has 3 .*on_gpus\.py:\d+"):
        dist.all_reduce(tg.device_put(np.ones(4 if R else 3)))
    with pytest.raises(ValueError, match=r"device in all_reduce: rank \d is on a GPU with NCCL, but rank 0 is on the"):
        dist.all_reduce(X if R else ALL[0])
    if R == 0:
        dist.send(X, 1)
        dist.send(ALL[0], 1)
    elif R == 1:
        with pytest.raises(ValueError, match=r"rank 0 sent float64 with shape \(\d, 3\), but rank 1 expects"):
            dist.recv(X[0], 0)
        with pytest.raises(ValueError, match="device in recv: rank 1 is on a GPU"):
            dist.recv(X, 0)
    assert_allclose(on_cpu(dist.all_reduce(X)), ALL.sum(0))


def case_a_call_that_starts_over_repeats_no_message():
    def f(x, w):
        early, total = dist.all_gather(x, wait=False), dist.all_reduce(x * 2)
        return tg.nn.conv(total, w), early.wait()

    if machine and R == 0:
        machine.fail("cudnnConvolutionForward", "NOT_SUPPORTED")
    xs = ALL[:, None, None]
    with tg.config(cudnn="auto"):
        convolved, gathered = tg.jit(f)(xs[R], np.ones((1, 1, 1, 2)))
    assert not machine or not machine.injected.get("cudnnConvolutionForward")
    assert_allclose(on_cpu(convolved), 2 * (xs[..., 1:] + xs[..., :-1]).sum(0))
    assert_array_equal(on_cpu(gathered), xs)


def case_a_profile_sends_each_message_once():
    if R == 0:
        assert N == 1 or "nccl_exchange" in str(tg.profile(lambda x: dist.all_reduce(x), X))
    else:
        dist.all_reduce(X)


def case_the_benchmark():
    (line,) = runpy.run_path(str(ROOT / "benchmarks" / "gpu_ranks.py"))["bandwidths"]((64,), calls=2)
    assert line.startswith(f"all_reduce of 64 bytes on {N} GPUs")


def case_without_nccl():
    def missing(name):
        raise OSError(name)

    if N == 1:
        return
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning) as caught:
        patch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)
        patch.setattr(api, "library", REAL_LOADER)
        assert_allclose(on_cpu(tg.jit(lambda x: dist.all_reduce(x))(X)), ALL.sum(0))
    assert 'NCCL was not found: pip install "tracegrad[cuda13]"' in str(caught[0].message)


run_cases(globals())
