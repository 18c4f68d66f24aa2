"""Teaches IPython's %autoreload about our decorators.

After `from model import step` and an edit to the file, it updates the old `step` in place, but only if that is a plain
function or a class. One that `jit` or `grad` has wrapped would go on running the old code.
"""

from __future__ import annotations

import importlib
import os
from types import FunctionType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def teach_autoreload() -> None:
    autoreload = importlib.import_module("IPython.extensions.autoreload")
    getattr(autoreload, "UPDATE_RULES", []).insert(0, (_are_wrapped_alike, _update))


def _are_wrapped_alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new) or old is new:
        return False
    if type(old) is FunctionType:
        return old.__code__ is new.__code__ and old.__code__.co_filename.startswith(_PACKAGE)
    return hasattr(type(old), "_jit_cache")


def _update(old: Any, new: Any) -> None:
    vars(old).clear()
    vars(old).update(vars(new))
    if type(old) is FunctionType:
        for ours, theirs in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            ours.cell_contents = theirs.cell_contents
    else:
        type(old).__init__(old, new._jit_cache.function, new._jit_cache.options)
