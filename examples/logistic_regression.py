"""The model of Theano's tutorial: logistic regression with weight decay, fitted to random labels.

The starting weights are so large that many probabilities round to 0 or 1. NumPy gets NaN for the cost as it is
written here; tracegrad rewrites it before differentiating.
"""

import numpy as np

import tracegrad as tg

EXAMPLES, FEATURES, STEPS = 400, 784, 10_000


def probability(w, b, x):
    return 1 / (1 + np.exp(-np.dot(x, w) - b))


def cost(w, b, x, y):
    p = probability(w, b, x)
    cross_entropy = -y * np.log(p) - (1 - y) * np.log(1 - p)
    return cross_entropy.mean() + 0.01 * (w**2).sum()


@tg.jit
def train(w, b, x, y):
    by_w, by_b = tg.grad(cost, argnums=(0, 1))(w, b, x, y)
    return w - 0.1 * by_w, b - 0.1 * by_b


@tg.jit
def predict(w, b, x):
    return probability(w, b, x) > 0.5


def main():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((EXAMPLES, FEATURES)), rng.integers(2, size=EXAMPLES)
    w, b = rng.standard_normal(FEATURES), np.float64(0)
    with np.errstate(all="ignore"):
        print(f"starting cost: {cost(w, b, x, y):.4f} in NumPy, {tg.jit(cost)(w, b, x, y):.4f} in tracegrad")
    for _ in range(STEPS):
        w, b = train(w, b, x, y)
    print(f"cost after {STEPS:,} steps: {tg.jit(cost)(w, b, x, y):.4f}")
    print(f"training labels matched: {(predict(w, b, x) == y).mean():.1%}")


if __name__ == "__main__":
    main()
