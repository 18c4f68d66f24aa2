"""Arrays beside memory that cannot be touched, so that an access beyond them crashes."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect


def between_guard_pages(array, at_end):
    """A copy that touches an inaccessible page, just after its end or just before its start."""
    inside = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        assert _protect(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (inside - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
