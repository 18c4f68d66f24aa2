"""Writes the sample of the current format version: `python -m tests.exporting.make_sample`. Older ones never change.

It joins entries of the table of operations until it has every primitive that a file may hold.
"""

import json
from collections import namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import tracegrad as tg
from tests.ops.test_table import DIFFERENTIABLE, PROBLEMS, TABLE
from tests.saving.raw import read_raw
from tracegrad.exporting.primitives import STORABLE
from tracegrad.exporting.versions import KIND, VERSION
from tracegrad.ir.dtypes import HANDLE
from tracegrad.ir.interpreter import Arrays
from tracegrad.saving import container
from tracegrad.trace import current_trace, lift, wrap

SAMPLES = Path(__file__).with_name("samples")
SMALL, BYTES_PER_ARRAY = 3000, 300
Summary = namedtuple("Summary", "total rest")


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


def entries():
    for name, entry in TABLE.items():
        if all(type(x) is np.ndarray for x in entry.args):
            yield entry.function, entry.args
            if name in DIFFERENTIABLE:
                yield PROBLEMS[name].gradient_and_curvature, (PROBLEMS[name].point,)


def applying(node):
    return lambda *xs: [*map(wrap, current_trace().apply(node.op, [*map(lift, xs)], node.params))]


def single_nodes(exported, args, wanted):
    """Some primitives occur only deep in a long derivative, so each is taken out with the operands that it had."""
    graph, captures = exported._program._graph, exported._program.captures
    if not any(node.op.name in wanted for node in graph.nodes):
        return
    arrays = Arrays(zip(graph.inputs, [*tg.tree.leaves(args), *captures], strict=True))
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            arrays.run(node)
        is_plain = not any(x.dtype == HANDLE or x.type.sizes for x in (*node.inputs, *node.outputs))
        if node.op.name in wanted and is_plain and node.outputs and not node.sizes:
            wanted.remove(node.op.name)
            yield applying(node), [np.array(arrays[x]) for x in node.inputs]


class Part:
    def __init__(self, function, args):
        self.function, self.args, self.exported = function, args, tg.export(tg.jit(function, mode="interpret"), *args)
        graph = self.exported._program._graph
        self.words = words_in(json.loads(self.exported._text))
        self.size = len(self.exported._text) + BYTES_PER_ARRAY * len(graph.inputs + graph.outputs)

    def gives_sparse(self):
        return any(tg.tree.sparse_parts(tg.tree.flatten(self.exported(*self.args), sparse="whole")[1]))


def chosen():
    found = sorted((Part(*entry) for entry in entries()), key=lambda part: part.size)
    rare = set(STORABLE).difference(*(part.words for part in found if part.size < SMALL))
    found += [Part(*single) for part in found for single in single_nodes(part.exported, part.args, rare)]
    parts = [Part(*others())]
    missing = set().union(*(part.words for part in found)) - parts[0].words
    while missing:
        found.remove(part := max(found, key=lambda part: len(part.words & missing) / part.size))
        if not part.gives_sparse():
            parts.append(part)
            missing -= part.words
    return [part.function for part in parts], [part.args for part in parts]


def main():
    functions, arguments = chosen()

    def sample(arguments, rows, matrix, *, label):
        rows *= 2
        results = [tg.tree.leaves(function(*args)) for function, args in zip(functions, arguments, strict=True)]
        return results, Summary(rows.sum(0), {"matrix": matrix, "nothing": None}), label

    def call(function):
        return function(arguments, np.ones((4, 2)), scipy.sparse.csr_array(np.eye(2)), label="static")

    jitted = tg.jit(sample, mode="interpret", dynamic={"rows": 0}, static_argnames="label")
    path = SAMPLES / f"version_{VERSION}.tg"
    if path.exists():
        raise SystemExit(f"{path} exists, and users may have files like it")
    call(partial(tg.export, jitted)).save(path)
    contents, arrays = read_raw(path, KIND, VERSION)
    anywhere = json.dumps(contents).replace(f"{Path.cwd()}/", "")  # messages name lines too
    container.write(path, KIND, VERSION, json.loads(anywhere), arrays)
    expected = call(jitted)[0]
    tg.save(path.with_suffix(".safetensors"), {"arguments": arguments, "results": expected})


if __name__ == "__main__":
    main()
