"""`training.py FIRST LAST PATH` trains from step FIRST to step LAST, between checkpoints at PATH."""

import sys

import numpy as np

import tracegrad as tg
from tracegrad import distributed as dist

BATCHES = np.random.default_rng(0).normal(size=(12, 7, 4))


class Run:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.params = [tg.shared(rng.normal(size=shape)) for shape in ((3, 5), 5)]
        self.state = self.optimizer().init(self.params)

    def optimizer(self):
        return tg.optim.adam(tg.optim.cosine_decay(0.1, len(BATCHES)))

    def loss(self, x, y):
        return ((np.tanh(x @ self.params[0]) @ self.params[1] - y) ** 2).mean()

    def train(self, batches, transform):
        @tg.jit
        def step(batch):
            gradients = transform(tg.grad(self.loss, wrt=self.params))(batch[:, :3], batch[:, 3])
            self.optimizer().update(tg.optim.clip_by_global_norm(gradients, 1.0), self.state, self.params)

        for batch in batches:
            step(batch)

    def weights(self):
        return tg.tree.ravel([variable.get_value() for variable in self.params])[0]


if __name__ == "__main__":
    first, last, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    run = tg.load(path, into=Run(99)) if first else dist.replicate(Run(dist.rank()))
    run.train(BATCHES[first:last], dist.data_parallel)
    assert (dist.all_gather(run.weights()) == run.weights()).all()
    tg.save(path, run)  # by all ranks at once
