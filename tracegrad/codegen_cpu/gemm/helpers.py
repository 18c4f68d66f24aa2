"""The table through which the core of the routine calls what only some products need. See the package."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import GEMM_HELPERS, Words
from tracegrad.loops.llvm import PTR, Function, Reg


class Helper(Words):
    """Each is null until it is loaded."""

    PACK = 0
    COPY = 1
    TILE_OF_1_VECTOR = 2
    TILE_OF_2_VECTORS = 3
    TILE_OF_3_VECTORS = 4

    @staticmethod
    def tile(vectors: int) -> Helper:
        return Helper(Helper.TILE_OF_1_VECTOR + vectors - 1)

    def function(self, fn: Function) -> Reg:
        return self.load(fn.symbol(GEMM_HELPERS), PTR)
