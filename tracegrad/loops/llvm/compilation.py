"""One module on its way to object code. Other threads can start on its first functions while the rest are written."""

from __future__ import annotations

from collections.abc import Callable

from tracegrad.loops.llvm import emission
from tracegrad.loops.llvm.module import Module
from tracegrad.loops.llvm.pieces import LEAST_LINES, optimized_lines, piece, pieces


class Compilation:
    def __init__(self, emitter: emission.Emitter, threads: int) -> None:
        self._emitter, self._threads = emitter, threads
        self._begun: list[Callable[[], bytes]] = []
        self._taken: set[str] = set()
        self._ready: list[str] = []
        self._ready_lines = self._taken_lines = 0
        self.meanwhile: list[Callable[[], object]] = []  # for the caller's thread, once every piece is under way

    def offer(self, module: Module, name: str) -> None:
        """Functions that are finished gather until they are worth a piece."""
        if self._threads > 1 and (lines := optimized_lines(module.definitions[name])):
            self._ready.append(name)
            self._ready_lines += lines
            # While all are busy, larger pieces waste less. But none may hold up the end.
            is_free = emission.backlog() < self._threads
            if self._ready_lines >= (LEAST_LINES if is_free else 3 * LEAST_LINES + self._taken_lines // 16):
                self._begun.append(self._emitter.start(piece(module, self._ready), self._threads))
                self._taken.update(self._ready)
                self._taken_lines += self._ready_lines
                self._ready, self._ready_lines = [], 0

    def finish(self, module: Module, is_awaited: bool) -> Callable[[], list[bytes]]:
        """Gives the function that waits for the object code. If it `is_awaited` at once, that caller takes a piece."""
        # If it is not awaited, later modules bring the small pieces that even out the threads' shares.
        rest = pieces(module, self._threads, self._taken, LEAST_LINES if is_awaited else 3 * LEAST_LINES)
        own = rest[-1] if rest and is_awaited and not self.meanwhile else None
        self._begun += [self._emitter.start(each, self._threads, is_awaited=each is own) for each in rest]
        for work in self.meanwhile:
            work()
        return lambda: [code() for code in self._begun]
