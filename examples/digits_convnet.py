"""Train a convolutional network, with batch normalization and dropout, on real handwritten digits.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository): 1,797 images of 8 by 8 pixels.
"""

import argparse
import time

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import tracegrad as tg

BATCH, HELD_OUT = 64, 389


def filled(size, value):
    return tg.shared(np.full(size, value, np.float32))


class Layer:
    def __init__(self, inputs, outputs, rng):
        self.filters = tg.shared(rng.standard_normal((outputs, inputs, 3, 3), np.float32) / (9 * inputs) ** 0.5)
        self.scale, self.bias = filled(outputs, 1), filled(outputs, 0)
        self.running = filled(outputs, 0), filled(outputs, 1)  # batch_norm updates these in training

    def __call__(self, x, training):
        x = tg.nn.conv(x, self.filters, padding="same")
        return tg.nn.relu(tg.nn.batch_norm(x, self.scale, self.bias, self.running, training=training)[0])


class ConvNet:
    def __init__(self, rng):
        self.layers = [Layer(1, 16, rng), Layer(16, 32, rng), Layer(32, 64, rng)]
        self.readout = filled((64 * 2 * 2, 10), 0)
        self.params = [self.readout, *((layer.filters, layer.scale, layer.bias) for layer in self.layers)]
        self.streams = tg.random.RandomStreams(rng.integers(2**32))

    def scores(self, images, training):
        x = self.layers[0](images, training)
        for layer in self.layers[1:]:
            x = tg.nn.pool(layer(x, training), (2, 2))
        return tg.nn.dropout(self.streams, x.reshape(len(x), -1), 0.3, training=training) @ self.readout

    def loss(self, images, labels):
        return tg.nn.categorical_crossentropy(self.scores(images, training=True), labels, from_logits=True).mean()

    @tg.jit
    def accuracy(self, images, labels):
        return (self.scores(images, training=False).argmax(axis=1) == labels).mean()


def digits(rng):
    """The images, their labels, and the indices of those to test on and to train on."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    return images, labels, *np.split(rng.permutation(len(images)), [HELD_OUT])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    rng = np.random.default_rng(0)
    images, labels, test, train = digits(rng)

    model = ConvNet(rng)
    optimizer = tg.optim.adamw(tg.optim.cosine_decay(0.01, epochs * len(train) // BATCH))
    state = optimizer.init(model.params)

    @tg.jit
    def train_step(images, labels):
        loss, gradients = tg.value_and_grad(model.loss, wrt=model.params)(images, labels)
        optimizer.update(gradients, state, model.params)
        return loss

    start = time.perf_counter()
    for _ in (progress := trange(epochs, unit="epoch")):
        losses = [train_step(images[batch], labels[batch]) for batch in rng.permutation(train).reshape(-1, BATCH)]
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)
    print(f"trained in {time.perf_counter() - start:.1f} s, compilation included")
    print(f"accuracy on {HELD_OUT} held-out images: {model.accuracy(images[test], labels[test]):.1%}")


if __name__ == "__main__":
    main()
