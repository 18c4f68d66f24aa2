"""Teaches IPython's %autoreload about our decorators.

After `from model import step` and an edit to the file, it updates the old `step` in place, but only if that is a plain
function or a class. One that `jit` or `grad` has wrapped would go on running the old code.
"""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from tracegrad.pickling import Wrapper


def teach_autoreload() -> None:
    rules = getattr(importlib.import_module("IPython.extensions.autoreload"), "UPDATE_RULES", [])
    rules.append((lambda old, new: type(old) is type(new) is Wrapper, _update_wrapper))
    rules.append((lambda old, new: type(old) is type(new) and hasattr(type(old), "_jit_cache"), _update_jitted))


def _update_wrapper(old: Wrapper, new: Wrapper) -> None:
    partial.__setstate__(old, (new.func, new.args, new.keywords, dict(vars(new))))  # type: ignore[attr-defined]


def _update_jitted(old: Any, new: Any) -> None:
    type(old).__init__(old, new._jit_cache.function, new._jit_cache.options)
