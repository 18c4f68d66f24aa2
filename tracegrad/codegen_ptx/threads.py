"""A kernel under construction, with what a GPU's threads have beyond a plain function."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracegrad.loops.llvm import BOOL, I32, I64, PTR, U32, U64, VOID, Function, Module, Reg, Ty, ty

WARP = 32
_GLOBAL, _SHARED = 1, 3  # address spaces


class Threads(Function):
    """Its arguments are as `plan.Launch` says. `finish` adds it to the module."""

    def __init__(self, module: Module, buffers: int, integers: int, threads: int) -> None:
        super().__init__(module, VOID, [PTR] * (1 + buffers) + [I64] * integers)
        self.threads, self.shared_bytes = threads, 0
        self.record, self.addresses, self.integers = self.args[0], self.args[1 : 1 + buffers], self.args[1 + buffers :]
        self.thread, self.block, self.blocks = (self._special(name) for name in ("tid", "ctaid", "nctaid"))

    def _special(self, name: str) -> Reg:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32)

    def finish(self, prefix: str = "kernel") -> str:
        return self.module.add_unique(prefix, self, convention="ptx_kernel")

    def shared(self, element: Ty, count: int) -> Reg:
        """Memory of the block's own, aligned to 16 bytes. A kernel may have 48 KiB."""
        size = -(-max(count, 1) * element.bytes // 16) * 16
        name = f"shared_{self.shared_bytes}_{size}"  # each kernel that names it gets one of its own
        self.shared_bytes += size
        return self.module.unset_data(self, name, size, _SHARED)

    def barrier(self) -> None:
        """Waits for the block's other threads, and orders memory among them."""
        self.assembly("barrier.sync 0;", VOID, "~{memory}")

    def warp_barrier(self) -> None:
        self.assembly("bar.warp.sync -1;", VOID, "~{memory}")

    def shuffle(self, mode: str, value: Reg, operand: Reg | int) -> Reg:
        """Another lane's scalar, by PTX's `mode`: "bfly", "up", "down" or "idx". The whole warp must take part."""
        if value.ty is BOOL:
            return self.shuffle(mode, value.to(U32), operand) != 0
        bits = value.view(ty("uint", value.ty.bits, 1))
        if bits.ty.bits == 64:
            low, high = (self.shuffle(mode, half.to(U32), operand).to(U64) for half in (bits, bits >> 32))
            return (low | (high << 32)).view(value.ty)
        words = (self.const(I32, -1), bits.to(U32), self.coerce(operand, I32), self.const(I32, 31 * (mode != "up")))
        return self.call(f"llvm.nvvm.shfl.sync.{mode}.i32", U32, *words).to(bits.ty).view(value.ty)

    def atomic(self, operation: str, address: Reg, value: Reg) -> Reg:
        """PTX's "add", "max" or "min" on global memory, for 32 and 64 bits. Gives the old value.

        A float32 sum takes subnormal numbers for zero.
        """
        is_float, bits = value.ty.kind == "float", value.ty.bits
        kind = "f" if is_float else "u" if operation == "add" or value.ty.kind == "uint" else "s"
        register = ("f" if bits == 32 else "d") if is_float else "r" if bits == 32 else "l"
        text = f"atom.global.{operation}.{kind}{bits} $0, [$1], $2;"
        return self.assembly(text, value.ty, f"={register},l,{register},~{{memory}}", self._global(address), value)

    def compare_and_swap(self, address: Reg, expected: Reg, new: Reg) -> Reg:
        """For integers of 32 and 64 bits in global memory. Gives the old value."""
        register = "r" if new.ty.bits == 32 else "l"
        text, constraints = f"atom.global.cas.b{new.ty.bits} $0, [$1], $2, $3;", f"={register},l,{register},{register}"
        return self.assembly(text, new.ty, f"{constraints},~{{memory}}", self._global(address), expected, new)

    def _global(self, address: Reg) -> Reg:
        return self.address_in(address, _GLOBAL)

    def leave_if_failed(self) -> None:
        failed = self.assembly("ld.volatile.global.u64 $0, [$1];", I64, "=l,l,~{memory}", self._global(self.record))
        with self.when(failed != 0, unlikely=True):
            self.ret()

    def fail(self, check: int, value: Reg) -> None:
        """Ends this thread. Those that go on learn of it from `leave_if_failed`, after a barrier."""
        with self.when(self.compare_and_swap(self.record, self.const(I64, 0), self.const(I64, check)) == 0):
            self.store(value.to(I64), self.record.offset(1, I64))
        self.assembly("membar.gl;", VOID, "~{memory}")
        self.ret()

    def combine_group(
        self, values: Sequence[Reg], size: int, combines: Sequence[Callable[[Reg, Reg], Reg]]
    ) -> list[Reg]:
        """Folds each scalar across `size` neighbouring threads, a power of two. The first of them gets the results."""
        totals = self._fold_lanes(list(values), min(size, WARP), combines)
        if size <= WARP:
            return totals
        warps, lane = size // WARP, self.thread & (WARP - 1)
        wide = [x.to(U32) if x.ty is BOOL else x for x in totals]
        boards = [self.shared(x.ty, self.threads // WARP) for x in wide]
        with self.when(lane == 0):
            for x, board in zip(wide, boards, strict=True):
                self.store(x, board.offset(self.thread >> 5, x.ty))
        self.barrier()
        place = ((self.thread >> 5) & -warps) + (lane & (warps - 1))
        read = [self.load(x.ty, board.offset(place, x.ty)) for x, board in zip(wide, boards, strict=True)]
        self.barrier()  # before the next row writes the boards again
        return self._fold_lanes(
            [x != 0 if was.ty is BOOL else x for x, was in zip(read, totals, strict=True)], warps, combines
        )

    def _fold_lanes(self, values: list[Reg], size: int, combines: Sequence[Callable[[Reg, Reg], Reg]]) -> list[Reg]:
        while size := size // 2:
            values = [combine(x, self.shuffle("bfly", x, size)) for x, combine in zip(values, combines, strict=True)]
        return values
