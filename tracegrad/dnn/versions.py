"""Which cuDNN there is."""

from __future__ import annotations


def version(raises: bool = True) -> int:
    """The version of cuDNN, such as 91301 for 9.13.1.

    If cuDNN is absent or switched off, this raises `tg.cuda.CudaError`, or without `raises` gives -1.
    """
    from tracegrad import cuda, cudnn

    try:
        return cudnn.version()
    except cuda.CudaError:
        if raises:
            raise
        return -1
