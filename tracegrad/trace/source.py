"""Finds the user's own line, for nodes and for errors."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType, TracebackType

import numpy as np

from tracegrad.errors import TracerError, locate
from tracegrad.places import place

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    contextlib.__file__,  # its decorators stand between the user's line and ours
)
_MISTAKES = (TypeError, ValueError, IndexError, OverflowError, RecursionError)


@cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def user_line() -> tuple[str, int]:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _steps(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback:
        yield traceback
        traceback = traceback.tb_next


def _unwrapped(error: Exception) -> Exception:
    """NumPy reports a traced value that it could not store as a sequence, with our error only as the cause."""
    cause = error.__cause__
    # A `raise ... from` in Python's own `except` would have a context too.
    if not isinstance(cause, TracerError) or error.__context__ is not None or not isinstance(error, ValueError):
        return error
    fix = "" if "tracegrad.numpy" in str(cause) else "; to store it, make the array with `import tracegrad.numpy as np`"
    return TracerError(f"a plain NumPy array cannot hold a traced value: {cause}{fix}")


def _from_scipy_sparse(error: Exception, steps: list[TracebackType]) -> Exception | None:
    """SciPy's sparse functions hide our error, or take a traced value for something else, and blame their input."""
    frames = [x.tb_frame for x in steps if str(x.tb_frame.f_globals.get("__name__")).startswith("scipy.sparse.")]
    if isinstance(error, TracerError) or not frames or frames[-1] is not steps[-1].tb_frame:
        return None
    if not any(type(x).__module__.startswith("tracegrad.") for frame in frames for x in frame.f_locals.values()):
        return None
    return TracerError(f"scipy.sparse cannot take traced values; use the functions of tg.sparse. It said: {error}")


class user_errors:
    """A `with` block whose errors are shown as the user's own: at their line, and with none of our frames."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, _MISTAKES):
            return
        steps = list(_steps(traceback))
        shown = _from_scipy_sparse(error, steps) or _unwrapped(error)
        theirs = [step for step in steps if not _is_library(step.tb_frame.f_code.co_filename)]
        # An error that the user's code raised itself keeps its message.
        if shown is not error or steps[-1] not in theirs:
            file, line = (theirs[-1].tb_frame.f_code.co_filename, theirs[-1].tb_lineno) if theirs else user_line()
            locate(shown, place(file, line))
        trimmed = None
        for step in reversed(theirs):
            trimmed = TracebackType(trimmed, step.tb_frame, step.tb_lasti, step.tb_lineno)
        shown.__traceback__ = trimmed
        if shown is not error:
            raise shown from None
