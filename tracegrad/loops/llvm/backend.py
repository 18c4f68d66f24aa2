"""Hands text to LLVM, for any target."""

from __future__ import annotations

import threading
import weakref
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tracegrad.loops.llvm.interrupts import uninterrupted


class _Lock:
    """As a `with` block, it also puts off Ctrl-C."""

    def __init__(self) -> None:
        plain = threading.RLock()
        self.acquire, self.release = plain.acquire, plain.release

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        try:
            self.acquire()
        except BaseException:  # from the handler of another signal
            uninterrupted.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self.release()
        uninterrupted.__exit__()


# LLVM's global context is not thread-safe across a sequence of calls.
lock = _Lock()


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def parse(text: str, target: Any, is_optimized: bool = True) -> Any:
    """Ready for the `target` machine to emit. Hold the lock."""
    context = llvm.create_context()
    parsed = llvm.parse_assembly(f'target datalayout = "{target.target_data}"\n{text}', context)
    # The context must outlive the module. Were both garbage in one cycle, the collector would free the module twice.
    weakref.finalize(parsed, lambda kept: None, context)
    parsed.triple = target.triple
    parsed.verify()
    if not is_optimized:
        return parsed
    # The generators write explicit vectors and hoist by themselves; promoting variables is all that is left.
    _promotion().run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed


@cache
def _promotion() -> Any:
    """One serves all modules, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes
