"""`numpy.linalg`, whose results are traced arrays inside a trace."""

from typing import TYPE_CHECKING

from tracegrad.numpy.mirror import module_hooks

if TYPE_CHECKING:
    from numpy.linalg import *  # noqa: F403

__getattr__, __dir__ = module_hooks(__name__)
