"""Logistic regression on bags of words: 20,000 generated documents, and a vocabulary of 100,000.

As a dense array the features would take 16 GB. Each minibatch is a SciPy matrix with its own number of stored entries,
and one compilation serves them all.
"""

import numpy as np
import scipy.sparse

import tracegrad as tg

DOCUMENTS, VOCABULARY, WORDS, BATCH, EPOCHS = 20_000, 100_000, 60, 500, 5
optimiser = tg.optim.adam(0.1)


def corpus(rng):
    """Counts of words that follow Zipf's law, and labels that the commoner words decide."""
    documents = np.repeat(np.arange(DOCUMENTS), rng.poisson(WORDS, DOCUMENTS))
    words = (VOCABULARY ** rng.random(len(documents))).astype(int) - 1
    counts = scipy.sparse.csr_array((np.ones(len(words)), (documents, words)), shape=(DOCUMENTS, VOCABULARY))
    scores = counts.log1p() @ (rng.standard_normal(VOCABULARY) * (np.arange(VOCABULARY) < 500))
    return counts, scores > np.median(scores)


def logits(params, counts):
    features = np.log1p(counts)
    lengths = np.sqrt((features**2).sum(axis=1))
    return (features / lengths[:, None]) @ params["w"] + params["b"]


def cost(params, counts, labels):
    z = logits(params, counts)
    return (np.log(1 + np.exp(z)) - labels * z).mean() + 1e-5 * (params["w"] ** 2).sum()


@tg.jit
def train(params, state, counts, labels):
    return optimiser.update(tg.grad(cost)(params, counts, labels), state, params)


def main():
    counts, labels = corpus(np.random.default_rng(0))
    held_out = DOCUMENTS * 4 // 5
    params = {"w": np.zeros(VOCABULARY), "b": np.float64(0)}
    state = optimiser.init(params)
    for _ in range(EPOCHS):
        for start in range(0, held_out, BATCH):
            params, state = train(params, state, counts[start : start + BATCH], labels[start : start + BATCH])
    predicted = tg.jit(logits)(params, counts[held_out:]) > 0
    print(f"held-out accuracy: {(predicted == labels[held_out:]).mean():.1%}")
    info = train.cache_info()  # a second run finds the code on the disk
    print(f"stored entries: {counts.nnz:,}; compilations of the step: {info.compiles + info.disk_hits}")


if __name__ == "__main__":
    main()
