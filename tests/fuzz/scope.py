"""Writes the body of a function a statement at a time. Each is run at once, so every value has an example."""

import math
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import tracegrad as tg
from tests.fuzz import plain
from tests.fuzz.arrays import array

SHORT = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16, 17, 24, 31, 32, 33]
_LARGEST_ELEMENT = 50  # so that the sums of products of whole numbers are exact in float32


class Flavour(NamedTuple):
    dtypes: list[str]
    contents: list[str]  # see `array`
    steps: list  # each takes a scope and a value, and gives an expression, or values, or None if it does not apply
    blocks: list  # the same, but with functions of their own

    @property
    def is_smooth(self):
        return self.contents == ["normal"]


class Unfit(Exception):
    """A step cannot go on with the values that it has picked."""


@dataclass(eq=False)
class Value:
    name: str
    example: np.ndarray
    contents: str | int | None = None  # of an argument

    def __str__(self):
        return self.name

    def __getattr__(self, name):
        return getattr(self.example, name)

    @property
    def kind(self):
        return "f" if self.dtype == "bfloat16" else self.dtype.kind

    @property
    def is_whole(self):
        return self.kind in "biu" or bool(np.all((self.example == np.round(self.example)) | np.isnan(self.example)))


def _or_zeros(derivative, like):
    """NumPy has run the function, so an error in its derivative is a fault. It stays in the program, to be reported."""
    try:
        return derivative()
    except tg.TracerError:  # it has indexed or written to a plain array, which only the traced program can
        raise
    except Exception:
        return [np.zeros_like(x) for x in like()]


def _grad(f, argnums):
    return lambda *xs: _or_zeros(lambda: tg.grad(f, argnums)(*xs), lambda: xs)


def _rop(f, xs, tangents):
    return _or_zeros(lambda: tg.Rop(f, xs, tangents), lambda: f(*xs))


_FOR_EXAMPLES = SimpleNamespace(**{**vars(plain), "grad": _grad, "Rop": _rop})


@dataclass
class Draft:
    """What all the scopes of one program share."""

    rng: object
    flavour: Flavour
    dtype: str  # of most arguments
    arguments: dict[Value, str] = field(default_factory=dict)
    examples: dict = field(default_factory=lambda: {"np": np, "tg": _FOR_EXAMPLES, "array": array})
    numbers: count = field(default_factory=count)


