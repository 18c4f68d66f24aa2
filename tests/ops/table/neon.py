"""What neon had. Straight-through gradients are not those of finite differences, so tests/nn has them."""

import numpy as np

import tracegrad as tg
from tests.ops.table.entries import entry, ints, positive, real, reseed

reseed()


def pieces(x):
    half = abs(x) / 2
    line = 0.935409070603099 + 0.0458812946797165 * (half - 1.7)
    return (np.sign(x) * np.select([half < 1.7, half < 3], [1.5 * half / (1 + half), line], 0.99505475368673) + 1) / 2


entry("sig2", tg.nn.sig2, np.array([-3, -0.4, 0, 0.2, 5]), reference=lambda x: 1 / (1 + 2**-x))
entry("tanh2", tg.nn.tanh2, real(2, 3), reference=lambda x: (4**x - 1) / (4**x + 1))
entry("safelog", tg.nn.safelog, positive(5) * [1, -1, 1, -1, 1], reference=lambda x: np.log(x.clip(np.exp(-50))))
entry("ultra_fast_sigmoid", tg.nn.ultra_fast_sigmoid, np.array([-7, -4, -1, 0.3, 3, 5, 6.5]), reference=pieces)
entry(
    "roi_pool",
    lambda x: tg.nn.roi_pool(x, [[1, 1, 0, 3, 3], [0, 0, 0, 9, 3]], (2, 1)),
    real(2, 3, 4, 5),
    reference=lambda x: np.stack([part.reshape(3, 2, 1, -1).max(-1) for part in (x[1, :, :, 1:4], x[0])]),
)
entry(
    "xnor_matmul",
    tg.nn.xnor_matmul,
    *(ints(3, 37), ints(37, 2)),
    reference=lambda a, b: np.where(a >= 0, 1.0, -1) @ np.where(b >= 0, 1.0, -1),
)
entry(
    "exponent_histogram",
    lambda x: tg.nn.exponent_histogram(x, 4, -2),
    real(3, 5),
    reference=lambda x: np.bincount((np.rint(np.log2(abs(x))) + 2).clip(0, 3).astype(int).ravel(), minlength=4),
)
