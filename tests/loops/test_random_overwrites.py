"""Random steps whose results may take their arguments' memory: as a loop's body, on donated arrays, and on variables.

The general fuzzer seldom reads an old array after its successor has begun. Values are whole, so results are exact.
"""

import random

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.plain import cond, fori_loop

SHAPES = [(600, 2), (400, 3), (300, 4), (24, 24), (40, 17), (200, 200), (600, 1)]
PLACES = [
    *("0", "i", "-1", "1:3", "1:", "::2", "::-1", ":, 0", ":, -1", ":, ::-1", "i, 0", "::-1, 0"),
    *("picks", "picks[i]", "picks, 0", "np.arange(n)", "np.array([1, 0, 1])"),
]
ARRAYS = [
    *["{x}.copy()"] * 4,
    *("{x} * 2", "{x} - {y}", "{x} - {y}[0]", "{x} + {y}[:, :1]", "{x} + {y}.sum(0)", "np.where({x} > 2, {x}, {y})"),
    *(
        "{x} + {y}.max(1, keepdims=True)",
        "{x}[::-1] + 0",
        "{x}[:, ::-1] + 0",
        "{x}[:, ::-1] - {y}",
        "{x}[np.arange(n) // 2]",
    ),
    *("np.roll({x}, 1, 0)", "np.roll({x}, 1, 1)", "np.roll({x}, n // 2, 0)", "np.roll({x}, m // 2, 1) + {y}"),
    *("np.cumsum({x}, 0)", "np.cumsum({x}, 1)", "np.sort({x}, 1)", "{x} @ matrix", "{x} @ matrix + {y}"),
    *(
        "{x}.T.reshape(n, m) + 0",
        "{x}.reshape(-1, 2)[:, ::-1].reshape(n, m) + 0",
        "np.pad({x}[1:-1], ((1, 1), (0, 0)))",
    ),
    "np.concatenate([{x}[1:], {y}[:1]])",
    "np.concatenate([{x}[: n // 2] + {y}[n // 2 :], {x}[: n // 2] - {y}[n // 2 :]])",
    "np.stack([{x}[:, k] + {y}[:, k - 1] for k in range(m)], 1) if m < 5 else {x} + 1",
    "np.stack([{x}[::2] + {y}[1::2], {x}[::2] - {y}[1::2]], 1).reshape(n, m)",
    "cond(i == 1, lambda: {x} + 1, lambda: {y}.copy())",
    "fori_loop(0, i + 1, lambda j, z: z + {y}[j], {x})",
]
VALUES = [
    "{x}[{at}] + 0",
    "{x}[{at}] + 0",
    "{x}[{at}] * 2 - {y}[{at}]",
    "{x}[::-1][{at}] + 0",
    "{x}[0, 0] + 0",
    "{x}.max()",
]
WRITES = [*["{new}[{at}] = {value}"] * 3, "{new}[{at}] += {value}", "np.add.at({new}, picks, {x}[picks])"]


def random_step(rng):
    names, lines = ["a", "b"], []

    def filled(templates, **more):
        x, y = rng.choices([*names, "a", names[-1]], k=2)
        return rng.choice(templates).format(x=x, y=y, **more)

    for new in "cde"[: rng.randint(1, 3)]:
        lines.append(f"{new} = {filled(ARRAYS)}")
        names.append(new)
        for at in rng.choices(PLACES, k=rng.choice([0, 0, 1, 1, 2])):
            lines.append(filled(WRITES, new=new, at=at, value=filled(VALUES, at=at)))
    lines.append(f"return {names[-1]}, {rng.choice(names[:-1])}, {filled(['{x}.sum(0)', '{x}[1] + 0', '{x} + 0'])}")
    return "\n    ".join(["def step(i, a, b, picks, matrix):", "n, m = a.shape", *lines])


def repeated(step, a, b, *fixed):
    seen = []
    for i in range(3):
        a, b, y = step(i, a, b, *fixed)
        seen.append(np.array(y))
    return a, b, np.stack(seen)


def in_a_loop(step, device, a, b, *fixed):
    def scanned(a, b, *fixed):
        def body(carry, i):
            a, b, y = step(i, *carry, *fixed)
            return (a, b), y

        (a, b), ys = tg.scan(body, (a, b), np.arange(3))
        return a, b, ys

    return tg.jit(scanned, device=device)(a, b, *fixed)


def on_donated_arrays(step, device, a, b, *fixed):
    return repeated(tg.jit(step, donate_argnums=(1, 2), device=device), a.copy(), b.copy(), *fixed)


def on_variables(step, device, a, b, *fixed):
    @tg.jit(device=device)
    def update(i, *fixed):
        new_a, new_b, y = step(i, a.get_value(), b.get_value(), *fixed)
        tg.update({a: new_a, b: new_b})
        return y

    a, b = tg.shared(a, device=device), tg.shared(b, device=device)
    seen = [np.array(update(i, *fixed)) for i in range(3)]
    return a.get_value(), b.get_value(), np.stack(seen)


def check(seed, device):
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    source, (n, m) = random_step(rng), rng.choice(SHAPES)
    plain = {"np": np, "cond": cond, "fori_loop": fori_loop}
    traced = {"np": tg.numpy, "cond": tg.cond, "fori_loop": tg.fori_loop}
    for names in (plain, traced):
        exec(source, names)
    arguments = *draws.integers(0, 5, (2, n, m)).astype(rng.choice([int, float])), draws.integers(0, 6, 20)
    arguments += (np.eye(m, dtype=arguments[0].dtype)[draws.permutation(m)],)
    expected = repeated(plain["step"], *arguments)
    if max(abs(x).max() for x in expected) > 1e13:  # sums of such floats would round
        return check(seed + 10**6, device)
    found = rng.choice([in_a_loop, in_a_loop, on_donated_arrays, on_variables])(traced["step"], device, *arguments)
    for x, y in zip(found, expected, strict=True):
        assert np.array_equal(np.asarray(x), y), source


@pytest.mark.parametrize("seed", range(60))
def test_on_the_cpu(seed):
    check(seed, "cpu")


@pytest.mark.filterwarnings("ignore:this computes float64")
@pytest.mark.parametrize("seed", range(60, 70))
def test_on_a_gpu(gpu, seed):
    check(seed, "cuda")
