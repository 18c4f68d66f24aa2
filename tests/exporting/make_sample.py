"""Writes the sample of the current format version: `python -m tests.exporting.make_sample`. Older ones never change.

It joins entries of the table of operations until it has every primitive that a file may hold.
"""

import json
from pathlib import Path

import numpy as np

import tracegrad as tg
from tests.ops.test_table import DIFFERENTIABLE, PROBLEMS, TABLE
from tracegrad.exporting.versions import KIND, VERSION
from tracegrad.saving import container

SAMPLES = Path(__file__).with_name("samples")


def words_in(stored):
    """The primitives, and the kinds of labels, in a function's JSON."""
    if isinstance(stored, dict):
        own = {stored["op"]} if "op" in stored else set(stored["function"]) if "function" in stored else set()
        return own | words_in(list(stored.values()))
    return set().union(*map(words_in, stored)) if isinstance(stored, list) else set()


def others():
    """What the table lacks: state, guards, messages, rules and a few rare primitives."""
    count, stream, table = tg.shared(0, "count"), tg.random.RandomStreams(1), np.arange(3.0)
    held = tg.List([np.ones(2)])
    double = tg.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (3 * cotangent,))

    def function(x):
        count.set_value(count + 1)
        tg.debug.print("call {}", count)
        tg.debug.check(x > 0, "{} is not positive", x)
        pull = tg.vjp(lambda x: tg.List([x]), x)[1]
        doubled = double(x) if x[0] > 0 else x
        doubled = tg.extend.grad_undefined(np.sin, "for the sample")(doubled)
        raw = np.linalg.qr(np.outer(x, table) + np.eye(3), "raw")
        return doubled, stream.random(2), stream.permutation(4), raw, pull(tg.List([x * x])), held[0] + x[0]

    return function, (np.array([1.0, 2.0, 3.0]),)


def candidates():
    for name, entry in TABLE.items():
        if all(type(x) is np.ndarray for x in entry.args):
            yield entry.function, entry.args
            if name in DIFFERENTIABLE:
                yield PROBLEMS[name].gradient_and_curvature, (PROBLEMS[name].point,)


def chosen():
    found, parts = [], [others()]
    for function, args in candidates():
        if not any(tg.tree.sparse_parts(tg.tree.flatten(tg.jit(function, mode="interpret")(*args), sparse="whole")[1])):
            text = tg.export(function, *args)._text
            found.append((words_in(json.loads(text)), len(text), (function, args)))
    missing = set().union(*(words for words, _, _ in found))
    while missing:
        words, _, part = max(found, key=lambda each: len(each[0] & missing) / each[1])
        parts.append(part)
        missing -= words
    return parts


def main():
    functions, arguments = zip(*chosen(), strict=True)

    def sample(arguments, label):
        return [tg.tree.leaves(function(*args)) for function, args in zip(functions, arguments, strict=True)], label

    jitted, path = tg.jit(sample, mode="interpret"), SAMPLES / f"version_{VERSION}.tg"
    if path.exists():
        raise SystemExit(f"{path} exists, and users may have files like it")
    tg.export(jitted, arguments, label="static").save(path)
    contents, arrays = container.read(path, KIND, VERSION)
    anywhere = json.dumps(contents).replace(f"{Path.cwd()}/", "")  # messages name lines too
    container.write(path, KIND, VERSION, json.loads(anywhere), arrays)
    expected = jitted(arguments, label="static")[0]
    tg.save(path.with_suffix(".safetensors"), {"arguments": arguments, "results": expected})


if __name__ == "__main__":
    main()
