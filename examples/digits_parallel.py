"""Train the convolutional network of digits_convnet.py on several ranks, each of which takes a part of every batch.

Start it with `mpiexec -n 2 python examples/digits_parallel.py`. Without a launcher it runs on one rank.
"""

import argparse
import time

import numpy as np
from digits_convnet import BATCH, ConvNet, digits
from tqdm import trange

import tracegrad as tg
from tracegrad import distributed as dist


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    rng = np.random.default_rng(0)  # one seed, so that all ranks draw the same batches
    images, labels, test, train = digits(rng)

    model = dist.replicate(ConvNet(rng))
    optimizer = tg.optim.adamw(tg.optim.cosine_decay(0.01, epochs * len(train) // BATCH))
    state = optimizer.init(model.params)

    @tg.jit
    def train_step(images, labels):
        # Each rank has its own dropout masks and batch statistics. The running statistics are averaged.
        loss, gradients = dist.data_parallel(tg.value_and_grad(model.loss, wrt=model.params))(images, labels)
        optimizer.update(gradients, state, model.params)
        return loss

    start = time.perf_counter()
    for _ in (progress := trange(epochs, unit="epoch", disable=dist.rank() > 0)):
        losses = [train_step(images[batch], labels[batch]) for batch in rng.permutation(train).reshape(-1, BATCH)]
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)
    seconds = time.perf_counter() - start
    accuracy = tg.jit(dist.data_parallel(model.accuracy, in_axes=0))(images[test], labels[test])
    if dist.rank() == 0:
        print(f"trained on {dist.size()} rank{'s' * (dist.size() > 1)} in {seconds:.1f} s, compilation included")
        print(f"accuracy on {len(test)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
