"""Convolutions with few filters a group: their values, and the loops that they become."""

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import RUNNABLE_MACHINES, assert_agree, lowered, normal, op_names, traced
from tests.nn import naive_convolution as naive
from tests.nn.test_convolution import arrays_for, with_gradients
from tracegrad import nn
from tracegrad.codegen_cpu.kernels.schedule import schedule
from tracegrad.loops import index as ix
from tracegrad.loops.steps import Kernel
from tracegrad.runtime.executable import compile_graph

LAYERS = {
    "depthwise": ((2, 19, 9, 13), (19, 1, 3, 3), naive.plain(2, 1, groups=19)),
    "strided": ((2, 64, 11, 22), (64, 1, 5, 5), naive.plain(2, 2, groups=64, stride=(2, 2))),
    "multiplier": ((1, 12, 8, 7), (36, 1, 3, 3), naive.plain(2, 1, groups=12, dilation=(2, 1))),
    "causal": ((2, 33, 50), (33, 1, 4), naive.plain(1, groups=33) | {"padding": ((3, 0),)}),
    "31 taps": ((2, 8, 45), (8, 1, 31), naive.plain(1, 15, groups=8)),
    "groups of 4": ((2, 36, 6, 5), (36, 4, 3, 3), naive.plain(2, 1, groups=9)),
    "last layer": ((2, 21, 5, 11), (2, 21, 3, 3), naive.plain(2, 1)),
    "pointwise last layer": ((2, 21, 9, 11), (2, 21, 1, 1), naive.plain(2)),
    "image": ((1, 1, 19, 21), (1, 1, 9, 11), naive.plain(2, 1)),
    "volume": ((1, 8, 5, 6, 7), (8, 1, 3, 3, 3), naive.plain(3, 1, groups=8)),
    "long signal, in bands": ((1, 1, 8194), (1, 1, 3), naive.plain(1)),
    "in bands": ((1, 8, 18, 14), (8, 1, 3, 3), naive.plain(2, groups=8)),
}


def channels_last(x):
    """The same values, out of a contraction."""
    channels = x.shape[1]
    wide = nn.conv(x, np.eye(channels + 16, channels, dtype=x.dtype).reshape(-1, channels, *[1] * (x.ndim - 2)))
    return wide[:, :channels]


def in_layout(layout, options):
    return lambda x, w, cotangent: with_gradients(**options)(layout(x), w, layout(cotangent))


@pytest.mark.parametrize("layout", [np.positive, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, layout):
    arrays, options = arrays_for(*LAYERS[name], np.float32), LAYERS[name][2]
    want = [x.astype(np.float32) for x in naive.conv_and_gradients(*arrays, **options)]
    assert_agree(tg.jit(in_layout(layout, options))(*arrays), want, 3e-6)
    assert "contract" not in op_names(tg.jit(lambda x, w: nn.conv(x, w, **options)).lower(*arrays[:2]).optimized)


@pytest.mark.parametrize("machine", RUNNABLE_MACHINES[1:])
def test_other_instruction_sets(machine):
    arrays, options = arrays_for(*LAYERS["depthwise"]), LAYERS["depthwise"][2]
    run = compile_graph(traced(with_gradients(**options), *arrays), machine=machine)
    assert_agree(run(arrays), naive.conv_and_gradients(*arrays, **options), 1e-13)


@pytest.mark.parametrize("layout", [np.positive, channels_last])
@pytest.mark.parametrize("name", ["strided", "last layer"])
def test_run_time_sizes(name, layout):
    (_, channels, *_), w_shape, options = LAYERS[name]
    jitted = tg.jit(in_layout(layout, options), dynamic={"x": (0, 2, 3), "cotangent": (0, 2, 3)})
    for count, *space in [(2, 9, 21), (3, 4, 3), (0, 5, 5), (1, 3, 40)]:
        arrays = arrays_for((count, channels, *space), w_shape, options)
        assert_agree(jitted(*arrays), naive.conv_and_gradients(*arrays, **options), 1e-13)
    assert jitted.cache_info().compiles == 1


@pytest.mark.parametrize("layout", [np.positive, channels_last])
def test_rounding_up_to_blocks_spreads_no_nan(layout):
    x, w, cotangent = arrays_for((1, 8, 11, 13), (8, 1, 3, 11), options := naive.plain(2, groups=8))
    spoiled = np.zeros(x.shape)
    spoiled[0, 2, -1, -1] = np.nan
    got = tg.jit(lambda x, spoiled: with_gradients(**options)(layout(x) + spoiled, w, cotangent))(x, spoiled)
    assert_agree(got, naive.conv_and_gradients(x + spoiled, w, cotangent, **options), 1e-13)


def tiles_of(function, *arrays):
    """Each register tile, with its kernel."""
    kernels = [step for step in lowered(traced(function, *arrays)).steps if isinstance(step, Kernel)]
    return [(nest, kernel) for kernel in kernels for nest in schedule(kernel)[0].inside]


@pytest.mark.parametrize(("layout", "lanes"), [(np.positive, 56), (channels_last, 96)])
def test_every_direction_is_a_threaded_tile_of_adjacent_lanes(layout, lanes):
    options = naive.plain(2, 3, groups=96)
    tiles = tiles_of(in_layout(layout, options), *arrays_for((1, 96, 56, 56), (96, 1, 7, 7), options, np.float32))
    assert len(tiles) == 3
    for nest, kernel in tiles:
        assert nest.variables[-1].extent == lanes and len({store.offset for store in nest.stores}) == 7
        assert {ix.stride(load.index, nest.variables[-1]) for load in nest.loads} <= {0, 1}
        assert kernel.rows >= 8


@pytest.mark.parametrize("layout", [np.positive, channels_last])
def test_bias_and_activation_fuse(layout):
    def layer(x, w, bias):
        y = nn.relu(nn.conv(layout(x), w, bias, padding=1, groups=32))
        return nn.conv(y, normal(16, 32, 1, 1)) if layout is channels_last else y

    ((nest, kernel),) = tiles_of(layer, normal(2, 32, 28, 28), normal(32, 1, 3, 3), normal(32))
    assert nest.stores[0].buffer in kernel.private
