"""Time what a new process pays once: importing tracegrad after NumPy, and the first compilation."""

from __future__ import annotations

import statistics
import subprocess
import sys

PROBE = """
import time
marks = [time.perf_counter()]
import numpy
marks.append(time.perf_counter())
import tracegrad
marks.append(time.perf_counter())
tracegrad.jit(lambda x: x * 3.0 - 1.0)(numpy.ones(5))
marks.append(time.perf_counter())
print(*numpy.diff(marks))
"""

if __name__ == "__main__":
    runs = [subprocess.check_output([sys.executable, "-c", PROBE], text=True).split() for _ in range(15)]
    for stage, name in enumerate(["import numpy", "then import tracegrad", "then the first jitted call"]):
        print(f"{name:28}{statistics.median(float(run[stage]) for run in runs) * 1e3:6.0f} ms")
