"""Runs the spellings in docs/neon.md, and checks those that differ from neon's call against its definition."""

import re
from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import normal

TABLES = (Path(__file__).parents[2] / "docs/neon.md").read_text().partition("## Detection")[0]
ROWS = dict(row for row in re.findall(r"^\| (.*) \| (.*) \|$", TABLES, re.MULTILINE) if row[0] != "neon")

x, old, e = normal(3, 2, 4, 6, 6)
w, u, ff, gamma, bias = normal(4, 4, 3, 3), normal(4, 4), normal(5, 2, 4), normal(4, seed=1), normal(4)
a, b, c, bs, ids = normal(6, 5), normal(5, 4), normal(6, 4), normal(3, 5, 4), np.array([1, 0, 3, 1, 0, 2])
running, key = (normal(4, seed=2), np.full(4, 2.0)), tg.random.key(0)
alpha, beta, slope, ascale, bpower, rho, keep = 0.7, 0.2, 0.1, 0.3, 0.75, 0.8, 0.6
NAMES = "x old e w u ff gamma bias a b c bs ids running key alpha beta slope ascale bpower rho keep"
ARGUMENTS = {name: globals()[name] for name in NAMES.split()}


def channels(vector):
    return vector[:, None, None]


def shifted(images, i, j):
    return np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])[..., i : i + 6, j : j + 6]


def unrolled(steps, bias):
    h = np.zeros((2, 4))
    return np.array([h := np.tanh(h @ u.T + step + bias) for step in steps])


def normalized(mean, variance):
    return (x - channels(mean)) / np.sqrt(channels(variance) + 1e-5) * channels(gamma) + channels(bias)


def pairs(images):
    return images.reshape(2, 4, images.shape[2] // 2, 2, -1, 2)


TAPS, BATCH = list(np.ndindex(3, 3)), (x.mean((0, 2, 3)), x.var((0, 2, 3)))
FPROP = alpha * sum(np.einsum("nchw,oc->nohw", shifted(x, i, j), w[..., i, j]) for i, j in TAPS) + channels(bias)
BPROP = sum(np.einsum("nohw,oc->nchw", shifted(e, 2 - i, 2 - j), w[..., i, j]) for i, j in TAPS)
UPDATE = np.stack([np.einsum("nchw,nohw->oc", shifted(x, i, j), e) for i, j in TAPS], -1).reshape(w.shape)
NEAR = np.stack([(x[:, max(i - 1, 0) : i + 2] ** 2).sum(1) for i in range(4)], 1)
BORDERED = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
BOTH_WAYS = np.concatenate([unrolled(ff[:3], 0), unrolled(ff[2::-1], 0)[::-1]], -1)
DEFINITIONS = {
    "`fprop_conv`": np.maximum(FPROP, 0) + slope * np.minimum(FPROP, 0) + beta * old,
    "`bprop_conv`, with `brelu`": np.where(x > 0, BPROP, slope * BPROP),
    "`update_conv`": alpha * UPDATE + beta * w,
    "average pooling": np.nanmean(pairs(BORDERED), (3, 5)),
    "l2 pooling": np.sqrt((pairs(x) ** 2).sum((3, 5))),
    "maxout": np.maximum(x[:, ::2], x[:, 1::2]),
    "`lrn`": x * (1 + ascale / 3 * NEAR) ** -bpower,
    "`compound_fprop_bn`": (normalized(*BATCH), *(rho * np.array(running) + (1 - rho) * np.array(BATCH))),
    "for inference, with `relu` and `accumbeta`": np.maximum(normalized(*running), 0) + beta * old,
    "`compound_bprop_lut`": np.array([c[(ids == i) & (ids != 0)].sum(0) for i in range(6)]),
    "`rnn_unroll`": unrolled(ff, bias),
    "in reverse": unrolled(ff[::-1], bias)[::-1],
    "both ways, with `num_used_steps`": np.pad(BOTH_WAYS, [(0, 2), (0, 0), (0, 0)]),
    "`output_dim`": (4, 4),
}


def test_the_definitions_are_of_rows_in_the_page():
    assert set(DEFINITIONS) < set(ROWS)


@pytest.mark.parametrize("name", ROWS)
def test_a_spelling(name):
    expressions = re.findall("`(.*?)`", ROWS[name])
    function = eval(f"lambda {', '.join(ARGUMENTS)}: [{', '.join(expressions)}]", {"np": np, "tg": tg, "nn": tg.nn})
    want = DEFINITIONS[name] if name in DEFINITIONS else function(**ARGUMENTS)
    for ours, theirs in zip(*map(tg.tree.leaves, (tg.jit(function)(**ARGUMENTS), want)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12, strict=True)
