"""The per-call allocator."""

import ctypes

import numpy as np
import pytest

from tracegrad.codegen_cpu import allocator, machine, support
from tracegrad.codegen_cpu.abi import KERNEL_PARAMETERS, Context, Status
from tracegrad.configuration import config
from tracegrad.loops.llvm import I32, I64, PTR, VOID


def call(name, *args):
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(args))
    return signature(support.address(name, machine.host()))(*args)


def live_blocks(context):
    blocks, header = [], int(context[Context.ALLOCATIONS])
    while header:
        blocks.append(header + allocator.ALIGNMENT)
        header = ctypes.c_int64.from_address(header + 8 * allocator.Header.NEXT).value
    return sorted(blocks)


@pytest.fixture
def context():
    words = np.zeros(len(Context), np.int64)
    yield words
    call("tg_release", words.ctypes.data)
    assert not words.any()


def test_blocks_are_aligned_separate_and_freed_in_any_order(context):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 63, 64, 1 << 20, *map(int, rng.integers(0, 5000, 40))]
    blocks = {call("tg_allocate", context.ctypes.data, size): size for size in sizes}
    assert len(blocks) == len(sizes)
    for block, size in blocks.items():
        assert block and block % 64 == 0
        ctypes.memset(block, size % 251, size)
    for block in map(int, rng.permutation(list(blocks))):
        size = blocks.pop(block)
        assert ctypes.string_at(block, size) == bytes([size % 251]) * size
        call("tg_free", context.ctypes.data, block)
        assert live_blocks(context) == sorted(blocks)


@pytest.mark.parametrize("size", [-1, -64, -(2**63), 2**63 - 1, 2**50])
def test_impossible_sizes_give_null_which_may_be_freed(context, size):
    assert call("tg_allocate", context.ctypes.data, size) == 0
    call("tg_free", context.ctypes.data, 0)
    assert live_blocks(context) == []


def test_tasks_allocate_concurrently(context):
    host = machine.host()
    module = host.module()
    with module.function("churn", I32, KERNEL_PARAMETERS, export=True) as fn:
        shared, kept, task = fn.args
        dropped = fn.call("tg_allocate", PTR, shared, task % 100)
        fn.store(fn.call("tg_allocate", PTR, shared, task % 100), kept.offset(task, I64))
        fn.call("tg_free", VOID, shared, dropped)
        fn.ret(Status.OK)
    library = machine.Library(host.object_code(module), ["churn"], support.imports(module, host))
    blocks = np.zeros(50_000, np.int64)
    with config(threads=4):
        call("tg_parallel", context.ctypes.data, library["churn"], blocks.ctypes.data, len(blocks), 10**9)
    assert live_blocks(context) == sorted(blocks)


def test_unknown_symbols_are_refused():
    with pytest.raises(KeyError, match="tg_nothing"):
        support.address("tg_nothing", machine.host())
