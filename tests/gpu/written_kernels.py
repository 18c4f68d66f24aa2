"""Runs kernels that are written as PTX text, for the tests of the simulator itself."""

import numpy as np

from tests.gpu.simulator import Memory, Program

REGISTERS = ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<8>, %t, %b, %i; .reg .b64 %d<8>, %a<8>, %x<8>;"


def module(body, buffers=1, preamble=""):
    """%t is the thread, %b the block and %i the global index. %a0 is the first buffer, and %x0 its %i-th word."""
    parameters = ", ".join(f".param .u64 a{i}" for i in range(buffers))
    start = "mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %i, %ntid.x; mad.lo.u32 %i, %b, %i, %t;"
    start += "".join(f"ld.param.u64 %a{i}, [a{i}]; mad.wide.u32 %x{i}, %i, 4, %a{i};" for i in range(buffers))
    header = ".version 8.6\n.target sm_100\n.address_size 64"
    return f"{header}\n{preamble}\n.visible .entry k({parameters})\n{{\n{REGISTERS}\n{start}\n{body}\nret;\n}}\n"


def run(body, *arrays, blocks=1, threads=32, preamble="", **options):
    """The arrays afterwards. A number in place of one stands for that many unwritten words."""
    memory = Memory()
    like = [np.empty(x, np.uint32) if isinstance(x, int) else x for x in arrays]
    addresses = [memory.allocate(x.nbytes) for x in like]
    for address, array in zip(addresses, arrays, strict=True):
        if not isinstance(array, int):
            memory.write(address, array)
    Program(module(body, len(arrays), preamble)).launch(memory, "k", blocks, threads, addresses, **options)
    return [np.frombuffer(memory.read(at, x.nbytes), x.dtype) for at, x in zip(addresses, like, strict=True)]


def words(count, value=0):
    return np.full(count, value, np.uint32)
