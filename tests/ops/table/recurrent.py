"""Recurrent layers."""

from functools import partial

import numpy as np

from tests.nn.naive_recurrent import layers, naive
from tests.ops.table.entries import entry, real, reseed

reseed()


def padded_lstm(run, x, w, u, b, h):
    params = [[{"weight_ih": w[k], "weight_hh": u[k], "bias_ih": b[k]} for k in range(2)]]
    return run("lstm", params, x, [h, h / 2], lengths=np.array([3, 2]))


def gru_that_skips(run, x, u, b):
    return run("gru", [[{"weight_hh": u, "bias_hh": b}]], x)


for function, *args in [
    (padded_lstm, real(3, 2, 3), real(2, 8, 3), real(2, 8, 2), real(2, 8), real(2, 2, 2)),
    (gru_that_skips, real(3, 2, 2), real(6, 2), real(6)),
]:
    entry(function.__name__.replace("_", " "), partial(function, layers), *args, reference=partial(function, naive))
