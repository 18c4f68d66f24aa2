"""Train a character-level recurrent network, and let it write.

The text is some topics of the language reference, which Python ships for `help()`, so nothing is downloaded.
"""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import tracegrad as tg

HIDDEN, BATCH, WINDOW = 128, 32, 32
TOPICS = ("assignment", "calls", "exceptions", "execmodel", "function", "import", "naming", "objects", "try")


class CharRNN:
    def __init__(self, letters, rng):
        def weights(rows, columns, scale):
            return tg.shared(scale * rng.standard_normal((rows, columns), np.float32))

        self.embedding = weights(letters, HIDDEN, 0.5)
        self.recurrent = weights(HIDDEN, HIDDEN, 0.5 / HIDDEN**0.5)
        self.readout = weights(HIDDEN, letters, 0.01)
        self.bias = tg.shared(np.zeros(letters, np.float32))

    def advance(self, hidden, embedded):
        hidden = np.tanh(embedded + hidden @ self.recurrent)
        return hidden, hidden

    def scores(self, hidden):
        return hidden @ self.readout + self.bias

    @tg.jit
    def loss(self, windows):
        """Bits per character, in predicting each row of `windows` from the rows before it."""
        embedded = self.embedding[windows[:-1]]
        _, hidden = tg.scan(self.advance, np.zeros_like(embedded[0]), embedded)
        log_chances = tg.nn.log_softmax(self.scores(hidden))
        return -np.take_along_axis(log_chances, windows[1:, :, None], axis=-1).mean() / np.log(2)

    @tg.jit(static_argnames="length")
    def write(self, first, streams, length, temperature):
        def next_letter(state, _):
            hidden, letter = state
            hidden, _ = self.advance(hidden, self.embedding[letter])
            letter = streams.categorical(self.scores(hidden) / temperature)
            return (hidden, letter), letter

        return tg.scan(next_letter, (np.zeros(HIDDEN, np.float32), first), length=length)[1]


def windows_at(codes, starts):
    return codes[starts + np.arange(WINDOW + 1)[:, None]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps

    text = " ".join(word for topic in TOPICS for word in topics[topic].split())
    alphabet, codes = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(codes, [len(codes) * 9 // 10])

    rng = np.random.default_rng(0)
    model = CharRNN(len(alphabet), rng)
    params = tg.shared_variables(model)
    optimizer = tg.optim.adamw(tg.optim.cosine_decay(0.01, steps), weight_decay=0.3)
    state = optimizer.init(params)

    @tg.jit
    def train_step(windows):
        """The loop over time, its gradient and the update of the shared weights, as one call to machine code."""
        loss, gradients = tg.value_and_grad(model.loss, wrt=params)(windows)
        optimizer.update(tg.optim.clip_by_global_norm(gradients, 1.0), state, params)
        return loss

    start = time.perf_counter()
    for _ in (progress := trange(steps, unit="step")):
        loss = train_step(windows_at(train, rng.integers(len(train) - WINDOW, size=BATCH)))
        progress.set_postfix(bits=f"{loss:.2f}", refresh=False)
    print(f"trained on {len(train):,} characters in {time.perf_counter() - start:.1f} s, compilation included")

    frequencies = np.bincount(codes) / len(codes)
    bits = model.loss(windows_at(held_out, np.arange(0, len(held_out) - WINDOW, WINDOW)))
    baseline = -np.log2(frequencies[held_out]).mean()
    print(f"held-out text: {bits:.2f} bits per character, against {baseline:.2f} from letter frequencies")

    streams = tg.random.RandomStreams(0)
    for _ in range(3):
        print("sample: T" + "".join(alphabet[model.write(alphabet.searchsorted("T"), streams, 100, 0.6)]))


if __name__ == "__main__":
    main()
