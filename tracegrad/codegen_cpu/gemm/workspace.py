"""Each thread's memory for packed operands. It is made on first use and freed when the thread ends."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import SET_UP, Words
from tracegrad.loops.llvm import I32, I64, PTR, UNOPTIMIZED, VOID, Module

BYTES = 2 << 20  # most of it is never touched; as a huge page it would be no faster
_PAGE_BYTES = 4096


class Workspace(Words):
    """The regions are large enough for the largest blocks that `plan` chooses."""

    NEXT = 0
    # Which block of B is packed here.
    PRODUCT = 1
    B_SOURCE = 2
    B_COLUMNS = 3
    # Where the regions start.
    PACKED_A = 8
    TRANSPOSED_C = (384 << 10) // 8
    RAGGED_C = (640 << 10) // 8
    PACKED_B = (768 << 10) // 8


def define(module: Module) -> None:
    """A thread keeps a stack of workspaces, because products nest: a split one does, and so may an epilogue."""
    module.zeroed_data("workspace_key", 8)

    with module.function("free_workspaces", VOID, (PTR,)) as fn:
        fn.attributes = UNOPTIMIZED
        (workspace,) = fn.args
        with fn.when(workspace != 0):
            fn.call("free_workspaces", VOID, Workspace.NEXT.load(workspace, PTR))
            fn.call("free", VOID, workspace)

    with module.function(SET_UP, I32, (), export=True) as fn:
        fn.attributes = UNOPTIMIZED
        fn.ret(fn.call("pthread_key_create", I32, fn.symbol("workspace_key"), fn.symbol("free_workspaces")))

    with module.function("borrow_workspace", PTR, ()) as fn:  # null if memory has run out
        fn.attributes = UNOPTIMIZED
        key = fn.load(I64, fn.symbol("workspace_key"))
        kept = fn.call("pthread_getspecific", PTR, key)
        with fn.when(kept != 0):
            fn.call("pthread_setspecific", I32, key, Workspace.NEXT.load(kept, PTR))
            fn.ret(kept)
        fresh = fn.call("aligned_alloc", PTR, fn.const(I64, _PAGE_BYTES), fn.const(I64, BYTES))
        with fn.when(fresh != 0):
            Workspace.PRODUCT.store(fresh, 0)
        fn.ret(fresh)

    with module.function("return_workspace", VOID, (PTR,)) as fn:
        fn.attributes = UNOPTIMIZED
        (workspace,) = fn.args
        key = fn.load(I64, fn.symbol("workspace_key"))
        Workspace.NEXT.store(workspace, fn.call("pthread_getspecific", PTR, key))
        fn.call("pthread_setspecific", I32, key, workspace)
