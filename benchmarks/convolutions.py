"""Single float32 convolutions: the time of a call, and how many times faster each `algo` is than PyTorch.

    python convolutions.py [word in a layer's name ...]

PyTorch has the better of its two layouts, and is given its arrays in that one. tracegrad takes and returns NCHW. The
last column is the default's speed against scipy.signal. A result counts only if it agrees with PyTorch's.
"""

from __future__ import annotations

import math
import sys
import time
import timeit
from typing import NamedTuple

import numpy as np
import scipy.signal
import torch
from run import PAUSE_SECONDS, disagreement
from table import duration
from workloads import Data, f32

import tracegrad as tg

ROUNDS, BURST_SECONDS = 3, 0.05
ALGOS = (None, "direct", "winograd", "fft")


class Layer(NamedTuple):
    images: tuple[int, ...]
    filters: int
    window: int
    stride: int = 1
    groups: int = 1
    between: int = 0  # the channels outside a pair of 1x1 layers around it, if it has those

    @property
    def is_large(self) -> bool:
        return self.window ** (len(self.images) - 2) >= 49 and self.stride == 1

    def suits(self, algo: str | None) -> bool:
        if algo == "winograd":
            is_plain = (len(self.images), self.window, self.stride, self.groups) == (4, 3, 1, 1)
            return is_plain and min(self.images[1], self.filters) >= 16
        return algo != "fft" or self.is_large


LAYERS = {
    "3x3, 64 channels of 56": Layer((8, 64, 56, 56), 64, 3),
    "3x3, 256 channels of 14": Layer((8, 256, 14, 14), 256, 3),
    "3x3, one image, 512 channels of 7": Layer((1, 512, 7, 7), 512, 3),
    "3x3, stride 2": Layer((8, 64, 56, 56), 128, 3, 2),
    "1x1, 256 to 64": Layer((8, 256, 28, 28), 64, 1),
    "7x7, stride 2, colour": Layer((8, 3, 224, 224), 64, 7, 2),
    "3x3x3": Layer((2, 16, 16, 32, 32), 32, 3),
    "5 taps, 128 channels": Layer((8, 128, 512), 128, 5),
    "depthwise 3x3 of 112": Layer((4, 32, 112, 112), 32, 3, 1, 32),
    "depthwise 3x3 of 14": Layer((8, 384, 14, 14), 384, 3, 1, 384),
    "depthwise 3x3, stride 2": Layer((4, 96, 56, 56), 96, 3, 2, 96),
    "depthwise 5x5 of 28": Layer((8, 120, 28, 28), 120, 5, 1, 120),
    "depthwise 7x7 of 56": Layer((4, 96, 56, 56), 96, 7, 1, 96),
    "depthwise 7x7 of 7": Layer((8, 768, 7, 7), 768, 7, 1, 768),
    "depthwise, multiplier 2": Layer((8, 64, 28, 28), 128, 3, 1, 64),
    "depthwise, 4 taps": Layer((4, 512, 512), 512, 4, 1, 512),
    "depthwise, 31 taps": Layer((4, 256, 400), 256, 31, 1, 256),
    "block, depthwise 3x3": Layer((4, 144, 56, 56), 144, 3, 1, 144, between=24),
    "block, depthwise 5x5, stride 2": Layer((8, 672, 14, 14), 672, 5, 2, 672, between=112),
    "block, depthwise 7x7": Layer((8, 384, 14, 14), 384, 7, 1, 384, between=96),
    "block, groups of 4": Layer((4, 128, 56, 56), 128, 3, 1, 32, between=64),
    "groups of 4": Layer((4, 128, 56, 56), 128, 3, 1, 32),
    "last layer, 2 filters": Layer((4, 64, 64, 64), 2, 3),
    "image, 3x3": Layer((1, 1, 512, 512), 1, 3),
    "image, 15x15": Layer((1, 1, 512, 512), 1, 15),
    "large, image 31x31": Layer((1, 1, 256, 256), 1, 31),
    "large, 9x9, 32 channels": Layer((8, 32, 32, 32), 32, 9),
    "large, 9x9x9": Layer((1, 1, 48, 48, 48), 1, 9),
    "large, 1001 taps": Layer((1, 1, 100_000), 1, 1001),
    "large, depthwise 513 taps": Layer((4, 64, 1024), 64, 513, 1, 64),
    "large, 129 taps, 16 channels": Layer((4, 16, 8000), 16, 129),
}


