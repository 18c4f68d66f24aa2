"""Edited exported functions. Those that load are run, and may raise, but must stay inside their arrays."""

import copy
import io
import json
import random
import signal
from contextlib import redirect_stdout, suppress
from functools import cache
from unittest import mock

import numpy as np
import scipy.sparse

import tracegrad as tg
from tests.guard_pages import between_guard_pages
from tests.ops.table import TABLE
from tests.readers.edits import edit_json, edited_array, edited_bytes, other_integer, our_file, places
from tests.saving.raw import read_raw
from tracegrad import ops
from tracegrad.exporting.primitives import STORABLE
from tracegrad.ir import Effect
from tracegrad.ir.graph import replace_sizes
from tracegrad.ir.interpreter import Arrays

SEEDS_PER_FUNCTION = 20
ENDLESS, _CPU_SECONDS = signal.SIGPROF, 2  # an edited program may well loop for ever, and then this ends its process
X, INDEX, A = np.arange(12.0).reshape(4, 3) ** 0.5, np.array([2, 0, -1]), np.eye(6)[::-1] + np.arange(6.0) / 9
SPARSE, HELD = scipy.sparse.csr_array(np.triu(X)), tg.List([np.ones(2), np.ones(3)])
STEPS, STREAM = tg.shared(0, "steps"), tg.random.RandomStreams(0)


def writes(x, index):
    y = x.copy()
    y[index] += x[1]
    np.add.at(y, (index, index), 1.0)
    y[1:, ::-2] = 0
    return y


def loops(x, index):
    total, rows = tg.scan(lambda total, i: (total + x[i], x[i, 1:]), x[0], index)
    count = tg.while_loop(lambda n: x[n, 0] < 2, lambda n: n + 1, 0)
    return tg.cond(count > 1, lambda: total, lambda: x[index[0]]), rows


def lists(x, index):
    xs = tg.fori_loop(0, 3, lambda i, xs: xs.append(x[i][x[i] > 1]), HELD)
    return xs.reverse().concatenate().sum() + xs[index[0]].sum()


def with_state(x, index):
    smooth = tg.custom_jvp(np.abs)
    smooth.defjvps(lambda tangent, result, x: tangent * np.tanh(x))
    STEPS.set_value(STEPS + 1)
    tg.debug.check(x >= 0, "{} is negative", x)
    return {"rows": smooth(x)[STREAM.permutation(3)], "others": (index, "static", None)}


def layers(x, index):
    image = np.broadcast_to(x, (1, 2, *x.shape))
    return (tg.nn.pool(tg.nn.conv(image, np.ones((2, 2, 2, 2)), padding=1), (2, 2)) ** 2).sum()


OWN = [
    *((f, (X, INDEX)) for f in (writes, loops, lists, with_state, layers, tg.grad(lists), tg.grad(layers))),
    (lambda x, index: (x[index], np.take_along_axis(x, np.argsort(-x), 1), x.ravel()[index[0] :]), (X, INDEX)),
    (lambda x: (x[x > 1], np.concatenate([x[1:], x[:-1]]).reshape(-1, 2), np.pad(x, 1), np.partition(x, 1)), (X,)),
    (lambda x: (np.fft.irfft(np.fft.rfft(x)), np.convolve(x[0], x[:, 0]), np.median(x, 0)), (X,)),
    (lambda x: (SPARSE @ x.T, SPARSE.T @ x), (X,)),
    (tg.grad(lambda matrix, x: ((matrix @ x.T) ** 2).sum()), (SPARSE, X)),
    (lambda a: (np.linalg.solve(a, a[0]), np.linalg.det(a), np.linalg.inv(a)), (A,)),
    (lambda a: (np.linalg.svd(a[1:]), np.linalg.qr(a[:, 1:]), np.linalg.eigh(a), np.linalg.eigvals(a)), (A,)),
]


