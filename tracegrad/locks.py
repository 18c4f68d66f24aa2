"""Locks that nobody waits for in vain, once a fork or the interpreter's exit has ended the threads that held them."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading
import weakref

_IMPORTED_ON_FIRST_USE = ("tracegrad", "llvmlite", "ml_dtypes", "numpy", "safetensors", "scipy")
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """What it guards must be of use at every moment, since its holder may be lost at any."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_what_lost_threads_held() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    _forget_unfinished_imports()


def _forget_unfinished_imports() -> None:
    """A first compilation is mostly imports. Python keeps a lock for each, and leaves those of lost threads held."""
    module_locks = getattr(sys.modules.get("_frozen_importlib"), "_module_locks", {})
    for name, weak in list(module_locks.items()):
        package = name.partition(".")[0]
        is_lost = getattr(weak(), "owner", None) not in (None, threading.get_ident())
        if is_lost and (package in _IMPORTED_ON_FIRST_USE or package in sys.stdlib_module_names):
            del module_locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


def _on_collection(phase: str, details: object) -> None:
    """Python collects garbage between ending its daemon threads and calling the last `__del__` methods."""
    if sys.is_finalizing() and phase == "start":
        _free_what_lost_threads_held()


os.register_at_fork(after_in_child=_free_what_lost_threads_held)
atexit.register(gc.callbacks.append, _on_collection)
