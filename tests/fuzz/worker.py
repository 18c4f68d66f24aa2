"""Runs programs in a process of their own, since a fault may be a crash or a hang."""

import gc
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

from tests.fuzz.compare import failure_of


class Worker:
    def __init__(self):
        os.environ.update(OPENBLAS_NUM_THREADS="1", TRACEGRAD_CACHE="off")  # which the process inherits
        self._pool = None

    def run(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"), _prepare)
        return self._pool.submit(function, *arguments).result()

    def failure(self, case):
        try:
            return self.run(failure_of, case)
        except BrokenProcessPool:
            self._pool = None
            return "the process crashed or hung"


def _prepare():
    warnings.simplefilter("ignore")
    gc.freeze()
    gc.set_threshold(50_000)