@cache
def _exported(number, path):
    """In turn one of `OWN` and one of the table's, with fixed sizes and then with dynamic ones."""
    entry = TABLE[random.Random(number).choice(sorted(TABLE))]
    function, args = entry[:2] if number % 2 else OWN[number // 2 % len(OWN)]
    is_dynamic = bool((number // 2 + number // (2 * len(OWN))) % 2)
    try:
        exported = tg.export(tg.jit(function, dynamic=is_dynamic), *args)
    except (TypeError, ValueError):  # it needs fixed sizes
        exported = tg.export(function, *args)
    exported.save(path)
    return args, path.read_bytes(), *read_raw(path, "function", 1)


def _edit_graph(contents, arrays, rng):
    """In a way that often keeps it well typed."""
    nodes = [holder for holder, key in places(contents) if key == "operands" and "op" in holder]
    checks, choice = [node for node in nodes if node["op"] == "check"], rng.random()
    integers = [name for name, array in arrays.items() if array.dtype.kind in "iu"]
    if choice < 0.3 and checks:
        for node in rng.choice([checks, [rng.choice(checks)]]):
            node.update(op="maximum", operands=node["operands"][:1] * 2, params={})
    elif choice < 0.5 and integers:
        name = rng.choice(integers)
        arrays[name] = edited_array(arrays[name], rng)
    elif nodes:
        _edit_node(rng.choice(nodes), sorted(contents["constants"]), rng)


def _edit_node(node, constants, rng):
    numbers = [(holder, key) for holder, key in places(node["params"]) if type(holder[key]) in (int, bool)]
    operands, choice = node["operands"], rng.random()
    if choice < 0.5 and numbers:
        holder, key = rng.choice(numbers)
        holder[key] = not holder[key] if type(holder[key]) is bool else other_integer(holder[key], rng)
    elif choice < 0.8 and operands:
        latest = max([x for x in operands if type(x) is int], default=3)
        operands[rng.randrange(len(operands))] = rng.choice([*range(max(latest - 5, 0), latest + 3), *constants[:4]])
    else:
        node["op"] = rng.choice(
            [name for name, entry in STORABLE.items() if entry.params.keys() == node["params"].keys()]
        )


def _write_edited(seed, rng, path, junk):
    """`junk` is the chance of an edit that knows nothing of graphs."""
    args, _, contents, arrays = _exported(seed // SEEDS_PER_FUNCTION, path)
    contents, arrays = json.loads(json.dumps(contents)), dict(arrays)
    if rng.random() < junk:
        edit_json(contents, rng, ["c0", "list", {"value": 0}, {"value": "c0"}, rng.choice(sorted(STORABLE))])
    else:
        for _ in range(rng.choice([1, 1, 2, 3])):
            _edit_graph(contents, arrays, rng)
    path.write_bytes(our_file("function", contents, arrays))
    return args


def _other_arguments(args, rng):
    """With indices that may be out of range, and perhaps other sizes."""

    def other(x):
        if type(x) is not np.ndarray:
            return copy.deepcopy(x)
        if x.dtype.kind in "iu" and rng.random() < 0.5:
            x = edited_array(x, rng)
        if x.ndim and rng.random() < 0.15:
            x = np.delete(x, slice(rng.choice([1, 2, None])), rng.randrange(x.ndim))
        return between_guard_pages(x, at_end=rng.random() < 0.7)

    return [*map(other, args)]


class Unsafe(BaseException):
    """Compiled code would have gone outside an array."""


def _strictly(arrays, node, run=Arrays.run):
    """NumPy checks what compiled code takes for granted, so a pure node that fails has not been made safe."""
    indices = node.inputs[{ops.gather: 1, ops.scatter_add: 1, ops.scatter: 2, ops.scatter_onto: 2}.get(node.op, 99) :]
    if any((arrays[index] < 0).any() for index in indices):
        raise Unsafe(f"{node.op} has a negative index")
    try:
        run(arrays, node)
    except (IndexError, ValueError, tg.VerificationError) as error:
        is_too_large = any(words in str(error) for words in ("too big", "too large", "Maximum allowed"))
        is_merge = node.op is ops.add and node.outputs[0].dtype == object  # of lists; code stops at the shorter entry
        if node.effect is Effect.PURE and not (node.graphs or is_too_large or is_merge):
            raise Unsafe(f"{node.op}: {error}") from error
        raise
    for value in node.outputs:
        if (arrays[value].dtype, arrays[value].shape) != (value.dtype, replace_sizes(value.shape, arrays)):
            raise Unsafe(f"{node.op} gave {arrays[value].dtype}{arrays[value].shape}, and not its type")


def _call(function, args):
    with redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
        try:
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
            function(*args)
        except Exception as error:
            return f"raised {type(error).__name__}"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return "ran"


def damaged(seed, rng, path):
    """Changed bytes are either noticed or harmless."""
    _, whole, *parts = _exported(seed // SEEDS_PER_FUNCTION // 10, path)
    path.write_bytes(edited_bytes(whole, rng))
    tg.load_function(path)
    np.testing.assert_equal(read_raw(path, "function", 1), tuple(parts))


def interpreted(seed, rng, path):
    args = _write_edited(seed, rng, path, junk=0.4)
    function = tg.load_function(path, mode="interpret")
    with mock.patch.multiple(Arrays, run=_strictly, pop=lambda *_: None, create=True):  # so that sizes stay
        return _call(function, _other_arguments(args, rng))


def compiled(seed, rng, path):
    """Compiling is slow, so this looks for a file that loads."""
    while True:
        args = _write_edited(seed * SEEDS_PER_FUNCTION // 4, rng, path, junk=0)
        with suppress(tg.FileFormatError):
            function = tg.load_function(path)
            break
    outcomes = [_call(function, _other_arguments(args, rng)) for _ in range(4)]
    return "ran" if "ran" in outcomes else outcomes[0]
