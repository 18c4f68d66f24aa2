"""The gradients of `tg.nn`'s layers in our own kernels. Their values are in the table of operations."""

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import assert_like_cpu
from tests.gpu.comparing import assert_on_gpu, normal, on_gpu
from tracegrad import nn

pytestmark = on_gpu
KEY, IDS = tg.random.key(0), np.array([[0, 1], [1, 1]])
LAYERS = {
    "max pooling": lambda x: nn.pool(np.maximum(x, 0.5), 3, 2, padding=1, ceil_mode=True),
    "average pooling": lambda x: nn.pool(x, (2, 3, 3), 1, padding=1, mode="average_exc_pad"),
    "batch_norm": lambda x: nn.batch_norm(x, x[0, :, 0, 0], None)[0],
    "local_response_norm": lambda x: nn.local_response_norm(x, 3, alpha=1),
    "spatial_transform": lambda x: nn.spatial_transform(x, x[:, 0, :2, :3] / 2),
    "dropout and embedding": lambda x: nn.dropout(KEY, nn.embedding(x, IDS, padding_idx=0), 0.3),
    "attention": lambda x: nn.attention(x, x[:, :2], x[:, 2:], x[0, 0, :, :5] > 0, causal=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name):
    assert_like_cpu(tg.grad(lambda x: np.sin(LAYERS[name](x)).sum()), normal(2, 4, 5, 6))


def test_device_arrays_stay_on_the_device_without_jit():
    x = normal(2, 4, 5, 6)
    for name in ("average pooling", "dropout and embedding"):
        assert_on_gpu(LAYERS[name](tg.device_put(x)), LAYERS[name](x))
