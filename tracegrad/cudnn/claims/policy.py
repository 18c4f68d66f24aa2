"""Whether an operation goes to cuDNN, and what follows if it refuses."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracegrad.cuda.devices import Device
from tracegrad.cuda.driver import CudaError, Unavailable
from tracegrad.cudnn import routines
from tracegrad.cudnn.api import Needless, Refused
from tracegrad.cudnn.handles import Handle, handle_for
from tracegrad.ir import Origin, Shape, Type
from tracegrad.ir.dtypes import is_float
from tracegrad.ops import Expr


@dataclass(frozen=True)
class Policy:
    """Without a `device` no library is loaded: "auto" takes it to be absent, and "require" to be there."""

    mode: str  # as `config.cudnn`
    deterministic: bool
    device: Device | None = None
    refused: frozenset[Hashable] = frozenset()  # the keys of claims

    @property
    def is_required(self) -> bool:
        return self.mode == "require"

    @cached_property
    def handle(self) -> Handle | None:
        try:
            return handle_for(self.device) if self.device else None
        except Unavailable as error:
            if self.is_required:
                raise Unavailable(f'tg.config.cudnn is "require". {error}', error.status) from None
            return None

    def claim(self, what: str, details: Hashable, operands: Sequence[Expr], fuses: bool = False) -> Claim | None:
        """None if the operation is left to our own kernels. It `fuses` if they are sure to do it better."""
        types = ((x.dtype, *(dim if isinstance(dim, int) else None for dim in x.shape)) for x in operands)
        key = (what, details, *types)
        if not is_float(operands[0].dtype) or any(0 in x.shape for x in operands) or key in self.refused:
            return None
        if fuses and not self.is_required:
            return None
        return Claim(self, key) if self.handle or self.is_required else None


@dataclass(frozen=True)
class Claim:
    """An operation that cuDNN is to do. Its gradient has the same `key`, which begins with its name."""

    policy: Policy
    key: tuple[Hashable, ...]

    def call(self, routine: routines.Routine, operands: Sequence[Expr], *shapes: Shape) -> list[Expr]:
        """For results of the last operand's dtype."""
        return routines.emit(routine, self.key, operands, [Type(operands[-1].dtype, shape) for shape in shapes])


def tolerate(refusal: Refused, mode: str, key: tuple[Hashable, ...], origin: Origin) -> None:
    """Raises unless our own kernels may step in."""
    if mode == "require" and not isinstance(refusal, Needless):
        raise CudaError(
            f'tg.config.cudnn is "require", but cuDNN refuses the {key[0]} at {origin}. {refusal} '
            'With "auto", tracegrad\'s own kernels do what cuDNN cannot.',
            refusal.status,
        ) from None
