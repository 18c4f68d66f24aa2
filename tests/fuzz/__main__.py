"""Checks many random programs, and prints a small script for each that fails: `python -m tests.fuzz --seeds 0:1000`."""

import argparse
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

from tests.fuzz.compare import TARGETS, case_for, failure_of
from tests.fuzz.shrink import shrink


class Worker:
    """A process of its own, since a fault may be a crash or a hang."""

    def __init__(self):
        self._pool = None

    def failure(self, case):
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"))
        try:
            return self._pool.submit(failure_of, case).result()
        except BrokenProcessPool:
            self._pool = None
            return "the process crashed or hung"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", required=True, type=lambda text: range(*map(int, text.split(":"))), metavar="A:B")
    parser.add_argument("--target", choices=TARGETS, help="by default each seed picks one")
    parser.add_argument("--no-shrink", action="store_true")
    options, worker, counts = parser.parse_args(), Worker(), Counter()
    warnings.simplefilter("ignore")
    for done, seed in enumerate(options.seeds, 1):
        case = case_for(seed, options.target)
        counts.update([case.target, *["dynamic"] * case.dynamic])
        if failure := worker.failure(case):
            counts["failed"] += 1
            print(f"# Seed {seed}: {failure}", flush=True)
            if not options.no_shrink:
                print(shrunk(case, failure, worker), flush=True)
        if done % 50 == 0 or done == len(options.seeds):
            print(f"# {done} programs: {dict(counts)}", flush=True)
    return counts["failed"] > 0


def shrunk(case, failure, worker):
    def kind(failure):
        return re.match(r"[^\d:]*", failure or "")[0]

    source = shrink(case.source, lambda source: kind(worker.failure(case._replace(source=source))) == kind(failure))
    return f"# {worker.failure(case := case._replace(source=source))}\n{case}"


if __name__ == "__main__":
    sys.exit(main())
