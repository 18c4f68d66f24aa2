"""Everything that needs a real GPU, within 8 minutes: the GPU tests, two benchmarks, and NCCL on all GPUs.

    python benchmarks/gpu.py [--report gpu-report.md] [--no-tests]

One is beside JAX and torch.compile, and the other sets each of cuDNN's operations beside our own kernels.
Each part runs in a process of its own with a time limit, and whatever it finished by then goes into the report.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from cudnn_layers import LAYERS, with_gradients
from libraries import LIBRARIES, Library, leaves, tree_map
from workloads import WORKLOADS, Data

ROOT = Path(__file__).resolve().parent.parent
# In seconds. With the time that each has to sum up when it is stopped, they add up to less than 8 minutes.
LIMITS, GRACE = {"tests": 165, "tracegrad": 45, "cudnn": 35, "jax": 55, "inductor": 100, "nccl": 45}, 5
# These test the simulation, which needs no GPU.
NOT_ON_HARDWARE = ("tests/gpu/driver", "tests/gpu/test_simulator*", "tests/gpu/test_sabotaged*")
PEERS = ("jax", "inductor")
COPY = "device-to-device copy"
# Each takes a float32 matrix, and moves this many times its bytes at least.
STREAMING: dict[str, tuple[int, Callable[[Library, Any], Any]]] = {
    "scale": (2, lambda lib, x: 2 * x + 1),
    "tanh": (2, lambda lib, x: lib.xp.tanh(x) * x),
    "softmax": (2, lambda lib, x: lib.softmax(x)),
    "transpose": (2, lambda lib, x: x.T + x),
    "sum": (1, lambda lib, x: (x * x).sum()),
    "row sums": (1, lambda lib, x: x.sum(1)),
    "column sums": (1, lambda lib, x: x.sum(0)),
}
PROGRAMS = ("gelu", "cross_entropy", "layer_norm", "nbody", "matmul", "mlp", "per_example", "transformer")


def on_device(name: str) -> Library:
    """With no TF32 anywhere, so that all compute the same thing."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    lib = LIBRARIES[name]()
    if name == "tracegrad":
        import tracegrad as tg

        tg.config.warn_float64 = False
        lib.put, lib.wait, lib.fetch = (
            partial(tg.device_put, device="cuda"),
            lambda _: tg.cuda.synchronize(),
            np.asarray,
        )
        lib.version = f"{tg.__version__} on {tg.cuda.current_stream().device!r}"
    elif name == "jax":
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        gpu = jax.devices("gpu")[0]
        lib.put, lib.fetch, lib.version = lambda x: jax.device_put(x, gpu), np.asarray, jax.__version__
    else:
        import torch

        lib.put, lib.wait = lambda x: torch.from_numpy(np.array(x)).cuda(), lambda _: torch.cuda.synchronize()
        lib.fetch, lib.version = lambda x: x.cpu().numpy(), torch.__version__
        # Workloads share their outermost code, and Dynamo would try each earlier one's guards on every call.
        lib.jit = lambda f, jit=lib.jit: torch.compiler.reset() or jit(f)
    return lib


def seconds_a_call(call: Callable[[], Any], wait: Callable[[Any], Any], burst: float) -> float:
    """The median of 5 bursts. Calls are queued one behind another, and the burst waits once."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            out = call()
        wait(out)
        return (time.perf_counter() - start) / calls

    calls = max(1, min(int(burst / timed(3)), 2000))
    return statistics.median(timed(calls) for _ in range(5))


def measure(name: str, side: int, scale: float, burst: float, programs: tuple[str, ...] = PROGRAMS) -> Iterator[dict]:
    lib = on_device(name)
    yield {"version": lib.version}
    matrix = lib.put(np.random.default_rng(0).standard_normal((side, side), np.float32))
    if name == "tracegrad":
        yield {"work": COPY, "seconds": seconds_a_call(partial(_copy, matrix, matrix + 0), lib.wait, burst)}
    builders = {work: lambda f=f: (lambda x: f(lib, x), (matrix,)) for work, (_, f) in STREAMING.items()}
    builders |= {work: partial(_workload, lib, work, scale) for work in programs}
    for work, build in builders.items():
        yield _timed(lib, work, build, burst)


def measure_cudnn(size: int, burst: float) -> Iterator[dict]:
    """cuDNN's go first, so that a slow kernel of ours cannot use up their time."""
    import tracegrad as tg

    lib = on_device("tracegrad")
    yield {"version": tg.dnn.version(raises=False)}
    for mode in ("require", "off"):
        with tg.config(cudnn=mode):
            for layer in LAYERS:
                yield _timed(lib, f"{layer}, {mode}", partial(with_gradients, layer, size), burst)


