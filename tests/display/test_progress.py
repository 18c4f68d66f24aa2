"""On a real pseudo-terminal. Each compilation waits for what it expects to see, so nothing depends on its speed."""

import bdb
import os
import pty
import re
import select
import sys
import termios
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.display import progress
from tracegrad.stages import stage


class Terminal:
    def __init__(self, master, file):
        self.master, self.file, self.output = master, file, b""

    def wait_for(self, text):
        while text.encode() not in self.output:
            assert select.select([self.master], [], [], 60)[0], self.output
            self.output += os.read(self.master, 1 << 16)

    def finish(self):
        """All that was written, and what is left on the line."""
        os.write(self.file.fileno(), b"END")
        self.wait_for("END")
        written, line = self.output.decode().removesuffix("END"), ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        assert not tickers()
        return written, line.strip()


def tickers():
    return [thread for thread in threading.enumerate() if thread.name == "tracegrad progress"]


@pytest.fixture
def terminal(monkeypatch):
    master, slave = pty.openpty()
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "INTERVAL", 0.01)
    monkeypatch.setattr(tg.config, "progress", True)
    with open(slave, "w", encoding="utf-8") as file:

        def attach():  # pytest replaces stderr again between a fixture and its test
            monkeypatch.setattr(sys, "stderr", file)
            return Terminal(master, file)

        yield attach
        monkeypatch.undo()
    os.close(master)


def compile_with(action, name="model"):
    def f(x):
        action()
        return x + 1

    f.__name__ = name
    return tg.jit(f)(np.float64(1))


def test_a_long_compilation_shows_its_stage_and_then_nothing(terminal):
    screen = terminal()

    def action():
        for name in ("first of two", "second"):
            with stage(name):
                screen.wait_for(name)

    assert compile_with(action) == 2
    written, left = screen.finish()
    assert re.search(r"\r\[\d+\.\d s\] Compiling model: [\w ,]*second\r", written)
    assert "\n" not in written and not left


def test_a_short_compilation_shows_nothing(terminal, monkeypatch):
    screen = terminal()
    monkeypatch.setattr(progress, "DELAY", 3600)
    compile_with(lambda: None)
    assert screen.finish() == ("", "")


def test_no_thread_starts_when_it_is_off_or_stderr_is_no_terminal(terminal, monkeypatch, tmp_path):
    screen, seen = terminal(), []
    with tg.config(progress=False):
        compile_with(lambda: seen.extend(tickers()))
    with open(tmp_path / "log", "w") as log:
        monkeypatch.setattr(sys, "stderr", log)
        compile_with(lambda: seen.extend(tickers()))
    for unusable in (log, None):
        monkeypatch.setattr(sys, "stderr", unusable)
        compile_with(lambda: seen.extend(tickers()))
    assert not seen and screen.finish() == ("", "")


def test_ctrl_c_clears_the_line(terminal):
    screen = terminal()

    def action():
        screen.wait_for("Compiling")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compile_with(action)
    assert not screen.finish()[1]


def test_a_name_stays_text_and_fits_the_line(terminal):
    screen = terminal()
    termios.tcsetwinsize(screen.master, (24, 40))
    compile_with(lambda: screen.wait_for("重"), name="\x1b[2J\n" + "重" * 50)
    written, left = screen.finish()
    assert r"\x1b[2J\n重" in written and not left
    assert all(line.isprintable() and len(line) + line.count("重") < 40 for line in written.split("\r"))


def test_threads_take_turns(terminal):
    screen, is_shown, is_compiling, may_end = terminal(), *(threading.Event() for _ in range(3))

    def first():
        screen.wait_for("Compiling first")
        is_shown.set()
        assert is_compiling.wait(60)

    with ThreadPoolExecutor() as pool:
        one = pool.submit(compile_with, first, "first")
        assert is_shown.wait(60)
        two = pool.submit(compile_with, lambda: (is_compiling.set(), may_end.wait(60)), "second")
        assert one.result() == 2
        screen.wait_for("Compiling second")
        may_end.set()
        assert two.result() == 2
    written, left = screen.finish()
    assert written.rindex("Compiling first") < written.index("Compiling second") and not left


def test_a_child_forked_meanwhile_finishes_and_compiles_in_silence(terminal):
    screen, children = terminal(), []

    def action():
        screen.wait_for("Compiling")
        with warnings.catch_warnings(action="ignore"):
            children.append(os.fork())

    is_right = False
    try:
        is_right = compile_with(action) == 2
        if children == [0]:
            is_right = compile_with(lambda: children.extend(tickers())) == 2 and is_right and children == [0]
    finally:
        if children[:1] == [0]:
            os._exit(0 if is_right else 1)
    assert is_right and os.waitpid(children[0], 0)[1] == 0 and not screen.finish()[1]


def test_a_debuggers_prompt_is_left_alone(terminal):
    screen, stopped = terminal(), []

    def action():
        screen.wait_for("Compiling")
        (ticker,) = tickers()
        bdb.Bdb().runcall(ticker.join, 60)
        stopped.append(not ticker.is_alive())

    compile_with(action)
    assert stopped == [True] and not screen.finish()[1]