class Scope:
    """Its arrays have `room` for so many elements, `depth` more functions may nest in it, and it `runs` so often."""

    def __init__(self, draft, room, depth, runs=1, outer=None):
        self.draft, self.rng, self.room, self.depth, self.runs = draft, draft.rng, max(room, 8), depth, runs
        self.is_nested, self.lines, self.own, self.writable = outer is not None, [], [], []
        self.plan = outer.plan[1:] if outer else []  # the steps to begin with, here and in the functions that nest
        self.outer, self.counters = (outer.values, list(outer.counters)) if outer else ([], [])

    def nested(self, runs=1):
        return Scope(self.draft, self.room // max(runs, 1), self.depth - 1, self.runs * max(runs, 1), self)

    @property
    def values(self):
        return [*self.outer, *self.own]

    # Choices

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def axis(self, x):
        if not x.ndim:
            raise Unfit
        return self.pick(x.ndim - 1, *range(x.ndim))

    def axes(self, x):
        return self.axis(x) if x.ndim and self.chance(0.6) else tuple(i for i in range(x.ndim) if self.chance(0.6))

    def length(self, most):
        """Short, or near `most`. Long ones are often a multiple of 16, or next to one."""
        most = max(int(most), 1)
        if self.chance(0.5):
            return self.pick(*(n for n in SHORT if n <= most))
        return self.long(most)

    def long(self, most):
        n = self.rng.randint(most // 3 + 1, max(most, 1))
        return n - n % 16 + self.pick(-1, 0, 0, 0, 1) if n > 32 and self.chance(0.5) else n

    def shape(self, rank=None):
        rank = self.pick(0, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4) if rank is None else rank
        shape = []
        for left in range(rank, 0, -1):
            room = self.room // math.prod(shape)
            shape.append(self.length(1.5 * room ** (1 / left)) if left > 1 else self.long(room))
        if shape and self.chance(0.03):
            shape[0] = 0
        if self.chance(0.5):
            self.rng.shuffle(shape)
        return tuple(reversed(shape))

    def value(self, is_fit=lambda x: True):
        """Recent ones are likelier."""
        options = [x for x in self.values if is_fit(x)]
        if not options:
            raise Unfit
        return options[-1] if self.chance(0.6) else self.pick(*options[-4:], *options[-8:])

    def partner(self, x, shape=None):
        """A value that broadcasts to the shape."""
        shape = x.shape if shape is None else tuple(shape)

        def is_fit(y):
            pairs = zip(y.shape[::-1], shape[::-1], strict=False)
            return y is not x and y.kind != "c" and y.ndim <= len(shape) and all(m in (1, n) for m, n in pairs)

        if self.chance(0.6) and any(map(is_fit, self.values)):
            return self.value(is_fit)
        if self.chance(0.4):
            shape = [self.pick(1, n) for n in shape][self.pick(0, 0, 1) :]
        return self.operand(shape, x.dtype if self.chance(0.85) else None)

    def operand(self, shape, dtype=None):
        """A new argument of this shape, which may lie in another order."""
        order = self.rng.sample(range(len(shape)), len(shape))
        if self.chance(0.7) or order == sorted(order):
            return self.argument(shape, dtype)
        source = self.argument([shape[i] for i in order], dtype)
        return self.let(f"{source}.transpose{tuple(np.argsort(order).tolist())}")

    # Statements

    def name(self, prefix):
        return f"{prefix}{next(self.draft.numbers)}"

    def run(self, text):
        with np.errstate(all="ignore"):
            exec(text, self.draft.examples)

    def shape_of(self, expression):
        return np.shape(eval(expression, self.draft.examples))

    def named(self, prefix, expression, contents=None):
        """A value that no statement here assigns."""
        self.run(f"{(name := self.name(prefix))} = {expression}")
        return Value(name, np.asarray(self.draft.examples[name]), contents)

    def argument(self, shape, dtype=None, contents=None):
        if math.prod(shape) > 4 * self.room * self.runs:
            raise Unfit
        flavour = self.draft.flavour
        dtype = dtype or (self.draft.dtype if self.chance(0.8) else self.pick(*flavour.dtypes))
        contents = contents or self.pick(*flavour.contents)
        recipe = f"array{(str(dtype), tuple(shape), contents, self.rng.randrange(1000))}"
        x = self.named("a", recipe, contents)
        self.draft.arguments[x] = recipe
        return x

    def do(self, statement):
        self.run(statement)
        self.lines += statement.splitlines()

    def let(self, expression):
        x = self.named("v", expression)
        if x.size > 4 * self.room or x.ndim > 6:
            raise Unfit
        self.lines.append(f"{x} = {expression}")
        return x

    def unpack(self, expression, number):
        names = [self.name("v") for _ in range(number)]
        self.do(f"[{', '.join(names)}] = {expression}")
        return [Value(name, np.asarray(self.draft.examples[name])) for name in names]

    def define(self, inner, parameters, result):
        """Adds the function whose body `inner` has written, and gives its name."""
        name, body = self.name("g"), "".join(f"\n    {line}" for line in [*inner.lines, f"return {result}"])
        self.do(f"def {name}({', '.join(map(str, parameters))}):{body}")
        return name

    def reads(self, candidates):
        names = set(re.findall(r"\w+", " ".join(self.lines)))
        return [x for x in candidates if x.name in names]

    def unread(self):
        mentions = Counter(re.findall(r"\w+", " ".join(self.lines)))
        return [x for x in self.own if mentions[x.name] == 1]

    def tamed(self, x):
        """Small again, if it has grown."""
        if x.kind == "b" or (x.kind in "iu" and "special" in self.draft.flavour.contents):
            return x
        sizes = np.abs(x.example.astype(complex if x.kind == "c" else float))
        largest = sizes[sizes < 1e30].max(initial=0)
        if largest <= _LARGEST_ELEMENT:
            return x
        if x.kind != "c" and x.is_whole and (x.kind != "f" or largest < 2**22) and not self.draft.flavour.is_smooth:
            return self.let(f"{x} % 7")
        return self.let(f"{x} * {2.0 ** -int(math.log2(largest))}")

    @contextmanager
    def attempt(self):
        """Takes the statements back if a step is unfit, or NumPy refuses it."""
        before = list(self.lines), list(self.own), list(self.writable)
        try:
            yield
        except (Unfit, TypeError, ValueError, IndexError, OverflowError, tg.UnsupportedError):
            self.lines, self.own, self.writable = before

    def grow(self, steps):
        """Adds about so many values."""
        flavour, wanted = self.draft.flavour, len(self.own) + steps
        for attempt in range(4 * steps + 3):
            if len(self.own) >= wanted:
                return
            is_block = self.depth > 0 and flavour.blocks and self.chance(0.12)
            self.plan = self.plan if attempt < 3 else []
            step = self.plan[0] if self.plan else self.pick(*(flavour.blocks if is_block else flavour.steps))
            with self.attempt():
                made = step(self, self.value(lambda x, step=step: x.kind in getattr(step, "kinds", "biuf")))
                values = [self.let(made)] if isinstance(made, str) else made or []
                self.own += [self.tamed(x) for x in values]
                self.plan = [] if values else self.plan


def takes(kinds):
    """Marks a step with the kinds of dtype that it can start from. Those of other steps are the real ones."""

    def mark(step):
        step.kinds = kinds
        return step

    return mark