def _timed(lib: Library, work: str, build: Callable[[], Any], burst: float) -> dict:
    try:
        function, args = build()
        call = partial(lib.jit(function), *args)
        norms = [float(np.linalg.norm(lib.fetch(leaf).astype(float).ravel())) for leaf in leaves(call())]
        return {"work": work, "seconds": seconds_a_call(call, lib.wait, burst), "norms": norms}
    except Exception as error:
        return {"work": work, "error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}


def _workload(lib: Library, name: str, scale: float) -> tuple[Callable[..., Any], Any]:
    function, args = WORKLOADS[name].build(lib, Data(scale))
    return function, tree_map(lib.put, args)


def _copy(source: Any, target: Any) -> None:
    from tracegrad.cuda import current_stream, transfers

    transfers.copy(current_stream(), target.contents.address, source.contents.address, source.nbytes)


def run(part: str, *command: str, ranks: int = 0) -> tuple[str, str]:
    """What it printed, and how it ended if not well."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRACEGRAD_TEST_GPU": "real", "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    launcher = [shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"]
    command = (*([*launcher, "-n", str(ranks)] if ranks > 1 else []), sys.executable, *command)
    with TemporaryFile("w+", errors="replace") as output, TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=errors, start_new_session=True
        )
        is_late = _wait_or_stop(process, LIMITS[part])
        output.seek(0)
        errors.seek(0)
        last = (errors.read().strip().splitlines() or [f"exit status {process.returncode}"])[-1]
        return output.read(), f"stopped after {LIMITS[part]} s" if is_late else last if process.returncode else ""


def _wait_or_stop(process: subprocess.Popen, limit: float) -> bool:
    """Whether it was late. An interrupt lets pytest name its failures; no worker may go on into the next timings."""
    try:
        process.wait(limit)
        return False
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return True
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def table(results: dict[str, dict[str, dict]], side: int) -> list[str]:
    """A peer's time counts only if the norms of its results are ours."""
    ours, speeds = results["tracegrad"], []
    copy = ours.get(COPY, {}).get("seconds")
    lines = [f"A copy moves {8 * side**2 / copy / 1e9:,.0f} GB/s, read and written together.", ""] if copy else []
    lines += [
        "| Work | tracegrad, µs | Share of a copy's bandwidth | JAX | torch.compile | Speed |",
        "|---|" + "--:|" * 5,
    ]
    for work in (*STREAMING, *PROGRAMS):
        own, cells, times = ours.get(work, {}), [], []
        for result in (own, *(results[peer].get(work, {}) for peer in PEERS)):
            if "seconds" not in result:
                cells.append(result.get("error", "not run").replace("|", "/"))
            elif "norms" in own and not np.allclose(result["norms"], own["norms"], rtol=2e-3):
                cells.append("disagrees")
            else:
                cells.append(f"{result['seconds'] * 1e6:,.1f}")
                times.append(result["seconds"])
        is_streaming = work in STREAMING and copy and "seconds" in own
        share = f"{STREAMING[work][0] * copy / (2 * own['seconds']):.0%}" if is_streaming else ""
        speed = min(times[1:]) / times[0] if len(times) == 1 + len(PEERS) else None
        speeds += [speed] if speed else []
        lines.append(
            f"| {work} | {cells[0]} | {share} | {cells[1]} | {cells[2]} | {f'{speed:.2f}x' if speed else ''} |"
        )
    if speeds:
        lines += [
            "",
            f"Against the faster peer, in geometric mean over {len(speeds)}: {statistics.geometric_mean(speeds):.2f}x.",
        ]
    return lines


def cudnn_table(results: dict[str, dict]) -> list[str]:
    lines = ["| Layer, with its gradients | cuDNN, µs | Our kernels, µs | Results |", "|---|--:|--:|---|"]
    for layer in LAYERS:
        pair = [results.get(f"{layer}, {mode}", {}) for mode in ("require", "off")]
        cells = [f"{x['seconds'] * 1e6:,.1f}" if "seconds" in x else x.get("error", "not run") for x in pair]
        norms = [x["norms"] for x in pair if "norms" in x]
        verdict = "" if len(norms) < 2 else "agree" if np.allclose(*norms, rtol=2e-3) else "disagree"
        lines.append(f"| {' | '.join(cell.replace('|', '/') for cell in (layer, *cells, verdict))} |")
    return lines


def on_all_gpus() -> tuple[str, str]:
    counted, problem = run("nccl", "-c", "import tracegrad as tg; print(len(tg.devices()) - 1)")
    if problem or not int(counted):
        return "", problem or "there is no GPU"
    try:
        return run("nccl", str(ROOT / "benchmarks" / "gpu_ranks.py"), ranks=int(counted))
    except FileNotFoundError:
        return "", 'there is no mpiexec: pip install "tracegrad[mpi]"'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--side", type=int, default=8192, help="of the matrix that the streaming kernels take")
    parser.add_argument("--scale", type=float, default=4.0, help="stretches the other workloads")
    parser.add_argument("--measure", choices=["tracegrad", "cudnn", *PEERS], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        general = partial(measure, options.measure, options.side, options.scale)
        for result in measure_cudnn(8, burst=0.02) if options.measure == "cudnn" else general(burst=0.05):
            print(json.dumps(result))
        return 0

    lines, problems, results = ["# GPU report", ""], {}, {}
    if not options.no_tests:
        workers = [f"--numprocesses={min(os.cpu_count() or 1, 8)}"] if importlib.util.find_spec("xdist") else []
        skipped = [f"--ignore-glob={pattern}" for pattern in NOT_ON_HARDWARE]
        flags = ("-q", "--tb=short", "--continue-on-collection-errors", *skipped, *workers)
        output, problems["tests"] = run("tests", "-m", "pytest", *flags, "tests/cuda", "tests/cudnn", "tests/gpu")
        lines += ["## Tests", "", "```", *output.splitlines()[-200:], "```", ""]
    lines += ["## Benchmark", ""]
    for name in ("tracegrad", "cudnn", *PEERS):
        sizes = (f"--side={options.side}", f"--scale={options.scale}")
        output, problems[name] = run(name, __file__, f"--measure={name}", *sizes)
        found = [json.loads(line) for line in output.splitlines() if line.startswith("{") and line.endswith("}")]
        results[name] = {result["work"]: result for result in found if "work" in result}
        lines += [f"- {name} {result['version']}" for result in found if "version" in result]
    messages, problems["nccl"] = on_all_gpus()
    lines += [*(f"- {part} did not end well: {problem}" for part, problem in problems.items() if problem), ""]
    lines += [*table(results, options.side), "", *cudnn_table(results["cudnn"]), ""]
    report = "\n".join([*lines, "## NCCL", "", "```", *messages.splitlines(), "```", ""])
    options.report.write_text(report, encoding="utf-8")
    print(report)
    has_errors = any("error" in result for name in ("tracegrad", "cudnn") for result in results[name].values())
    has_failed = any(problems.get(part) for part in ("tests", "tracegrad", "nccl"))
    return int(has_failed or has_errors or "| disagree |" in report)


if __name__ == "__main__":
    sys.exit(main())
