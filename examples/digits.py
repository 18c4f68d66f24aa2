"""Train a small network on real handwritten digits.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository): 1,797 images of 8 by 8 pixels.
"""

import itertools
import time

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import tracegrad as tg

WIDTHS, EPOCHS, BATCH, HELD_OUT = (64, 256, 128, 10), 60, 64, 389


def predict(layers, x):
    for w, b in layers[:-1]:
        x = np.maximum(x @ w + b, 0)
    w, b = layers[-1]
    return x @ w + b


def loss(layers, images, labels):
    # The textbook formula, which would overflow in NumPy. tracegrad finds the log-softmax in it.
    scores = np.exp(predict(layers, images))
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    return -np.log(probabilities[np.arange(len(labels)), labels]).mean()


@tg.jit
def step(layers, velocity, images, labels, rate):
    """Forward pass, backward pass and momentum update, as one call to machine code."""
    value, gradient = tg.value_and_grad(loss)(layers, images, labels)
    velocity = tg.tree.map(lambda v, g: 0.9 * v - rate * g, velocity, gradient)
    return tg.tree.map(np.add, layers, velocity), velocity, value


@tg.jit
def accuracy(layers, images, labels):
    return (predict(layers, images).argmax(axis=1) == labels).mean()


def main():
    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    test, train = np.split(rng.permutation(len(images)), [HELD_OUT])

    layers = [
        (rng.standard_normal((m, n), np.float32) * (2 / m) ** 0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(WIDTHS)
    ]
    velocity = tg.tree.map(np.zeros_like, layers)
    start = time.perf_counter()
    for epoch in (progress := trange(EPOCHS, unit="epoch")):
        rate, losses = 0.1 * (1 - epoch / EPOCHS), []
        for batch in rng.permutation(train).reshape(-1, BATCH):
            noisy = images[batch] + 0.15 * rng.standard_normal((BATCH, WIDTHS[0]), np.float32)
            layers, velocity, value = step(layers, velocity, noisy, labels[batch], rate)
            losses.append(value)
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)
    print(f"trained in {time.perf_counter() - start:.1f} s, compilation included")
    print(f"accuracy on {HELD_OUT} held-out images: {accuracy(layers, images[test], labels[test]):.1%}")


if __name__ == "__main__":
    main()
