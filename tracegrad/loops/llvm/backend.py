"""Hands text to LLVM, for any target."""

from __future__ import annotations

import os
import threading
import weakref
from functools import cache
from typing import Any

import llvmlite.binding as llvm

# LLVM's global context is not thread-safe across a sequence of calls.
lock = threading.RLock()
# A child must not inherit a lock that a compiling thread holds, nor LLVM's state half changed.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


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
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed
