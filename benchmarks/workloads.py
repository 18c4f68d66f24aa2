"""The workloads. Each takes a library and a `Data`, and returns (function, arguments)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

f32, f64 = np.float32, np.float64


class Data:
    """Seeded inputs. `scale` stretches the sizes, to show that nothing is tuned to one shape."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.rng = np.random.default_rng(0)

    def size(self, n: int) -> int:
        return max(2, round(n * self.scale))

    def normal(self, dtype: type, *shape: int, std: float = 1.0) -> np.ndarray:
        return np.asarray(self.rng.normal(size=shape) * std, dtype)

    def one_hot(self, rows: int, classes: int) -> np.ndarray:
        return np.eye(classes, dtype=f32)[self.rng.integers(classes, size=rows)]


@dataclass(frozen=True)
class Workload:
    build: Callable[[Any, Data], tuple[Callable[..., Any], tuple[Any, ...]]]
    group: str
    peers: tuple[str, ...]
    within: float | None = None  # the most that any number may differ from the first peer's
    compiles_itself: bool = False  # if only a part of its function can be given to `jit`


WORKLOADS: dict[str, Workload] = {}


def workload(group: str, peers: str, **options: Any):
    def register(build):
        WORKLOADS[build.__name__] = Workload(build, group, tuple(peers.split()), **options)
        return build

    return register


def sgd_step(lib, loss):
    def step(params, *batch):
        value, grads = lib.value_and_grad(loss)(params, *batch)
        # A rate this large keeps a wrong gradient from hiding inside the tolerance.
        return value, tuple(p - 0.5 * g for p, g in zip(params, grads, strict=True))

    return step


@workload("small", "jax torch pytensor numba numpy")
def call(lib, d):
    """The cost of one call."""
    return (lambda x, y: 2.0 * x + y), (d.normal(f64, 8), d.normal(f64, 8))


@workload("small", "jax torch inductor pytensor")
def logistic(lib, d):
    """One training step of Theano's tutorial model."""
    xp, n, feats = lib.xp, d.size(400), d.size(784)

    def cost(params, x, y):
        w, b = params
        p = 1 / (1 + xp.exp(-(x @ w) - b))
        return (-y * xp.log(p) - (1 - y) * xp.log(1 - p)).mean() + 0.01 * (w**2).sum()

    params = (d.normal(f64, feats, std=0.03), d.normal(f64))
    return sgd_step(lib, cost), (params, d.normal(f64, n, feats), (d.normal(f64, n) > 0).astype(f64))


@workload("small", "jax torch inductor pytensor")
def hierarchical(lib, d):
    """Log density and gradient of a varying-intercept model: the inner loop of an MCMC sampler."""
    xp, n, groups = lib.xp, d.size(919), d.size(85)

    def logp(params, group, x, y):
        z, top = params
        intercept = top[0] + xp.exp(top[1]) * z
        residual = (y - intercept[group] - top[2] * x) * xp.exp(-top[3])
        return -0.5 * ((residual**2).sum() + (z**2).sum() + (top**2).sum()) - n * top[3]

    params = (d.normal(f64, groups), d.normal(f64, 4, std=0.3))
    return lib.value_and_grad(logp), (params, d.rng.integers(groups, size=n), d.normal(f64, n), d.normal(f64, n))


@workload("fused", "jax torch inductor pytensor numba numba_threads numpy")
def polynomial(lib, d):
    n = d.size(1_000_000)
    return (lambda a, b: a**2 + b**2 + 2 * a * b + b**10), (d.normal(f64, n), d.normal(f64, n))


@workload("fused", "jax torch inductor numpy")
def gelu(lib, d):
    xp = lib.xp

    def f(x):
        return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    return f, (d.normal(f32, d.size(2_000_000)),)


@workload("fused", "jax torch inductor pytensor")
def cross_entropy(lib, d):
    rows, classes = d.size(2048), d.size(1000)

    def loss(logits, target):
        return -(lib.log_softmax(logits) * target).sum() / rows

    return lib.value_and_grad(loss), (d.normal(f32, rows, classes), d.one_hot(rows, classes))


@workload("fused", "jax torch inductor")
def layer_norm(lib, d):
    rows, width = d.size(2048), d.size(768)

    def loss(params, target):
        return ((lib.layer_norm(*params) - target) ** 2).mean()

    params = (d.normal(f32, rows, width), d.normal(f32, width), d.normal(f32, width))
    return lib.value_and_grad(loss), (params, d.normal(f32, rows, width))


@workload("fused", "jax torch inductor pytensor")
def nbody(lib, d):
    """Pairwise energy and forces: the n x n x 3 intermediate need never exist."""
    xp, n = lib.xp, d.size(1024)

    def energy(pos, mass):
        r2 = ((pos[:, None, :] - pos[None, :, :]) ** 2).sum(-1)
        return -(mass[:, None] * mass[None, :] / xp.sqrt(r2 + 0.01)).sum()

    return lib.value_and_grad(energy), (d.normal(f64, n, 3), np.abs(d.normal(f64, n)))


@workload("dense", "jax torch numpy")
def matmul(lib, d):
    n = d.size(1024)
    return (lambda a, b: a @ b), (d.normal(f32, n, n), d.normal(f32, n, n))


def mlp_problem(lib, d, activation, batch, sizes):
    def loss(params, x, target):
        for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
            x = activation(x @ w + b)
        return -(lib.log_softmax(x @ params[-2] + params[-1]) * target).sum() / batch

    params: tuple[np.ndarray, ...] = ()
    for fan_in, fan_out in pairwise(sizes):
        params += (d.normal(f32, fan_in, fan_out, std=fan_in**-0.5), d.normal(f32, fan_out, std=0.1))
    return loss, (params, d.normal(f32, batch, sizes[0]), d.one_hot(batch, sizes[-1]))


@workload("dense", "jax torch inductor pytensor")
def mlp(lib, d):
    loss, args = mlp_problem(lib, d, lib.xp.tanh, d.size(60), (784, d.size(500), 10))
    return sgd_step(lib, loss), args


@workload("dense", "jax torch")
def hessian_vector(lib, d):
    loss, (params, x, target) = mlp_problem(lib, d, lib.xp.tanh, d.size(128), (d.size(256), 256, 256, 10))
    v = tuple(d.normal(f32, *p.shape) for p in params)
    return (lambda p, v, x, t: lib.rop(lambda q: lib.grad(loss)(q, x, t), p, v)), (params, v, x, target)


@workload("dense", "jax torch inductor")
def per_example(lib, d):
    """Squared norm of each example's gradient, as private training needs."""
    loss, args = mlp_problem(lib, d, lib.xp.tanh, d.size(64), (128, d.size(128), 10))

    def norm(params, x, target):
        return sum((g**2).sum() for g in lib.grad(loss)(params, x, target))

    return lib.vmap(norm, (None, 0, 0)), args


@workload("dense", "jax torch inductor")
def transformer(lib, d):
    batch, seq, width, heads = 4, d.size(128), 256, 4

    def split(x):
        return x.reshape(batch, seq, heads, width // heads).swapaxes(1, 2)

    def loss(params, x, mask):
        wq, wk, wv, wo, w1, w2, g1, b1, g2, b2 = params
        h = lib.layer_norm(x, g1, b1)
        scores = split(h @ wq) @ split(h @ wk).swapaxes(2, 3) * 0.125 + mask
        x = x + (lib.softmax(scores) @ split(h @ wv)).swapaxes(1, 2).reshape(batch, seq, width) @ wo
        h = lib.layer_norm(x, g2, b2) @ w1
        return ((x + (h * lib.sigmoid(h)) @ w2) ** 2).mean()

    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    params = tuple(d.normal(f32, *s, std=s[0] ** -0.5) for s in shapes) + tuple(d.normal(f32, width) for _ in range(4))
    mask = np.triu(np.full((seq, seq), -1e9, f32), 1)
    return lib.value_and_grad(loss), (params, d.normal(f32, batch, seq, width), mask)


@workload("loop", "jax pytensor")
def ode(lib, d):
    """Gradient of a predator-prey fit through 2,000 Runge-Kutta steps."""
    xp, h = lib.xp, 0.005

    def loss(theta, start, observed):
        def slope(u):
            return xp.stack([u[0] * (theta[0] - theta[1] * u[1]), u[1] * (theta[2] * u[0] - theta[3])])

        def step(carry, seen):
            (u,) = carry
            k1 = slope(u)
            k2 = slope(u + h / 2 * k1)
            k3 = slope(u + h / 2 * k2)
            u = u + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(u + h * k3))
            return (u,), ((u - seen) ** 2).sum()

        return lib.scan(step, (start,), observed)[1].sum()

    return lib.value_and_grad(loss), (np.array([1.5, 1.0, 1.0, 3.0]), np.ones(2), d.normal(f64, d.size(2000), 2))


@workload("loop", "jax torch pytensor")
def heat(lib, d):
    """Gradient through 50 steps of a five-point stencil."""
    xp, n = lib.xp, d.size(256)

    def loss(start, rates):
        def step(carry, rate):
            (u,) = carry
            around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            u = u + rate * (around - 4 * u)
            return (u,), (u**2).sum()

        return lib.scan(step, (start,), rates)[1].sum()

    return lib.value_and_grad(loss), (d.normal(f64, n, n), np.linspace(0.1, 0.2, 50))


@workload("loop", "jax torch")
def lstm(lib, d):
    """An LSTM written as a plain scan, against PyTorch's hand-fused one."""
    xp, steps, batch, n = lib.xp, d.size(50), d.size(32), d.size(256)

    def loss(params, xs, zero):
        wx, wh, b = params
        if hasattr(lib, "lstm"):
            return (lib.lstm(xs, zero, wx, wh, b) ** 2).mean()

        def step(carry, x):
            h, c = carry
            z = x @ wx.T + h @ wh.T + b
            i, f, g, o = (z[:, k * n : (k + 1) * n] for k in range(4))
            c = lib.sigmoid(f) * c + lib.sigmoid(i) * xp.tanh(g)
            h = lib.sigmoid(o) * xp.tanh(c)
            return (h, c), h

        return (lib.scan(step, (zero, zero), xs)[1] ** 2).mean()

    params = (d.normal(f32, 4 * n, n, std=n**-0.5), d.normal(f32, 4 * n, n, std=n**-0.5), d.normal(f32, 4 * n))
    return lib.value_and_grad(loss), (params, d.normal(f32, steps, batch, n), np.zeros((batch, n), f32))


@workload("conv", "jax torch inductor")
def convnet(lib, d):
    batch = d.size(32)

    def loss(params, x, target):
        for w in params[:-1]:
            x = lib.max_pool(lib.relu(lib.conv(x, w)))
        return -(lib.log_softmax(x.reshape(batch, -1) @ params[-1]) * target).sum() / batch

    channels = (3, 32, 64, 128)
    params = tuple(d.normal(f32, o, i, 3, 3, std=(9 * i) ** -0.5) for i, o in pairwise(channels))
    params += (d.normal(f32, 128 * 16, 10, std=0.02),)
    return lib.value_and_grad(loss), (params, d.normal(f32, batch, 3, 32, 32), d.one_hot(batch, 10))
