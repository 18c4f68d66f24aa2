"""Fuzzes the readers of files and settings: `python -m tests.readers [FUZZER[:FIRST]:END]...`, as in `toml:5000`.

Cases run in a child process with limits on its memory and its time, so that a crash is reported with its seed.
"""

import mmap
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import tracegrad as tg
from tests.readers import checkpoints, functions, settings

FUZZERS = {
    "checkpoint_bytes": checkpoints.damaged,
    "checkpoint_nodes": checkpoints.rewritten,
    "other_tools": checkpoints.foreign,
    "function_bytes": functions.damaged,
    "interpreted": functions.interpreted,
    "compiled": functions.compiled,
    "toml": settings.toml,
    "environment": settings.environment,
}
_CPU_SECONDS = 10  # to read a file, which usually takes milliseconds
_MORE_MEMORY = 1 << 30


def _outcome(name, seed, path):
    try:
        return FUZZERS[name](seed, random.Random(f"{name} {seed}"), path) or "read"
    except tg.FileFormatError as error:
        if str(path) in str(error) and len(str(error)) < 20_000:
            return "refused"
        print(f"{name}:{seed}:{seed + 1} has a message that is too long, or names no file: {str(error)[:300]}")
    except (Exception, functions.Unsafe):
        print(f"{name}:{seed}:{seed + 1}", traceback.format_exc(-3)[-1500:])
    return "FAILED"


def _run(name, seeds, path, pipe):
    if os.path.exists("/proc/self/statm"):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + _MORE_MEMORY,) * 2)
    warnings.simplefilter("ignore")
    for seed in seeds:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
        pipe.send(_outcome(name, seed, path))
        sys.stdout.flush()


def fuzz(name, seeds, path):
    """How often each outcome came about."""
    outcomes, context = Counter(), multiprocessing.get_context("fork")
    while seeds[outcomes.total() :]:
        receiving, sending = context.Pipe(duplex=False)
        child = context.Process(target=_run, args=(name, seeds[outcomes.total() :], path, sending))
        child.start()
        sending.close()
        try:
            while True:
                outcomes[receiving.recv()] += 1
        except EOFError:
            child.join()
        if outcomes.total() < len(seeds):
            seed, is_endless = seeds[outcomes.total()], child.exitcode == -functions.ENDLESS
            if not is_endless:
                print(f"{name}:{seed}:{seed + 1} died of signal {-child.exitcode}", flush=True)
            outcomes["ran on and on" if is_endless else "FAILED"] += 1
    return outcomes


def main(arguments):
    tg.config.threads, tg.config.cache = 1, "off"
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, *ends in (argument.split(":") for argument in arguments or [f"{name}:1000" for name in FUZZERS]):
            outcomes = fuzz(name, range(*map(int, ends)), Path(folder, "edited"))
            print(f"{name}:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()), flush=True)
            failures += outcomes["FAILED"]
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
