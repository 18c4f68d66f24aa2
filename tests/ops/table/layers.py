"""Pooling, normalization, sampling, attention and patches."""

import numpy as np

import tracegrad as tg
from tests.nn import naive_layers as naive
from tests.ops.table.entries import entry, ints, real, reseed
from tracegrad import nn

reseed()

OVERLAPPING = {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 0)), "ceil_mode": True}
MODES = ("max", "l2", "average_exc_pad")
entry(
    "nn.pool",
    lambda x: [*(nn.pool(x, **OVERLAPPING, mode=mode) for mode in MODES), nn.pool_argmax(x, **OVERLAPPING)],
    real(2, 6, 5),
    reference=lambda x: [naive.pool(x, **OVERLAPPING, mode=mode) for mode in (*MODES, "argmax")],
)
entry(
    "nn.batch_norm",
    nn.batch_norm,
    *(real(3, 2, 4), real(2), real(2)),
    reference=lambda x, *rest: (naive.batch_norm(x, *rest, (0, 2), 1e-5), (x.mean((0, 2)), x.var((0, 2), ddof=1))),
)
entry(
    "nn.local_response_norm",
    lambda x: nn.local_response_norm(x, 3, alpha=0.5),
    real(2, 5, 3),
    reference=lambda x: naive.local_response_norm(x, 3, 0.5, 0.75, 1),
)
entry(
    "nn.spatial_transform",
    nn.spatial_transform,
    *(real(2, 2, 3, 4), 0.7 * real(2, 2, 3)),
    reference=lambda x, theta: naive.grid_sample(x, naive.affine_grid(theta, x.shape[2:])),
)
HIDDEN = np.array([[-np.inf, 0, 0, 0], [0, 1, 0, 0], [0, -np.inf, 2, 0]])
entry(
    "nn.attention",
    lambda q, k, v: nn.attention(q, k, v, HIDDEN, causal=True),
    *(real(2, 4, 3, 2), real(2, 2, 4, 2), real(2, 2, 4, 3)),
    reference=lambda q, k, v: naive.attention(q, k, v, HIDDEN, causal=True),
)
KEY = np.array([5, 0], np.uint64)
entry(
    "nn.embedding and nn.dropout",
    lambda table, ids: nn.dropout(KEY, nn.embedding(table, ids), 0.25),
    *(real(4, 3), ints(2, 3, low=0, high=4)),
    reference=lambda table, ids: table[ids] * (tg.random.uniform(KEY, (2, 3, 3), np.float32) >= 0.25) / 0.75,
)
entry(
    "nn.extract_patches and nn.combine_patches",
    lambda x: nn.combine_patches(
        np.sin(nn.extract_patches(x, (2, 3), (1, 2), padding=1)), x.shape[1:], (1, 2), padding=1
    ),
    real(2, 3, 5),
    reference=lambda x: np.sin(x) * [2, 4, 2, 4, 2],
)
