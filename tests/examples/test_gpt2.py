import re
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from scipy.special import log_softmax

import tracegrad as tg
from examples import gpt2
from tests.test_examples import ROOT, run

PROMPT = "The Eiffel Tower is located in the city of"
CONTINUATION = " London. The tower is located in the city of London."  # as the model in `transformers` continues it


@pytest.fixture(scope="module")
def model():
    tokenizer, w = gpt2.load()
    return tokenizer, w, np.array(tokenizer.encode(gpt2.SAMPLE_TEXT).ids[:20])


def exact_logits(w, tokens):
    """By NumPy alone. A float64 table of positions makes everything after it float64."""
    return gpt2.logits(w | {"wpe.weight": w["wpe.weight"].astype(float)}, tokens)


def test_the_cache_gives_the_logits_of_the_whole_text_and_nothing_compiles_twice(model):
    _, w, tokens = model
    exact = exact_logits(w, tokens)
    for length in 1, 7, 17:
        scores, cache = gpt2.read_prompt(w, tokens[:length])
        for place in range(length, length + 3):
            assert scores.dtype == np.float32
            np.testing.assert_allclose(scores, exact[place - 1], rtol=0, atol=1e-3)
            scores, cache = gpt2.read_token(w, tokens[place : place + 1], cache)
    assert gpt2.read_prompt.cache_info().compiles == gpt2.read_token.cache_info().compiles == 1


def test_greedy_and_sampled_text(model):
    tokenizer, w, _ = model

    def text(temperature, seed):
        tokens = gpt2.generate(w, tokenizer.encode(PROMPT).ids, temperature, np.random.default_rng(seed))
        return tokenizer.decode(list(islice(tokens, 12)))

    assert text(0, 0) == CONTINUATION
    assert CONTINUATION != text(1, 0) == text(1, 0) != text(1, 1)


def test_the_loss_is_the_cross_entropy(model):
    _, w, tokens = model
    exact = -log_softmax(exact_logits(w, tokens[:-1]), axis=1)[np.arange(19), tokens[1:]].mean()
    assert abs(tg.jit(gpt2.loss)(w, tokens) - exact) < 1e-4


def test_fine_tuning_lowers_the_loss_on_held_out_text(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"Zebra {n} hums." for n in range(10)))
    done = run("examples/gpt2.py", "Zebra 3", "--text", tmp_path / "text", "--steps", "3", "--tokens", "5")
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", done.stdout).groups())
    assert after < before - 0.3
    assert re.search(r"Zebra 3.+\n5 tokens", done.stdout, re.DOTALL) and "3/3" in done.stderr


def test_a_text_longer_than_the_context_is_refused():
    done = subprocess.run([sys.executable, "examples/gpt2.py", "--tokens", "1024"], cwd=ROOT, capture_output=True)
    assert done.returncode == 2 and b"must fit in 1024" in done.stderr
