"""Convolutions as our own kernels, in all three directions, against loops over the taps."""

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import ARCHITECTURES, assert_assembles, assert_like_cpu, assert_near, on_gpu
from tests.gpu.comparing import normal
from tests.gpu.test_kernels import ptx_of, steps_of
from tracegrad import nn
from tracegrad.codegen_ptx.contraction import kernel, tiling
from tracegrad.codegen_ptx.schedule import apart, together

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:this computes float64")]


def by_taps(x, w, slope, stride=1, padding=0, dilation=1, groups=1):
    """The result, and the gradients of its product with `slope`."""
    dtype, rank, (count, per_group) = x.dtype, x.ndim - 2, w.shape[:2]
    x, w, slope = (z.astype(float) for z in (x, w, slope))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank)
    y, dx, dw = np.zeros_like(slope), np.zeros_like(padded), np.zeros_like(w)
    for k, c, *tap in np.ndindex(w.shape):
        seen = (slice(t * dilation, t * dilation + n * stride, stride) for t, n in zip(tap, y.shape[2:], strict=True))
        pixels = (slice(None), k // (count // groups) * per_group + c, *seen)
        y[:, k] += padded[pixels] * w[k, c, *tap]
        dx[pixels] += slope[:, k] * w[k, c, *tap]
        dw[k, c, *tap] = (padded[pixels] * slope[:, k]).sum()
    return [z.astype(dtype) for z in (y, dx[..., *(slice(padding, padding + n) for n in x.shape[2:])], dw)]


def directions(channels_last=False, **options):
    def function(x, w, slope):
        if channels_last:
            x, slope = np.moveaxis(x, -1, 1), np.moveaxis(slope, -1, 1)
        gradients = tg.grad(lambda x, w: (nn.conv(x, w, **options) * slope).sum(), argnums=(0, 1))(x, w)
        return [nn.conv(x, w, **options), *gradients]

    return function


def arrays(images, filters, dtype="float32", stride=1, padding=0, dilation=1, groups=1):
    sides = zip(images[2:], filters[2:], strict=True)
    space = [(n + 2 * padding - (k - 1) * dilation - 1) // stride + 1 for n, k in sides]
    return [normal(*shape, dtype=dtype) for shape in (images, filters, (images[0], filters[0], *space))]


def check(images, filters, dtype="float32", channels_last=False, **options):
    x, w, slope = arrays(images, filters, dtype, **options)
    expected = by_taps(x, w, slope, **options)
    if channels_last:
        x, slope = (np.ascontiguousarray(np.moveaxis(z, 1, -1)) for z in (x, slope))
    assert_near(on_gpu(directions(channels_last, **options))(x, w, slope), expected)


def kernels(function, *args):
    return [step.name.rstrip("0123456789") for step in steps_of(function, *args)]


CASES = {
    "rank 1": ((3, 5, 23), (7, 5, 4), {"stride": 3, "padding": 2}),
    "rank 2": ((2, 3, 9, 8), (5, 3, 3, 2), {"padding": 1, "dilation": 2}),
    "rank 3": ((2, 3, 4, 5, 4), (4, 3, 2, 3, 2), {"stride": 2, "padding": 1}),
    "groups": ((2, 12, 6, 5), (9, 4, 3, 3), {"groups": 3}),
    "vectors across rows": ((2, 8, 4, 6), (12, 8, 1, 1), {}),
    "vectors along channels": ((2, 8, 6, 6), (16, 4, 3, 3), {"groups": 2, "channels_last": True, "padding": 1}),
    "one row": ((1, 3, 3, 3), (4, 3, 3, 3), {}),
    "one term": ((1, 1, 1), (3, 1, 1), {}),
    "depth in parts": ((3, 3, 14, 13), (4, 3, 2, 2), {}),
    "packed filters": ((4, 8, 11, 11), (4, 8, 3, 3), {"channels_last": True}),
    "depthwise": ((2, 5, 7, 6), (10, 1, 3, 3), {"groups": 5, "stride": 2, "padding": 1}),
    "one filter": ((2, 7, 6, 6), (1, 7, 3, 3), {}),
    "float64": ((2, 4, 7, 6), (6, 4, 3, 2), {"dtype": "float64", "channels_last": True}),
    "float16": ((2, 4, 9), (4, 4, 3), {"dtype": "float16", "padding": 1}),
    "bfloat16": ((2, 4, 9), (4, 4, 3), {"dtype": ml_dtypes.bfloat16}),
    "no images": ((0, 3, 5, 5), (4, 3, 2, 2), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_three_directions(name):
    images, filters, options = CASES[name]
    check(images, filters, **options)


@pytest.mark.parametrize("index", range(len(tiling.TILES)))
def test_each_tile_overhangs_in_every_direction(index, monkeypatch):
    tile = tiling.TILES[index]
    dtype = "float64" if index % 2 and tile in tiling.fitting(8) else "float32"
    monkeypatch.setattr(tiling, "TILES", [tile])
    x, w, slope = arrays((1, 7, tile.rows + 5), (tile.columns + 2 + index % 3, 7, 3), dtype)
    assert_near(on_gpu(nn.conv)(x, w), by_taps(x, w, slope)[0])


@pytest.mark.parametrize(("arch", "dtype"), [*((arch, "float32") for arch in ARCHITECTURES), ("sm_90", "float64")])
def test_a_large_layer_spills_nothing(arch, dtype):
    x, w = np.zeros((32, 64, 28, 28), dtype), np.zeros((128, 64, 3, 3), dtype)
    layer = tg.value_and_grad(lambda x, w: np.tanh(nn.conv(x, w, padding=1)).sum(), argnums=(0, 1))
    assert not any(usage.spills or usage.stack_bytes for usage in assert_assembles(layer, x, w, arch=arch).values())


def test_run_time_sizes(monkeypatch):
    monkeypatch.setattr(tiling, "_MOST_PARTS", 4)
    options = {"stride": 2, "padding": 1}
    function = on_gpu(directions(**options), dynamic={"x": (0, 2, 3), "slope": (0, 2, 3)})
    for images in [(2, 3, 9, 8), (1, 3, 2, 5), (0, 3, 4, 4)]:
        given = arrays(images, (4, 3, 3, 3), **options)
        assert_near(function(*given), by_taps(*given, **options))


def test_a_block_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(kernel, "MOST_LOOPING_BLOCKS", 2)
    check((3, 6, 9, 9), (6, 3, 2, 2), groups=2)


def test_terms_past_the_end_spread_no_infinity():
    x, w = np.ones((1, 3, 5), np.float32), np.ones((3, 3, 3), np.float32)
    x[0, -1, -1] = w[-1, -1, -1] = np.inf
    np.testing.assert_array_equal(on_gpu(nn.conv)(x, w), [[[9, 9, np.inf], [9, 9, np.inf], [np.inf] * 3]])


def activated(x, w, bias):
    y = np.moveaxis(nn.conv(x, w, bias), 1, -1)
    return np.maximum(y, 0), y > 0


@pytest.mark.parametrize("filters", [8, 5])
def test_elementwise_work_is_done_by_the_same_kernel(filters):
    args = normal(2, 3, 7, 7), normal(filters, 3, 3, 3), normal(filters)
    assert kernels(activated, *args) == ["contraction"]
    assert_like_cpu(activated, *args)


def test_the_same_kernel_gives_the_images_back_channels_first():
    def function(x, w, bias, skipped):
        return np.tanh(nn.conv(x, w, bias)) + skipped

    args = normal(2, 3, 7, 7), normal(8, 3, 3, 3), normal(8), normal(2, 8, 5, 5)
    assert kernels(function, *args) == ["contraction"]
    assert_like_cpu(function, *args)


def test_images_are_turned_by_tiles_after_a_depth_in_parts():
    usage = assert_assembles(nn.conv, normal(1, 64, 9, 9), normal(32, 64, 3, 3))
    assert usage[steps_of(nn.conv, normal(1, 64, 9, 9), normal(32, 64, 3, 3))[-1].name].shared_bytes > 32 * 32 * 4


def test_a_result_that_is_needed_later_is_stored_too():
    def function(x, w):
        y = np.moveaxis(nn.conv(x, w), 1, -1)
        return y, np.tanh(y), np.moveaxis(np.tanh(y), -1, 1), y[:, ::-1] * y.sum((0, 1))

    assert_like_cpu(function, normal(2, 3, 9), normal(8, 3, 3))


def test_a_long_depth_is_cut_up_and_added_with_no_atomics():
    args = normal(1, 40, 5, 5), normal(8, 40, 3, 3), normal(8)
    assert kernels(activated, *args) == ["contraction", "kernel", "kernel"]
    assert "atom." not in ptx_of(activated, *args)
    assert_like_cpu(activated, *args)


def test_only_scattered_filters_are_packed():
    def function(x, w):
        return np.moveaxis(nn.conv(np.moveaxis(x, -1, 1), w), 1, -1)

    assert kernels(function, normal(4, 11, 11, 8), normal(4, 8, 3, 3)) == ["kernel", "contraction"]
    assert kernels(function, normal(4, 11, 11, 8), normal(4, 8, 1, 1)) == ["contraction"]


def test_a_thread_sums_a_whole_window_where_filters_are_few(monkeypatch):
    for module in (apart, together):
        monkeypatch.setattr(module, "FULL_GPU", 128)
    assert "shfl" not in ptx_of(nn.conv, normal(2, 3, 8, 20), normal(1, 3, 5, 5))
    check((2, 3, 8, 20), (1, 3, 5, 5))


def test_offsets_are_64_bit_only_where_needed():
    def function(x, w):
        return nn.conv(x, w)[0].T

    images = (np.broadcast_to(np.float32(0), (1, 3, n)) for n in (2**20, 2**30))
    small, huge = (ptx_of(function, x, normal(4, 3, 2)) for x in images)
    assert ".s64 \t%p" not in small and ".s64 \t%p" in huge


def test_in_a_loop_over_rows_that_are_not_aligned():
    def function(x, ws):
        def step(h, w):
            h = np.tanh(nn.conv(h, w, padding=1))
            return h, np.moveaxis(nn.conv(h[:, :, :3], w), 1, -1)

        return tg.scan(step, x, ws)

    assert_like_cpu(function, normal(1, 3, 5), normal(3, 3, 3, 3))


def test_the_gradient_of_a_small_net():
    def loss(params, x):
        w1, b1, w2, dense = params
        h = nn.pool(np.tanh(nn.conv(x, w1, b1, padding=1)), 2)
        h = np.tanh(nn.conv(h, w2, stride=2))
        return (nn.log_softmax(h.reshape(len(x), -1) @ dense)[:, 0]).mean()

    params = [normal(*shape) / 3 for shape in [(4, 3, 3, 3), (4,), (6, 4, 2, 2), (24, 5)]]
    assert_like_cpu(tg.value_and_grad(loss), params, normal(3, 3, 8, 8))
