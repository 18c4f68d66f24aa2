"""Where the library cannot work, it says so."""

import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from tracegrad.codegen_cpu import machine
from tracegrad.codegen_cpu.entry import cpython


@pytest.mark.parametrize("disguise", ["os.name = 'nt'", "sys.implementation.name = 'pypy'"])
def test_another_system_or_interpreter(disguise):
    source = f"import os, sys; {disguise}; import tracegrad"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "ImportError: tracegrad needs CPython on Linux" in done.stderr


def test_another_processor(monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "riscv64-unknown-linux-gnu")
    with pytest.raises(RuntimeError, match="x86-64 and aarch64, not riscv64"):
        machine.host.__wrapped__()


def test_another_layout_of_objects(monkeypatch):
    """A free-threaded build has two more words before an object's type."""
    word = cpython.word
    monkeypatch.setattr(cpython, "word", lambda address, index=0: word(address, max(index - 2, 0)))
    with pytest.raises(RuntimeError, match="standard 64-bit build of CPython"):
        cpython.check_layouts()
