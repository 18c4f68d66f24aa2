"""`save` and `load`."""

from __future__ import annotations

from typing import Any

from tracegrad.configuration.values import parse_device
from tracegrad.errors import TracerError, UnsupportedError
from tracegrad.runtime.residence import named
from tracegrad.saving import container
from tracegrad.saving.container import FilePath, Reader
from tracegrad.saving.description import Description
from tracegrad.saving.nodes import Node, require_well_formed
from tracegrad.saving.restoring import Mismatch, Restorer, difference, same_bits
from tracegrad.trace import active_trace

KIND, VERSION = "checkpoint", 1


def save(path: FilePath, tree: Any) -> None:
    """Writes arrays, plain values, shared variables and random state, with their structure, as a safetensors file.

    The old file at `path` stays whole until the new one is complete.
    """
    _require_untraced("save")
    description = Description(tree)
    container.write(path, KIND, VERSION, description.root, description.arrays())


def load(path: FilePath, *, like: Any = None, into: Any = None, device: str | None = None) -> Any:
    """The tree that `save` wrote; or for another tool's safetensors file, a dict of its arrays.

    like: a tree that the file must match, and whose classes the result has; otherwise they come back as dicts
    into: the same, but its shared variables, random state and objects are restored in place: all, or on an error none
    device: for arrays and new variables; by default that of the template's, or the CPU and `tg.config.device`
    """
    if like is not None and into is not None:
        raise TypeError("give like or into, not both; into rebuilds classes too")
    if device is not None:
        named(device := parse_device(device))
    label, template = ("into", into) if into is not None else ("like", ... if like is None else like)
    if template is not ...:
        _require_untraced(f"load with {label}")
    with container.opened(path) as file:
        try:
            root, names = _foreign(file, template, label) if file.kind is None else (_own(file), None)
            restorer = Restorer(file, device, into is not None, names)
            result = restorer.restore(root, template, label)
        except Mismatch as mismatch:
            raise ValueError("{} does not match {}: {}".format(file.path, *mismatch.args)) from None
    if into is not None and not restorer.has_state:
        raise UnsupportedError("into has no shared variable or random state to restore; use x = tg.load(path, like=x)")
    restorer.commit()
    return result


def _require_untraced(what: str) -> None:
    if active_trace() is not None:
        raise TracerError(f"inside a traced function, {what} would happen once and not on each call; do it outside")


def _own(file: Reader) -> Node:
    root = file.contents(KIND, VERSION)
    with file.parsing():
        require_well_formed(root, file.tensors)
    return root


def _foreign(file: Reader, template: Any, label: str) -> tuple[Node, dict[str, str] | None]:
    """The node that the file would have if `save` had written it, and the file's name for each of that's tensors."""
    if template is ...:
        children = [{"kind": "array", "tensor": name} for name in sorted(file.tensors)]
        return {"kind": "dict", "keys": sorted(file.tensors), "children": children}, None
    description = Description(template, "load", label)
    names, owners, missing = {}, dict[str, str](), []
    for tensor, paths in description.paths.items():
        # Other tools save tied weights under one of their names, or under all.
        found = [path for path in dict.fromkeys(paths) if path in file.tensors]
        if found:
            names[tensor] = found[0]
        elif tensor not in description.optional:
            missing.append(paths[0])
        for path in found:
            if owners.setdefault(path, tensor) != tensor:
                raise Mismatch(label, f"two of its arrays have the name {path!r}")
            if path != found[0] and not same_bits(file.read(path), file.read(found[0])):
                raise Mismatch(label, f"{found[0]!r} and {path!r} are one array, but the file has different values")
    if (extra := sorted(set(file.tensors) - set(owners))) or missing:
        raise Mismatch(label, difference(missing, extra))
    return description.root, names
