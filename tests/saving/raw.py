"""Looks inside a file of either kind."""

from tracegrad.saving import container


def read_raw(path, kind, newest):
    """The contents and the arrays that `container.write` was given, checked."""
    with container.opened(path) as file:
        return file.contents(kind, newest), {name: file.read(name) for name in file.tensors}
