"""The routines that convolutions call, at sizes that reach every way of cutting them up."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, assert_agree, lowered, normal, traced
from tests.guard_pages import between_guard_pages
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for, with_gradients
from tracegrad import nn
from tracegrad.codegen_cpu import contraction, machine, winograd
from tracegrad.codegen_cpu.generate import generate
from tracegrad.loops.steps import Contraction
from tracegrad.runtime.executable import compile_graph
from tracegrad.runtime.pipeline import optimize

SHAPES = [  # of the images, and the number of filters
    ((1, 16, 3, 3), 16),  # one row, and part of one tile
    ((2, 16, 3, 9), 16),
    ((2, 17, 7, 11), 19),  # nothing is a whole vector or tile
    ((1, 300, 9, 8), 150),  # several blocks of both kinds of channel, and of the depth
    ((9, 18, 26, 25), 23),  # several blocks of rows, and a depth in parts
    ((1, 16, 6, 290), 16),  # more tiles in a strip than are taken at once
]
every_algo = pytest.mark.parametrize("algo", ["direct", "winograd"])


def methods(f, *arrays):
    return [step.winograd for step in lowered(traced(f, *arrays)).steps if isinstance(step, Contraction)]


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def case(request):
    shape, filters = request.param
    arrays = arrays_for(shape, (filters, shape[1], 3, 3), naive.plain(2), np.float32)
    return arrays, naive.conv_and_gradients(*arrays, **naive.plain(2))


@every_algo
@pytest.mark.parametrize("target", RUNNABLE_MACHINES, ids=lambda target: target.cpu)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (np.float64, 1e-14)])
def test_results_and_bounds(case, algo, target, dtype, tolerance):
    def channels_last(x, w, y):
        return with_gradients(algo=algo)(np.moveaxis(x, 3, 1), w, np.moveaxis(y, 3, 1))

    (x, w, y), want = case
    arrays = [array.astype(dtype, order="C") for array in (np.moveaxis(x, 1, 3), w, np.moveaxis(y, 1, 3))]
    run = compile_graph(traced(channels_last, *arrays), machine=target)
    for at_end in (False, True):
        got = run([between_guard_pages(array, at_end) for array in arrays])
        assert_agree(got, [array.astype(dtype) for array in want], tolerance)


@pytest.mark.parametrize(("filters", "edges"), [(64, 0), (20, 1), (24, 1), (29, 1)])
def test_a_narrow_panel_has_a_kernel_only_where_there_is_one(filters, edges):
    x, w, y = arrays_for((2, 3, 7, 6), (filters, 3, 3, 3), naive.plain(2), np.float32)
    imports = generate(optimize(traced(nn.conv, x, w)), machine.AVX2).module.imports
    assert sum(name.startswith("tg_edge_") for name in imports) == edges
    want, *_ = naive.conv_and_gradients(x, w, y, **naive.plain(2))
    assert_agree([tg.jit(nn.conv)(x, w)], [want.astype(np.float32)], 5e-6)


def test_the_gradient_of_many_filters_over_few_pixels_is_made_in_its_own_layout():
    options = naive.plain(2) | {"stride": (2, 1), "padding": ((1, 0), (0, 1))}
    f, arrays = with_gradients(**options), arrays_for((2, 5, 4, 3), (50, 5, 3, 2), options)
    assert (50, 30) in [step.shape for step in lowered(traced(f, *arrays)).steps if isinstance(step, Contraction)]
    assert_agree(tg.jit(f)(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-14)


@every_algo
def test_results_do_not_depend_on_the_number_of_threads(case, algo):
    f, results = tg.jit(with_gradients(algo=algo)), []
    for threads in (1, 2, 5):
        with tg.config(threads=threads):
            results.append(f(*case[0]))
    assert_agree(results[1], results[0])
    assert_agree(results[2], results[0])


def test_winograd_is_taken_when_asked_for_or_when_it_pays():
    def taken(shape, filters, **options):
        spelled_out = naive.plain(2, 1) | {"stride": (options.get("stride", 1),) * 2}
        arrays = arrays_for(shape, (filters, shape[1], 3, 3), spelled_out, np.float32)
        return sorted(filter(None, methods(with_gradients(padding=1, **options), *arrays)))

    everywhere = ["filters", "output", "output"]
    assert taken((8, 64, 16, 16), 64) == taken((1, 16, 2, 2), 16, algo="winograd") == everywhere
    assert taken((8, 64, 16, 16), 64, algo={"forward": "direct", "backward_data": "none"}) == ["filters"]
    assert taken((1, 512, 7, 7), 512) == taken((8, 3, 32, 32), 64) == taken((8, 64, 16, 16), 64, stride=2) == []


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_winograd_keeps_an_extreme_value_to_the_results_that_it_belongs_to(operand, special):
    arrays = [x / 8 for x in arrays_for((9, 18, 26, 25), (23, 18, 3, 3), naive.plain(2), np.float32)]
    arrays[operand][4, 5, 1, 2] = special
    arrays[operand][4, 5, 1, 1] = -special if special != np.inf else 0
    for got, want in zip(*(tg.jit(with_gradients(algo=algo))(*arrays) for algo in ("winograd", "direct")), strict=True):
        assert_agree([got], [want], 1e-5)


@every_algo
def test_a_batch_of_run_time_size_may_be_empty(algo):
    f = tg.jit(with_gradients(algo=algo), dynamic={"x": (0,), "cotangent": (0,)})
    for batch in (2, 0, 5):
        arrays = arrays_for((batch, 16, 6, 7), (20, 16, 3, 3), naive.plain(2))
        assert_agree(f(*arrays), naive.conv_and_gradients(*arrays, **naive.plain(2)), 1e-14)
    assert f.cache_info().compiles == 1


@pytest.mark.parametrize(
    "image",
    [lambda x: x, np.tanh, np.ones_like, lambda x: x.swapaxes(2, 3).reshape(2, 8, 32, 128), lambda x: x[:, :, ::-1]],
)
def test_windows_are_never_copied_out(image):
    x, w = normal(2, 8, 64, 64), normal(8, 8, 5, 5)
    f = tg.value_and_grad(lambda w, x: np.sum(nn.conv(image(x), w, algo="direct") ** 2))
    assert generate(optimize(traced(f, w, x)), machine.host()).arena_bytes < 3.5 * x.nbytes
    assert_agree(tg.jit(f)(w, x), f(w, x), 1e-12)


@pytest.mark.parametrize(("target", "instruction"), [(machine.AVX512, "%zmm"), (machine.NEON, "fmla")])
def test_other_machines_get_vector_code(target, instruction):
    assert instruction in target.assembly(contraction.generate("tg_contract_f32", target))
    assert instruction in target.assembly(contraction.generate_edge("tg_edge_3_ragged_f64", target))
    for name in ("tg_winograd_output_f32", "tg_winograd_filters_f64"):
        assert instruction in target.assembly(winograd.generate(name, target))
