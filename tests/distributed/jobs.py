"""Runs real MPI jobs on this machine."""

import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
_OWN_HASH_ORDER = ("sh", "-c", 'PYTHONHASHSEED=$PMI_RANK exec "$@"', "rank")
_RUN_EACH = "import runpy, sys; paths = sys.argv[1:]; del sys.argv[1:]; [runpy.run_path(path) for path in paths]"


@functools.cache
def _cache():
    """It starts empty. Without it, every rank of every job would compile the runtime's routines again."""
    return tempfile.TemporaryDirectory()


def launch(ranks, *arguments, seconds=300, **environment):
    """`python *arguments` on each rank, or with no launcher if `ranks` is None. A job that hangs is an error."""
    command = [*([MPIEXEC, "-n", str(ranks), *_OWN_HASH_ORDER] if ranks else []), sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TRACEGRAD_CACHE": _cache().name, **environment}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as job:
        try:
            printed = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            raise AssertionError(f"the job hangs, having printed {job.communicate()}") from None
    return subprocess.CompletedProcess(command, job.returncode, *printed)


def run_cases(names):
    """For a script's `globals()`, on every rank: runs each function named case_*, and says so."""
    from tracegrad.distributed import rank

    for name, case in names.items():
        if name.startswith("case_") and (len(sys.argv) == 1 or name in sys.argv):
            gc.collect()  # as in tests/repeatable.py
            gc.freeze()
            case()
            if rank() == 0:
                print(name, flush=True)


def assert_cases_pass(ranks, *scripts):
    """In one job, since starting one costs seconds."""
    paths = [Path(__file__).with_name("ranks") / script for script in scripts]
    done = launch(ranks, "-c", _RUN_EACH, *paths)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(done.stdout.split()) == sum(path.read_text().count("\ndef case_") for path in paths) > 0
