"""Checks many random programs, and prints a small script for each that fails: `python -m tests.fuzz --seeds 0:1000`."""

import argparse
import re
import sys
from collections import Counter

from tests.fuzz.compare import TARGETS, case_for
from tests.fuzz.shrink import shrink
from tests.fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", required=True, type=lambda text: range(*map(int, text.split(":"))), metavar="A:B")
    parser.add_argument("--target", choices=TARGETS, help="by default each seed picks one")
    parser.add_argument("--no-shrink", action="store_true")
    options, worker, counts = parser.parse_args(), Worker(), Counter()
    for done, seed in enumerate(options.seeds, 1):
        case = worker.run(case_for, seed, options.target)
        counts.update([case.target, case.call, *["slopes"] * case.has_slope])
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
