"""One layer for each kind of operation that cuDNN does, for `gpu.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# Each takes `tg.nn`, images, filters, affine maps, and the weights of an LSTM.
LAYERS: dict[str, Callable[..., Any]] = {
    "convolution": lambda nn, x, w, theta, cells: nn.conv(x, w, padding=1),
    "convolution, timed": lambda nn, x, w, theta, cells: nn.conv(x, w, stride=2, algo="time_once"),
    "average pooling": lambda nn, x, w, theta, cells: nn.pool(x, 3, 2, mode="average_inc_pad"),
    "max pooling": lambda nn, x, w, theta, cells: nn.pool(x, 2),
    "softmax": lambda nn, x, w, theta, cells: nn.softmax(x, 1),
    "batch norm": lambda nn, x, w, theta, cells: nn.batch_norm(x, w[:, 0, 0, 0], w[:, 0, 0, 1])[0],
    "batch norm, inference": lambda nn, x, w, theta, cells: nn.batch_norm(x, 2, 1, (0.5, 2.0), training=False)[0],
    "local response": lambda nn, x, w, theta, cells: nn.local_response_norm(x, 5, alpha=0.1),
    "spatial transform": lambda nn, x, w, theta, cells: nn.spatial_transform(x, theta),
    "LSTM": lambda nn, x, w, theta, cells: nn.lstm(cells, x[..., 0].transpose(2, 0, 1))[0],
}


def with_gradients(layer: str, size: int) -> tuple[Callable[..., Any], Any]:
    """A function, and its arguments on the GPU. At `size` 8 the images are (16, 32, 40, 40)."""
    import tracegrad as tg

    rng, batch, channels = np.random.default_rng(0), 2 * size, 4 * size
    shapes = (batch, channels, 5 * size, 5 * size), (channels, channels, 3, 3), (batch, 2, 3)
    x, w, theta = (rng.standard_normal(shape, np.float32) for shape in shapes)
    cells = tg.nn.init_recurrent(tg.random.key(0), "lstm", channels, 8 * size, dtype=np.float32)

    def function(*args: Any) -> Any:
        y, pull_back = tg.vjp(lambda *args: LAYERS[layer](tg.nn, *args), *args)
        return y, *tg.tree.leaves(pull_back(np.cos(3 * y)))

    return function, tg.device_put((x, w / (3 * channels**0.5), theta / 2, cells), "cuda")
