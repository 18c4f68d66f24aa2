"""Small kernels, and short ways to move arrays."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tracegrad.cuda import transfers
from tracegrad.cuda.modules import Module

# add: to[i] = source[i] + amount, in int64, with one thread for each element.
PTX = """
.version 7.8
.target sm_75
.address_size 64

.visible .entry add(.param .u64 to, .param .u64 source, .param .u64 amount)
{
    .reg .b32 %r<4>;
    .reg .b64 %rd<6>;
    ld.param.u64 %rd0, [to];
    ld.param.u64 %rd1, [source];
    ld.param.u64 %rd2, [amount];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.s32 %r3, %r0, %r1, %r2;
    mul.wide.u32 %rd3, %r3, 8;
    add.s64 %rd0, %rd0, %rd3;
    add.s64 %rd1, %rd1, %rd3;
    ld.global.u64 %rd4, [%rd1];
    add.s64 %rd5, %rd4, %rd2;
    st.global.u64 [%rd0], %rd5;
    ret;
}

.visible .entry nothing()
{
    ret;
}
"""
NUMBERS = np.arange(8, dtype=np.int64)


def adder(device):
    """A function that queues `to = source + amount` for blocks of int64."""
    kernel = Module(device, PTX).kernel("add")
    return lambda stream, to, source, amount: kernel.launch(
        stream, 1, to.nbytes // 8, [to.address, source.address, amount]
    )


def put(stream, array=NUMBERS):
    block = stream.device.pool.allocate(array.nbytes, stream)
    transfers.upload(stream, block.address, array)
    return block


def get(stream, block, dtype=np.int64):
    array = np.empty(block.nbytes // np.dtype(dtype).itemsize, dtype)
    transfers.download(stream, array, block.address)
    return array


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_script(source, **environment):
    """The output of a Python process, which must succeed and complain of nothing."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
