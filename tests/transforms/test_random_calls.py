"""Random functions with Python's control flow and with state, over a series of calls between which things change.

The oracle is the same source, run by NumPy on plain arrays. Values are whole, so results are exact.
"""

import random
import types

import numpy as np
import pytest

import tracegrad as tg
from tests.fuzz.plain import cond, fori_loop

ARRAYS = ["x", "y", "a", "b", "v.get_value()", "w.get_value()", "(table + 0 * x)"]
NUMBERS = ["k", "{p}[0]", "{p}[k]", "{p}.sum()", "{p}.max()", "scale", "box.rate", "cfg['shift']", "helper(k)"]
VALUES = [
    "{p} + {q}",
    "{p} - {s}",
    "{p}[::-1] * 2",
    "np.roll({p}, 1)",
    "np.where({p} > {s}, {p}, {q})",
    "np.cumsum({p})",
]
TESTS = ["{s} > 2", "{s} % 2 == 0", "({p} > {q}).any()", "k", "flag", "{s} > 1 and k < 2", "len({p}[{p} > 3]) > 1"]
STATEMENTS = [
    *("a = ({value}) % 7", "b = ({value}) % 7", "a, b = b, a", "b = a[::-1]", "a = x", "a[k] = {s}", "b[1:] += 1"),
    *("x[0] = {s}", "y[:] = ({value}) % 7", "y += 1", "k = int({s}) % 3", "k = k + 1"),
    *("v.set_value(({value}) % 7)", "w.set_value(({value}) % 7)", "w[k] = {s}", "update({{v: {p} + 0, w: {q} + 0}})"),
    *("say('{{}}', {s})", "a = fori_loop(0, k, lambda i, c: c + stepped(v), a + 0)"),
    "b = cond({s} > 2, lambda: stepped(w), lambda: {p} + 0)",
]
BLOCKS = ["if {test}:", "if {test}:", "if {test}:", "for _ in range(k % 3):"]
_SOURCE = """
def helper(k):
    return k + offset

def stepped(variable):
    variable.set_value((variable.get_value() + 1) % 5)
    return variable.get_value()

def f(x, y, k, flag):
    a, b = x + 1, y * 2
{body}
    return a + 0, b.sum() + k
"""


def random_source(rng):
    def filled(templates):
        parts = {"p": rng.choice(ARRAYS), "q": rng.choice(ARRAYS)}
        parts["s"] = rng.choice(NUMBERS).format(p=rng.choice(ARRAYS))
        parts |= {"value": rng.choice(VALUES).format(**parts), "test": rng.choice(TESTS).format(**parts)}
        return rng.choice(templates).format(**parts)

    def block(depth):
        for _ in range(rng.randint(1, 5 - depth)):
            if depth < 3 and rng.random() < 0.3:
                yield "    " * depth + (head := filled(BLOCKS))
                yield from block(depth + 1)
                if head.startswith("if"):
                    yield "    " * depth + rng.choice(["    return b + 0, a[0]", "else: a = a + 1", "pass"])
            else:
                yield "    " * depth + filled(STATEMENTS)

    return _SOURCE.format(body="\n".join(block(1)))


class PlainVariable:
    def __init__(self, value):
        self.value = np.array(value)

    def get_value(self):
        return self.value.copy()

    def set_value(self, value):
        self.value = np.array(value)

    def __setitem__(self, index, value):
        self.value[index] = value


PLAIN = {
    "shared": PlainVariable,
    "jit": lambda f, dynamic: f,
    "update": lambda values: [variable.set_value(x) for variable, x in values.items()],
    "say": lambda text, x: print(text.format(x)),
    "cond": cond,
    "fori_loop": fori_loop,
}
OURS = {
    "shared": tg.shared,
    "jit": tg.jit,
    "update": tg.update,
    "say": tg.debug.print,
    "cond": tg.cond,
    "fori_loop": tg.fori_loop,
}
CHANGES = [
    "scale += 1",
    "offset += 1",
    "box.rate += 1",
    "cfg['shift'] += 1",
    "table[1] += 1",
    "table = table[::-1].copy()",
    "w[0] = 6",
    *["pass"] * 12,
]


def history(seed, library, printed):
    """All that can be seen of each call. One that fails leaves its arguments and the variables as they were."""
    rng, draws = random.Random(seed), np.random.default_rng(seed)
    size, source = rng.choice([4, 4, 4, 1000]), random_source(rng)
    names = {"np": np, "scale": 1, "offset": 0, "box": types.SimpleNamespace(rate=2), "cfg": {"shift": 3}, **library}
    table, *starts = draws.integers(0, 5, (3, size))
    variables = [library["shared"](start) for start in starts]
    names.update(table=table, v=variables[0], w=variables[1])
    exec(source, names)
    f = library["jit"](names["f"], dynamic=rng.random() < 0.15)
    for _ in range(10):
        exec(rng.choice(CHANGES), names)
        arrays, before = draws.integers(0, 5, (2, size)), [variable.get_value() for variable in variables]
        x, y = map(np.array, arrays)
        try:
            results = f(x, y, rng.choice([0, 1, 1, 2, 2, 3, size]) % 7, rng.random() < 0.5)
        except IndexError:
            results = ()
            if library is PLAIN:
                x, y = arrays
                PLAIN["update"](dict(zip(variables, before, strict=True)))
        seen = [*results, x, y, *(variable.get_value() for variable in variables)]
        yield [np.asarray(each).tolist() for each in seen], printed() * bool(results)


def check(seed, printed):
    assert list(history(seed, OURS, printed)) == list(history(seed, PLAIN, printed))


@pytest.mark.parametrize("seed", range(20))
def test_calls_agree_with_numpy(seed, capsys):
    check(seed, lambda: capsys.readouterr().out)