def arrays_for(layer: Layer) -> list[np.ndarray]:
    (count, channels, *space), data = layer.images, Data(1)
    shapes = [(layer.filters, channels // layer.groups, *[layer.window] * len(space))]
    if layer.between:
        shapes += [(*sides, *[1] * len(space)) for sides in [(channels, layer.between), (layer.between, layer.filters)]]
    weights = (data.normal(f32, *shape, std=math.prod(shape[1:]) ** -0.5) for shape in shapes)
    return [data.normal(f32, count, layer.between or channels, *space), *weights]


def apply(layer: Layer, conv, relu, x, w, *outer, **options):
    options |= {"stride": layer.stride, "padding": layer.window // 2, "groups": layer.groups}
    return conv(relu(conv(relu(conv(x, outer[0])), w, **options)), outer[1]) if outer else conv(x, w, **options)


def in_tracegrad(layer: Layer, algo: str | None, arrays: list[np.ndarray], cotangent: np.ndarray | None):
    def forward(*arrays):
        return apply(layer, tg.nn.conv, tg.nn.relu, *arrays, algo=algo)

    def step(arrays, cotangent):
        if cotangent is None:
            return [forward(*arrays)]
        y, pullback = tg.vjp(forward, *arrays)
        return [y, *pullback(cotangent)]

    jitted = tg.jit(step)
    return lambda: jitted(arrays, cotangent)


def in_torch(layer: Layer, layout, arrays: list[np.ndarray], cotangent: np.ndarray | None):
    def put(array):
        return torch.tensor(array).contiguous(memory_format=layout)

    conv = getattr(torch.nn.functional, f"conv{len(layer.images) - 2}d")
    tensors = [put(array).requires_grad_(cotangent is not None) for array in arrays]
    slopes = None if cotangent is None else put(cotangent)

    def step():
        y = apply(layer, conv, torch.relu_, *tensors)
        return [y] if slopes is None else [y.detach(), *torch.autograd.grad(y, tensors, slopes)]

    return step


def in_scipy(x: np.ndarray, w: np.ndarray):
    axes = tuple(range(2, x.ndim))
    flipped = np.flip(w, axes).swapaxes(0, 1)
    return [lambda f=f: [f(x, flipped, "same", axes)] for f in (scipy.signal.oaconvolve, scipy.signal.fftconvolve)]


def seconds(calls: dict) -> dict:
    """They take turns, with a pause for each library's threads to fall asleep."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            once = timeit.timeit(call, number=1)
            best[name] = min([best[name], once, *timeit.repeat(call, number=1, repeat=int(BURST_SECONDS / once))])
    return best


def report(name: str, layer: Layer, with_gradients: bool) -> None:
    arrays, rank = arrays_for(layer), len(layer.images) - 2
    layouts = [torch.contiguous_format, *[[], [torch.channels_last], [torch.channels_last_3d]][rank - 1]]
    shape = in_torch(layer, layouts[0], arrays, None)()[0].shape
    cotangent = Data(1).normal(f32, *shape) if with_gradients else None
    calls = {("torch", layout): in_torch(layer, layout, arrays, cotangent) for layout in layouts}
    calls |= {("ours", algo): in_tracegrad(layer, algo, arrays, cotangent) for algo in ALGOS if layer.suits(algo)}
    if layer.is_large and layer.groups == layer.filters == arrays[0].shape[1] and not with_gradients:
        calls |= {("scipy", i): call for i, call in enumerate(in_scipy(*arrays))}
    reference, *others = ([np.asarray(x) for x in call()] for call in calls.values())
    for key, results in zip(list(calls)[1:], others, strict=True):
        if problem := disagreement(results, reference):
            sys.exit(f"{name}: {key} gives {problem}")
    times = seconds(calls)
    peer, scipys = (min((t for key, t in times.items() if key[0] == who), default=0) for who in ("torch", "scipy"))
    ratios = [*(peer / times.get(("ours", algo), math.inf) for algo in ALGOS), scipys / times["ours", None]]
    cells = [name, "both" if with_gradients else "forward", duration(times["ours", None])]
    print("|", " | ".join([*cells, *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios)]), "|", flush=True)


def main(words: list[str]) -> None:
    print("| Layer | Passes | Time | Default | Direct | Winograd | FFT | Against SciPy |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, layer in LAYERS.items():
        for with_gradients in (False, True) if not words or any(word in name for word in words) else ():
            report(name, layer, with_gradients)


if __name__ == "__main__":
    main(sys.argv[1:])
