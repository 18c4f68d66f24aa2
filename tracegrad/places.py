"""Names a line of the user's code as the user knows it: `model.py:12`, or `In[3]:2` in a notebook."""

from __future__ import annotations

import os
import sys
from typing import Any


def ipython_shell() -> Any:
    """The running one, or None. IPython is never imported for the sake of asking."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def file_name(file: str) -> str:
    """IPython compiles each cell under a made-up file name, which its own tracebacks hide too."""
    format_code_name = getattr(getattr(ipython_shell(), "compile", None), "format_code_name", None)
    cell = format_code_name and format_code_name(file)
    return cell[1] if cell else file


def place(file: str, line: int) -> str:
    return f"{file_name(file)}:{line}"


def short_place(file: str, line: int) -> str:
    return f"{printable(os.path.basename(file_name(file)))}:{line}"


def printable(text: str) -> str:
    """On one line, with Python's escapes for what is not printable."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
