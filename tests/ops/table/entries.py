"""How the table's entries are written.

An entry's function gives one result or a tuple of them. Arguments keep clear of kinks, where differences say nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Entry(NamedTuple):
    function: Callable
    args: tuple
    reference: Callable


TABLE: dict[str, Entry] = {}
rng = np.random.default_rng(0)


def reseed():
    """Each module of the table starts with this, so that its data does not depend on the others."""
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def entry(name, function, *args, reference=None):
    assert name not in TABLE
    TABLE[name] = Entry(function, args, reference or function)


def real(*shape):
    return rng.normal(size=shape)


def between(low, high, *shape):
    return rng.uniform(low, high, shape or (2, 3))


def positive(*shape):
    return between(0.5, 2, *shape)


def ints(*shape, low=-9, high=10):
    return rng.integers(low, high, shape)


def mask(*shape):
    return rng.permutation(np.arange(np.prod(shape)) % 3 != 0).reshape(shape)


def functions(names, module=np):
    """Those that this version of NumPy has."""
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


def each(names, *args, module=np):
    for function in functions(names, module):
        entry(function.__name__, function, *args)


def together(name, several, *args):
    entry(name, lambda *xs: [function(*xs) for function in several], *args)
