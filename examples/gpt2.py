"""GPT-2 in plain NumPy: continue a prompt, after fine-tuning on a text if you like.

The weights are DistilGPT2's (Hugging Face, Apache 2.0), and the first run downloads their 350 MB.
"""

import argparse
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from tqdm import trange

import tracegrad as tg

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH, CONTEXT, END_OF_TEXT = 6, 12, 64, 1024, 50256
NO_PAST = [(np.zeros((HEADS, 0, HEAD_WIDTH), np.float32),) * 2] * LAYERS
SAMPLE_TEXT = " ".join(topics["execmodel"].split())  # from the reference that Python ships for `help()`


def load():
    """The tokenizer, and a dict of arrays without the attention masks that the file also holds."""
    arrays = tg.load(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): x for name, x in arrays.items() if not name.endswith(".attn.bias")}
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), weights


def linear(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def norm(w, name, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def attention(w, name, x, past, visible):
    q, k, v = linear(w, f"{name}.c_attn", x).reshape(-1, 3, HEADS, HEAD_WIDTH).transpose(1, 2, 0, 3)
    k, v = np.concatenate([past[0], k], axis=1), np.concatenate([past[1], v], axis=1)
    mixed = softmax(np.where(visible, q @ k.mT / HEAD_WIDTH**0.5, -np.inf)) @ v
    return linear(w, f"{name}.c_proj", mixed.swapaxes(0, 1).reshape(x.shape)), (k, v)


def transformer(w, tokens, past=NO_PAST):
    """The features of each token, and the cache: each layer's keys and values for `past` and `tokens` together."""
    start, count = past[0][0].shape[1], tokens.shape[0]
    places = start + np.arange(count, like=tokens)
    visible = np.arange(start + count, like=tokens) <= places[:, None]
    x, cache = w["wte.weight"][tokens] + w["wpe.weight"][places], []
    for i in range(LAYERS):
        attended, remembered = attention(w, f"h.{i}.attn", norm(w, f"h.{i}.ln_1", x), past[i], visible)
        x = x + attended
        x = x + linear(w, f"h.{i}.mlp.c_proj", gelu(linear(w, f"h.{i}.mlp.c_fc", norm(w, f"h.{i}.ln_2", x))))
        cache.append(remembered)
    return norm(w, "ln_f", x), cache


def logits(w, tokens):
    return transformer(w, tokens)[0] @ w["wte.weight"].T


def next_logits(w, tokens, past):
    features, cache = transformer(w, tokens, past)
    return w["wte.weight"] @ features[-1], cache


# Each compiles once: for prompts of any length, and for one token after a past of any length.
read_prompt = tg.jit(lambda w, tokens: next_logits(w, tokens, NO_PAST), dynamic={"tokens": 0})
read_token = tg.jit(next_logits, dynamic={"past": 1})


def generate(w, prompt, temperature, rng):
    """Yields tokens until the text ends: the likeliest at temperature 0, and otherwise draws from the 40 likeliest."""
    scores, cache = read_prompt(w, np.array(prompt))
    while True:
        best = np.argpartition(scores, -40)[-40:]
        token = best[np.argmax(scores[best] + temperature * rng.gumbel(size=40))]
        if token == END_OF_TEXT:
            return
        yield token
        scores, cache = read_token(w, np.array([token]), cache)


def loss(w, tokens):
    chances = softmax(logits(w, tokens[:-1]))  # tracegrad finds the log-softmax in this
    return -np.log(np.take_along_axis(chances, tokens[1:, None], axis=1)).mean()


def trainer(w, rate):
    """A compiled step of AdamW on the shared variables `w`, which gives the loss before it."""
    optimizer = tg.optim.adamw(rate)
    state = optimizer.init(w)

    @tg.jit
    def step(tokens):
        value, gradients = tg.value_and_grad(loss)(w, tokens)
        optimizer.update(gradients, state, w)
        return value

    return step


def fine_tune(w, tokens, steps, rng):
    window = min(129, len(tokens) // 2)
    train, held_out = tokens[:-window], tokens[-window:]
    step, evaluate = trainer(w, 5e-5), tg.jit(loss)
    before = evaluate(w, held_out)
    for _ in (progress := trange(steps, unit="step")):
        start = rng.integers(len(train) - window + 1)
        progress.set_postfix(loss=f"{step(train[start : start + window]):.2f}", refresh=False)
    print(f"loss on held-out text: {before:.3f} before, {evaluate(w, held_out):.3f} after")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=0, help="steps of fine-tuning")
    parser.add_argument("--text", type=Path, help="a file to fine-tune on (default: some of Python's reference)")
    options = parser.parse_args()
    if min(options.tokens, options.temperature, options.steps) < 0 or (options.text and not options.steps):
        parser.error("no number may be negative, and --text needs --steps")

    (tokenizer, w), rng = load(), np.random.default_rng(options.seed)
    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) <= CONTEXT - options.tokens:
        parser.error(f"the prompt has {len(prompt)} tokens; it needs one, and with --tokens they must fit in {CONTEXT}")
    if options.steps:
        text = options.text.read_text() if options.text else SAMPLE_TEXT
        if len(tokens := np.array(tokenizer.encode(text).ids)) < 4:
            parser.error(f"{options.text} is too short to learn from")
        w = {name: tg.shared(x, borrow=True) for name, x in w.items()}
        fine_tune(w, tokens, options.steps, rng)

    print(options.prompt, end="", flush=True)
    decoder, start, count = DecodeStream(skip_special_tokens=False), time.perf_counter(), 0
    for token in islice(generate(w, prompt, options.temperature, rng), options.tokens):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        count += 1
    print(f"\n{count} tokens in {time.perf_counter() - start:.1f} s, compilation included")


if __name__ == "__main__":
    main()
