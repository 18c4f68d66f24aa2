"""A random program is Python source, which defines a function `f` and its `arguments`."""

from functools import cached_property

import numpy as np

from tests.fuzz import plain
from tracegrad.ir import verify
from tracegrad.trace import Path, record


class Program:
    """Calls `f`, which gives a list of arrays."""

    def __init__(self, source):
        self.source = source
        self._code = compile(source, "<random program>", "exec")

    def __repr__(self):
        return self.source

    def __call__(self, *arguments):
        return self.f(*arguments)

    @cached_property
    def f(self):
        return self._names()["f"]

    @cached_property
    def arguments(self):
        return self._names()["arguments"]

    def in_numpy(self, arguments=None):
        """The results, with Python's loops in place of tracegrad's."""
        names = self._names()
        names["tg"] = plain
        with np.errstate(all="ignore"):
            return [np.asarray(x) for x in names["f"](*arguments or names["arguments"])]

    def traced(self):
        """The graph, and the arrays that it takes."""
        graph, captures, *_ = record(self.f, self.arguments, Path())
        verify(graph)
        return graph, [*self.arguments, *map(np.array, captures)]

    def _names(self):
        names = {}
        exec(self._code, names)
        return names
