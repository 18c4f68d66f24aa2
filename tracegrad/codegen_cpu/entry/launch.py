"""The step that runs a program. It lets go of the GIL, listens for Ctrl-C, and turns a status into an exception."""

from __future__ import annotations

import signal
import threading

from tracegrad.codegen_cpu.abi import Context, Status, Words
from tracegrad.codegen_cpu.entry.cpython import Object, data, decref, element
from tracegrad.codegen_cpu.entry.steps import Call, Outcome, end_if, step
from tracegrad.loops.llvm import I32, I64, PTR, VOID, Function, Module, Reg

# In nanoseconds: the least work for which other threads get the GIL, and for which Ctrl-C is listened for.
WORTH_RELEASING_GIL = 5_000
WORTH_INTERRUPTING = 2_000_000
_ACTION_WORDS = 32  # room for any system's `struct sigaction`, which starts with the handler


class Launch(Words):
    """How a program is run."""

    PROGRAM = 0
    ARENA_OFFSET = 1
    NANOSECONDS = 2  # unless they are forecast
    HOST_FUNCTIONS = 3
    FAILURE = 4  # a Python function from the status and the address of the context to an exception
    MAY_INTERRUPT = 5  # the Python function of that name


def may_interrupt() -> bool:
    """Whether Ctrl-C is sure to raise in this thread. Another handler may want the call to go on."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def define_handler(module: Module) -> None:
    module.zeroed_data("interrupted", 8)
    module.zeroed_data("listening_action", 8 * _ACTION_WORDS)
    with module.function("on_interrupt", VOID, (I32,)) as fn:
        fn.atomic_store(fn.const(I64, 1), fn.symbol("interrupted"))
        fn.call("PyErr_SetInterrupt", VOID)


@step
def run(fn: Function, call: Reg, source: Reg, launch: Reg) -> Outcome:
    time = Launch.NANOSECONDS.load(launch) + Call.NANOSECONDS.load(call)
    slots, usual_action = Call.SLOTS.load(call, PTR), fn.stack(I64, _ACTION_WORDS, align=None)
    fn.store(Launch.HOST_FUNCTIONS.load(launch), Context.HOST_FUNCTIONS.address(call))
    with fn.when(time >= WORTH_INTERRUPTING, unlikely=True):
        _listen_if_allowed(fn, call, launch, usual_action)
    # Read now, since a program clears the word when it can no longer stop.
    is_listening, thread = fn.load(PTR, Context.INTERRUPT.address(call)) != 0, fn.variable(PTR, 0)
    with fn.when((time >= WORTH_RELEASING_GIL) | (Launch.HOST_FUNCTIONS.load(launch) != 0)):
        thread.set(fn.call("PyEval_SaveThread", PTR))

    status = fn.call(Launch.PROGRAM.load(launch, PTR), I32, call, slots, slots.offset(Launch.ARENA_OFFSET.load(launch)))

    with fn.when(thread.get() != 0):
        fn.call("PyEval_RestoreThread", VOID, thread.get())
    with fn.when(is_listening, unlikely=True):
        _set_action(usual_action)
    with fn.when(status != Status.OK, unlikely=True):
        _fail(fn, call, launch, status)
    return Outcome.NEXT


def _set_action(action: Reg, old: Reg | int = 0) -> None:
    fn = action.fn
    fn.call("sigaction", I32, fn.const(I32, signal.SIGINT), action, fn.coerce(old, PTR))


def _listen_if_allowed(fn: Function, call: Reg, launch: Reg, usual_action: Reg) -> None:
    verdict = fn.call("PyObject_CallNoArgs", PTR, Launch.MAY_INTERRUPT.load(launch, PTR))
    end_if(verdict == 0, Outcome.ERROR)
    decref(verdict)
    with fn.when(verdict == data(fn, "_Py_TrueStruct")):
        fn.atomic_store(fn.const(I64, 0), fn.symbol("interrupted"))
        fn.store(fn.symbol("interrupted"), Context.INTERRUPT.address(call))
        fn.store(fn.symbol("on_interrupt"), fn.symbol("listening_action"))
        _set_action(fn.symbol("listening_action"), usual_action)
        with fn.when(fn.call("PyErr_CheckSignals", I32) != 0):  # one that came just before
            _set_action(usual_action)
            fn.ret(Outcome.ERROR)


def _fail(fn: Function, call: Reg, launch: Reg, status: Reg) -> None:
    """Ends the step with an exception, or with a miss if a guard has failed."""
    host_error = [element(Call.HOST_ERROR.address(call), part) for part in range(3)]
    with fn.when(host_error[0] != 0):
        fn.call("PyErr_Restore", VOID, *host_error)
        fn.ret(Outcome.ERROR)
    # A status is a small integer, which needs no memory.
    code, record = fn.call("PyLong_FromLongLong", PTR, status.to(I64)), fn.call("PyLong_FromVoidPtr", PTR, call)
    end_if(record == 0, Outcome.ERROR)
    arguments = fn.stack(PTR, 2, align=None)
    fn.store(code, arguments)
    fn.store(record, arguments.offset(1, PTR))
    failure = Launch.FAILURE.load(launch, PTR)
    error = fn.call("PyObject_Vectorcall", PTR, failure, arguments, fn.const(I64, 2), fn.const(PTR, 0))
    decref(code)
    decref(record)
    is_miss = error == data(fn, "_Py_NoneStruct")
    with fn.when((error != 0) & ~is_miss):
        fn.call("PyErr_SetObject", VOID, Object.TYPE.load(error, PTR), error)
    decref(error)
    end_if(is_miss, Outcome.MISS)
    fn.ret(Outcome.ERROR)
