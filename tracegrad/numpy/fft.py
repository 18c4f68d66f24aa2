"""`numpy.fft`, whose results are traced arrays inside a trace."""

from typing import TYPE_CHECKING

import tracegrad.numpy.frequencies  # noqa: F401 (it extends two of the functions)
from tracegrad.numpy.mirror import module_hooks

if TYPE_CHECKING:
    from numpy.fft import *  # noqa: F403

__getattr__, __dir__ = module_hooks(__name__)
