"""NVIDIA's assembler, which needs no GPU: it judges our PTX, and says what each kernel takes."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    registers: int
    shared_bytes: int
    spills: int  # bytes stored and loaded
    stack_bytes: int


class Refused(Exception):
    pass


@cache
def executable():
    in_wheels = (path for folder in sys.path for path in sorted(Path(folder).glob("nvidia/*/bin/ptxas")))
    if found := next(in_wheels, None) or shutil.which("ptxas"):
        return str(found)
    raise FileNotFoundError("ptxas is not on the path; `pip install nvidia-cuda-nvcc` provides it")


def assemble(ptx, arch):
    """The `Usage` of each kernel, by name."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.ptx")
        source.write_text(ptx)
        command = [executable(), "--verbose", f"--gpu-name={arch}", f"--output-file={os.devnull}", source]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise Refused(result.stdout)
    sections = re.split(r"Compiling entry function '([^']+)'", result.stdout)
    return {name: _usage(text) for name, text in zip(sections[1::2], sections[2::2], strict=True)}


def _usage(text):
    """A kernel's section also covers the functions that it calls."""

    def total(unit):
        return sum(map(int, re.findall(rf"(\d+) {unit}", text)))

    return Usage(total("registers"), total("bytes smem"), total("bytes spill"), total("bytes stack frame"))
