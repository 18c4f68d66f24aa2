"""Every elementwise operation and conversion, as PTX: ptxas takes it, and it agrees with NumPy."""

import numpy as np
import pytest

from tests.cuda.helpers import get, put
from tests.gpu.ptxas import assemble
from tests.loops.accuracy import ORACLES, arguments, worst_error
from tests.loops.kernels import (
    BOOLEAN,
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    assert_identical,
    random_values,
    special_operands,
)
from tests.loops.test_conversions import in_range, samples
from tests.loops.test_elementwise import COMPARISONS, exact_ufuncs
from tests.random.test_keys import textbook_philox
from tracegrad.codegen_ptx.target import architecture, new_module, to_ptx
from tracegrad.codegen_ptx.threads import Threads
from tracegrad.cuda.devices import get_device
from tracegrad.cuda.modules import Module
from tracegrad.loops import elementwise
from tracegrad.loops.llvm import BOOL, U8, U64

pytestmark = pytest.mark.usefixtures("gpu")
THREADS = 128
# The oldest GPU has no packed conversions, nor a minimum that keeps NaN, so LLVM writes other code for it.
on_each_target = pytest.mark.parametrize(("lanes", "arch"), [(1, "sm_75"), (4, "sm_90")])


class Kernels:
    """`add` every kernel first; the first call of one compiles them all."""

    def __init__(self, lanes, arch):
        self.lanes, self.arch, self.module, self.program = lanes, arch, new_module(), None

    def add(self, emit, sources, result):
        fn = Threads(self.module, 1 + len(sources), 0, THREADS)
        first = (fn.block * THREADS + fn.thread) * self.lanes
        operands = []
        for dtype, base in zip(sources, fn.addresses[1:], strict=True):
            element = U8 if dtype == BOOLEAN else elementwise.register_type(dtype)
            value = fn.load_aligned(element.vector(self.lanes), base.offset(first, element))
            operands.append(value != 0 if dtype == BOOLEAN else value)
        value = emit(fn, *operands)
        value = value.to(U8) if value.ty.scalar is BOOL else value
        fn.store_aligned(value, fn.addresses[0].offset(first, value.ty.scalar))
        name = fn.finish()
        return lambda *arrays: self._run(name, arrays, result)

    def ufunc(self, name, dtype, arity):
        result = BOOLEAN if name in (*COMPARISONS, "signbit") else dtype
        return self.add(lambda fn, *operands: elementwise.apply(fn, name, dtype, operands), [dtype] * arity, result)

    def _run(self, name, arrays, result):
        device = get_device()
        if self.program is None:
            arch = min(self.arch, architecture(device.architecture))
            ptx = to_ptx(self.module, arch)
            self.program = Module(device, ptx)
            assert name in assemble(ptx, arch)
        stream, blocks = device.stream, -(-len(arrays[0]) // (THREADS * self.lanes))
        length = blocks * THREADS * self.lanes
        out, inputs = (
            device.pool.allocate(length * result.itemsize),
            [put(stream, np.resize(x, length)) for x in arrays],
        )
        self.program.kernel(name).launch(stream, blocks, THREADS, [0, *(x.address for x in (out, *inputs))])
        return get(stream, out, result)[: arrays[0].size]


@on_each_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_operations_and_conversions(dtype, lanes, arch):
    kernels, rng = Kernels(lanes, arch), np.random.default_rng(0)
    ufuncs = {name: kernels.ufunc(name, dtype, getattr(np, name).nin) for name in exact_ufuncs(dtype)}
    casts = {to: kernels.add(lambda fn, x, to=to: elementwise.convert(fn, x, dtype, to), [dtype], to) for to in DTYPES}
    with np.errstate(all="ignore"):
        for name, kernel in ufuncs.items():
            ufunc = getattr(np, name)
            operands = [np.append(x, random_values(dtype, 200, rng)) for x in special_operands(dtype, ufunc.nin)]
            if name == "power":
                operands[1] &= np.iinfo(dtype).max
            elif name in ("maximum", "minimum") and dtype in HALVES + FLOATS:
                operands = [x[(operands[0] != 0) | (operands[1] != 0)] for x in operands]
            assert_identical(kernel(*operands), ufunc(*operands), operands, name)
        values = samples(dtype)
        for to, kernel in casts.items():
            x = in_range(values, to) if dtype in HALVES + FLOATS and to in INTEGERS else values
            assert_identical(kernel(x), x.astype(to), [x], f"conversion to {to}")


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_math_functions_are_within_four_ulp(dtype, lanes, arch):
    kernels, rng = Kernels(lanes, arch), np.random.default_rng(1)
    for name, kernel in {name: kernels.ufunc(name, dtype, oracle.arity) for name, oracle in ORACLES.items()}.items():
        pairs = zip(special_operands(dtype, ORACLES[name].arity), arguments(name, dtype, 400, rng), strict=True)
        operands = [np.append(special, usual) for special, usual in pairs]
        assert worst_error(name, operands, kernel(*operands)) <= 4, name


@on_each_target
@pytest.mark.parametrize("bits", [32, 64])
def test_random_words_in_runs_and_scattered(bits, lanes, arch):
    uint64, key, stream, per_block = np.dtype(np.uint64), 0xFEDCBA9876543210, 0xF123456789ABCDEF, 128 // bits

    def emit(fn, position):
        return elementwise.apply(fn, f"philox{bits}", uint64, [fn.const(U64, key), fn.const(U64, stream), position])

    positions = np.append(
        np.arange(64, dtype=uint64) + 2**34 - 32, np.random.default_rng(0).integers(2**64, size=64, dtype=uint64)
    )
    blocks = np.array([textbook_philox(key, stream, p // per_block) for p in positions.tolist()], "<u4")
    expected = blocks.view(f"<u{bits // 8}")[np.arange(128), positions % per_block]
    np.testing.assert_array_equal(Kernels(lanes, arch).add(emit, [uint64], uint64)(positions), expected)
