"""Ctrl-C at a known moment."""

import os
import signal
import threading
from contextlib import contextmanager
from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

_handler_of = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))


def native_handler():
    """The address of the function that the system calls on Ctrl-C."""
    return _handler_of(signal.SIGINT)


@contextmanager
def heeding_ctrl_c():
    """A process that a script starts in the background ignores it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def ctrl_c_in_compiled_code():
    """Sent from another thread as soon as a program listens for it, and never if none does or it keeps the GIL."""
    is_over = threading.Event()

    def send(pythons):
        while not is_over.wait(0.02):
            if native_handler() != pythons:
                return os.kill(os.getpid(), signal.SIGINT)

    with heeding_ctrl_c():
        sender = threading.Thread(target=send, args=[native_handler()])
        sender.start()
        try:
            yield
        finally:
            is_over.set()
            sender.join()
