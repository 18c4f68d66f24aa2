"""`endings.py <what rank 1 does> <what the others wait in>`."""

import sys
import threading
import time

import numpy as np

import tracegrad as tg
from tests.interrupts import ctrl_c_in_compiled_code
from tracegrad import distributed as dist

LARGE = np.ones(1 << 20)


def fail():
    raise KeyError("the first error")


def fail_in_a_thread():
    threading.Thread(target=fail).start()
    threading.Event().wait()


def interrupt():
    with ctrl_c_in_compiled_code():
        tg.jit(lambda x: dist.recv(x, 0, tag=9))(1.0)


def leave_unawaited():
    dist.all_reduce(LARGE, wait=False)
    dist.send(LARGE, (dist.rank() + 1) % dist.size(), wait=False)
    dist.recv(LARGE, (dist.rank() + 1) % dist.size(), tag=3, wait=False)


def send_until_it_fails():
    while True:  # one that is buffered before the news comes does not
        dist.send(LARGE, 1)


def finalize():
    from mpi4py import MPI

    MPI.Finalize()


ACTS = {
    "raise": fail,
    "thread": fail_in_a_thread,
    "exit": lambda: sys.exit(1),
    "return": lambda: None,
    "interrupt": interrupt,
    "unawaited": leave_unawaited,
    "finalize": finalize,
    "collective": lambda: tg.jit(dist.all_reduce)(1.0),
    "recv": lambda: dist.recv(1.0, 1),
    "send": send_until_it_fails,
    "unawaited_and_late": lambda: (leave_unawaited(), time.sleep(0.5)),
}
print(f"rank {dist.rank()} was here")
dist.barrier()
ACTS[sys.argv[1 if dist.rank() == 1 else 2]]()
