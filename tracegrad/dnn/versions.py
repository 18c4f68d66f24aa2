"""Which cuDNN there is."""

from __future__ import annotations


def version(raises: bool = True) -> int:
    """Such as 91301 for 9.13.1. If cuDNN is absent or switched off: `tg.cuda.CudaError`, or -1 without `raises`."""
    from tracegrad import cuda, cudnn

    try:
        return cudnn.version()
    except cuda.CudaError:
        if raises:
            raise
        return -1
