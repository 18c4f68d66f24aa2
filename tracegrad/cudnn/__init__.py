"""cuDNN 9: which operations it takes over (`claims`), what it is asked (`routines`), and the calls that answer.

Importing this loads no library.
"""

from __future__ import annotations

from tracegrad.cudnn import api

__all__ = ["version"]


def version() -> int:
    """Such as 91301 for 9.13.1. It needs no GPU, and raises `tg.cuda.CudaError` if cuDNN is absent or switched off."""
    return api.library().version
