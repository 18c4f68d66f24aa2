"""The benchmark's programs spill no registers, and the hardware command's own code runs."""

import importlib
import os
import subprocess
import time
from pathlib import Path

import pytest

import tracegrad as tg
from tests.gpu.compare import assert_assembles

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NAMES = (
    "logistic hierarchical polynomial gelu cross_entropy layer_norm nbody mlp hessian_vector per_example transformer"
)


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("TRACEGRAD_CACHE", "off")
    return importlib.import_module("gpu")


@pytest.mark.parametrize("name", [*NAMES.split(), "ode", "heat", "lstm"])
def test_no_spills(command, name):
    function, args = command.WORKLOADS[name].build(command.LIBRARIES["tracegrad"](), command.Data(1.0))
    kernels = assert_assembles(function, *args)
    assert kernels and not any(kernel.spills for kernel in kernels.values())


def test_the_report_compares_only_results_that_agree(command, gpu):
    with tg.config(warn_float64=False):
        ours = {
            x["work"]: x for x in command.measure("tracegrad", 32, 0.02, burst=0, programs=("gelu",)) if "work" in x
        }
    slower = {work: {**result, "seconds": 2 * result["seconds"]} for work, result in ours.items()}
    wrong = {**slower, "sum": {**slower["sum"], "norms": [0.0]}}
    report = "\n".join(command.table({"tracegrad": ours, "jax": slower, "inductor": wrong}, 32))
    assert "geometric mean over 7: 2.00x" in report and report.count("disagrees") == 1


def test_the_report_sets_each_of_cudnns_operations_beside_our_kernels(command, gpu, monkeypatch):
    monkeypatch.setattr(command, "seconds_a_call", lambda *_: 1.0)
    with tg.config(warn_float64=False):
        results = {x["work"]: x for x in command.measure_cudnn(1, burst=0) if "work" in x}
    results["softmax, off"]["norms"][0] *= 2
    verdicts = [line.split("|")[-2].strip() for line in command.cudnn_table(results)[2:]]
    assert verdicts == ["disagree" if layer == "softmax" else "agree" for layer in command.LAYERS]


def test_a_late_part_is_interrupted_so_that_it_can_sum_up(command, monkeypatch):
    def wait(process, timeout=None, wait=subprocess.Popen.wait):
        if timeout != command.LIMITS["tests"]:
            return wait(process)
        while not os.path.getsize(f"/proc/{process.pid}/fd/1"):
            time.sleep(0.01)
        raise subprocess.TimeoutExpired("", timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    script = """
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    os.write(1, b"started ")
    [time.sleep(0.01) for _ in range(6000)]
except KeyboardInterrupt:
    print("summary")
"""
    output, problem = command.run("tests", "-c", script)
    assert output.split() == ["started", "summary"] and problem.startswith("stopped")
