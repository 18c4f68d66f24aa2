"""Writes the routines that wait for a message, and that give up where a wait could never end."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.access import (
    bytes_of_block,
    engine_word,
    enter,
    increment,
    is_flagged,
    is_kind,
    locked,
    own_context,
)
from tracegrad.codegen_cpu.ranks.layout import DONE, GREETING, MOVING, UNMET, Engine, Request
from tracegrad.loops.llvm import F64, I32, I64, PTR, VOID, Function, Reg
from tracegrad.ops.communication import Kind

_POLLS_BEFORE_YIELDING = 64
_POLLS_BEFORE_SLEEPING = 1 << 13  # and from then on, between two looks for a farewell
_SLEEP_MICROSECONDS = 50
_FAREWELLS_TO_BE_SURE = 2  # what the peer did last may still be on its way at the first
_POLLS_BETWEEN_LOOKS_FOR_SENDERS = 256


def write_poll(fn: Function) -> None:
    polls, phase = fn.variable(I64, 0), fn.variable(I64, DONE)
    with locked(fn):
        fn.call("advance", VOID)
        request = fn.load(PTR, fn.call("place_of", PTR, fn.args[0]))
        with fn.when(request != 0):
            polls.set(Request.POLLS.load(request) + 1)
            Request.POLLS.store(request, polls.get())
            with fn.when((polls.get() & (_POLLS_BEFORE_SLEEPING - 1) == 0) & is_kind(request, Kind.SEND, Kind.RECV)):
                _look_for_farewell(request)
            with fn.when(is_kind(request, Kind.SEND) & (Request.BY_NCCL.load(request) == 0)):
                _excuse_if_stuck(request, polls.get())
            with fn.when(Request.IS_EXCUSED.load(request) == 0):
                phase.set(Request.PHASE.load(request))
    with fn.when(phase.get() == DONE):
        fn.ret(1)
    # A payload moves only while it is polled, so only a rank that waits for another to arrive may sleep.
    with fn.when((polls.get() > _POLLS_BEFORE_SLEEPING) & (phase.get() != MOVING)):
        fn.call("usleep", I32, fn.const(I32, _SLEEP_MICROSECONDS))
    with fn.when(polls.get() > _POLLS_BEFORE_YIELDING):
        fn.call("sched_yield", I32)
    fn.ret(0)


def _excuse_if_stuck(request: Reg, polls: Reg) -> None:
    """A send's receiver may be waiting for this rank. That is likely if a message waits here, as in a ring."""
    fn, phase = request.fn, Request.PHASE.load(request)
    with fn.when((phase != DONE) & (Request.PROBLEM.load(request) == 0)):
        with fn.when(phase == UNMET):
            Request.IS_EXCUSED.store(request, 1)
        with fn.when((phase != UNMET) & (polls & (_POLLS_BETWEEN_LOOKS_FOR_SENDERS - 1) == 0)):
            now = fn.call("time", I64, fn.const(I64, 0).to(PTR))
            with fn.when(Request.DEADLINE.load(request) == 0):
                Request.DEADLINE.store(request, now + layout.SECONDS_BEFORE_BUFFERING)
            has_room = engine_word(fn, Engine.BUFFERED_BYTES) < layout.MOST_BYTES_BUFFERED_AT_ONCE
            is_awaited = is_flagged(fn, Engine.IPROBE, Engine.ANY_SOURCE, Engine.ANY_TAG, Engine.GREETINGS)
            is_stuck = (is_awaited & has_room) | (now >= Request.DEADLINE.load(request))
            with fn.when(is_stuck & ~_has_said_farewell(request)):
                Request.IS_EXCUSED.store(request, 1)


def _has_said_farewell(request: Reg) -> Reg:
    return is_flagged(request.fn, Engine.IPROBE, Request.PEER.load(request), layout.FAREWELL_TAG, Engine.GREETINGS)


def _look_for_farewell(request: Reg) -> None:
    """A receiver that has been greeted gets its payload, since a rank that has ended still moves its messages on."""
    fn, phase = request.fn, Request.PHASE.load(request)
    with fn.when((phase == GREETING) | ((phase == MOVING) & is_kind(request, Kind.SEND))):
        with fn.when(_has_said_farewell(request)):
            Request.FAREWELLS.store(request, seen := Request.FAREWELLS.load(request) + 1)
            with fn.when(seen == _FAREWELLS_TO_BE_SURE):
                Request.PROBLEM.store(request, layout.PEER_ENDED)
                Request.BLOCK.store(request, 0)  # never to be freed, since MPI still has it
                enter(request, DONE)


def write_collect(fn: Function) -> None:
    """A request that has a problem is left for Python to read, and its code is minus its address."""
    ticket, wanted, serial, result = (fn.load(PTR, fn.args[1].offset(i, I64)) for i in range(4))
    number, size, flag = (
        fn.load(F64, ticket).to(I64).frozen(),
        fn.load(I64, wanted),
        Context.INTERRUPT.load(fn.args[0], PTR),
    )
    with fn.forever() as waiting:
        waiting.leave_if(fn.call(layout.POLL, I32, number) != 0)
        waiting.repeat_if(flag == 0)
        with fn.when(fn.atomic_load(I64, flag, "monotonic") != 0):
            fn.ret(Status.INTERRUPTED)
    fn.store(fn.const(I64, layout.UNKNOWN_TICKET), serial)

    def buffer() -> None:
        Request.IS_BUFFERED.store(request, 1)
        increment(fn, Engine.BUFFERED_BYTES, bytes_of_block(request))
        fn.store(Request.SERIAL.load(request), serial)

    with locked(fn):
        place = fn.call("place_of", PTR, number)
        request = fn.load(PTR, place)
        with fn.when(request != 0):
            is_excused = Request.IS_EXCUSED.load(request) != 0
            fn.choose(is_excused, buffer, lambda: fn.store(Request.NEXT.load(request, PTR), place))
    with fn.when((request != 0) & (fn.load(I64, serial) < 0)):
        block, has_problem = Request.BLOCK.load(request, PTR), Request.PROBLEM.load(request) != 0
        with fn.when(~has_problem & (size == bytes_of_block(request) * Request.GETS.load(request))):
            fn.call("memcpy", PTR, result, Request.RESULT.load(request, PTR), size)
            fn.store(Request.SERIAL.load(request), serial)
        fn.call("tg_free", VOID, own_context(fn), block)
        fn.choose(has_problem, lambda: fn.store(-request.to(I64), serial), lambda: fn.call("free", VOID, request))
    with fn.when(fn.load(I64, serial) < 0):
        fn.call("memset", PTR, result, fn.const(I32, 0), size)
    fn.ret(Status.OK)
