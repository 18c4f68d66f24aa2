"""Writes the routines for messages between ranks, on MPI's nonblocking calls.

    i32 tg_ranks_post(ptr context, ptr arguments)       `ops.communication.post`
    i32 tg_ranks_collect(ptr context, ptr arguments)    `ops.communication.collect`
    i32 tg_ranks_poll(i64 ticket)                       moves messages on, pauses, and says whether that one has ended
    void tg_ranks_progress()                            moves messages on
    void tg_ranks_close()                               forgets all messages, and refuses new ones

A message begins with a greeting, in which the ranks compare what they are about to do: MPI itself would hang or give
garbage if they differed. Payloads lie in memory of their own, so a call may fail while one is in flight.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracegrad.codegen_cpu.abi import Context, Status
from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.layout import AGREED, DONE, GREETING, MOVING, UNMET, Engine, Request
from tracegrad.loops.llvm import F64, I32, I64, PTR, VOID, Function, Module, Reg
from tracegrad.ops.communication import DTYPES, Kind

_MOST_ELEMENTS = 2**31 - 1  # MPI counts in ints
_STATUS_WORDS = 8  # more than any MPI_Status has
_POLLS_BEFORE_YIELDING = 64
_POLLS_BEFORE_SLEEPING = 1 << 13  # and from then on, between two looks for a farewell
_SLEEP_MICROSECONDS = 50
_FAREWELLS_TO_BE_SURE = 2  # what the peer did last may still be on its way at the first


def define(module: Module) -> None:
    module.zeroed_data(layout.ENGINE, 8 * Engine.SIZE)
    with module.function("advance", VOID, ()) as fn:
        _write_advance(fn)
    with module.function("place_of", PTR, (I64,)) as fn:
        _write_place_of(fn)
    with module.function(layout.PROGRESS, VOID, (), export=True) as fn, _locked(fn):
        fn.call("advance", VOID)
    with module.function(layout.CLOSE, VOID, (), export=True) as fn, _locked(fn):
        for word in (Engine.IS_OPEN, Engine.FIRST):
            word.store(fn.symbol(layout.ENGINE), 0)
    with module.function(layout.POLL, I32, (I64,), export=True) as fn:
        _write_poll(fn)
    with module.function(layout.POST, I32, (PTR, PTR), export=True) as fn:
        _write_post(fn)
    with module.function(layout.COLLECT, I32, (PTR, PTR), export=True) as fn:
        _write_collect(fn)


def _engine(fn: Function, word: Engine) -> Reg:
    return word.load(fn.symbol(layout.ENGINE))


def _mpi(fn: Function, routine: Engine, *arguments: Reg | Engine | int) -> None:
    """An int in a 64-bit register is its low half, so one signature serves every MPI. Errors end the job."""
    words = (
        _engine(fn, x) if isinstance(x, Engine) else fn.const(I64, x) if isinstance(x, int) else x for x in arguments
    )
    fn.call(_engine(fn, routine).to(PTR), I32, *words)


def _type(fn: Function, code: Reg | int) -> Reg:
    return fn.load(I64, Engine.TYPES.address(fn.symbol(layout.ENGINE)).offset(code, I64))


def _is_flagged(fn: Function, routine: Engine, *arguments: Reg | Engine | int) -> Reg:
    flag = fn.variable(I32, 0)
    _mpi(fn, routine, *arguments, flag.address, fn.stack(I64, _STATUS_WORDS))
    return flag.get() != 0


def _is(request: Reg, *kinds: Kind) -> Reg:
    kind = Request.KIND.load(request)
    return (kind >= min(kinds)) & (kind <= max(kinds))


def _enter(request: Reg, phase: int) -> None:
    Request.PHASE.store(request, phase)
    Request.POLLS.store(request, 0)


def _block_bytes(words: Reg) -> Reg:
    return Request.COUNT.load(words) * Request.ITEM_BYTES.load(words)


def _own_context(fn: Function) -> Reg:
    return Engine.CONTEXT.address(fn.symbol(layout.ENGINE))


def _increment(fn: Function, counter: Engine) -> Reg:
    counter.store(fn.symbol(layout.ENGINE), count := _engine(fn, counter) + 1)
    return count


@contextmanager
def _locked(fn: Function) -> Iterator[None]:
    lock = Engine.LOCK.address(fn.symbol(layout.ENGINE))
    with fn.forever() as locking:
        locking.leave_if(fn.compare_exchange(lock, fn.const(I64, 0), 1))
        fn.call("sched_yield", I32)
    yield
    fn.atomic_store(fn.const(I64, 0), lock)


def _write_place_of(fn: Function) -> None:
    """The word that points at a ticket's request, or else the null one that ends the list."""
    place = fn.variable(PTR, Engine.FIRST.address(fn.symbol(layout.ENGINE)))
    with fn.forever() as walking:
        request = fn.load(PTR, place.get())
        walking.leave_if(request == 0)
        walking.leave_if(Request.TICKET.load(request) == fn.args[0])
        place.set(Request.NEXT.address(request))
    fn.ret(place.get())


def _write_post(fn: Function) -> None:
    header, _, operand, _, ticket = (fn.load(PTR, fn.args[1].offset(i, I64)) for i in range(5))
    is_too_large = Request.COUNT.load(header) > _MOST_ELEMENTS
    block_bytes = fn.select(is_too_large, fn.const(I64, 0), _block_bytes(header))
    given, got = (block_bytes * blocks.load(header) for blocks in (Request.GIVES, Request.GETS))
    to_result = fn.select(_is(header, Kind.BROADCAST), fn.const(I64, 0), (given + 63) & -64)
    request = fn.call("calloc", PTR, fn.const(I64, Request.SIZE), fn.const(I64, 8))
    block = fn.call("tg_allocate", PTR, _own_context(fn), to_result + got)
    with fn.when((request == 0) | (block == 0)):
        fn.call("free", VOID, request)
        fn.call("tg_free", VOID, _own_context(fn), block)
        fn.ret(Status.OUT_OF_MEMORY)
    fn.call("memcpy", PTR, request, header, fn.const(I64, 8 * Request.TICKET))
    fn.call("memcpy", PTR, block, operand, given)
    Request.BLOCK.store(request, block)
    Request.RESULT.store(request, block.offset(to_result))
    with fn.when(is_too_large):
        Request.PROBLEM.store(request, layout.TOO_LARGE)
    fn.store(fn.const(F64, 0), ticket)
    with _locked(fn), fn.when(_engine(fn, Engine.IS_OPEN) != 0):
        fn.store(request, fn.call("place_of", PTR, fn.const(I64, 0)))
        Request.TICKET.store(request, number := _increment(fn, Engine.TICKETS))
        fn.choose(_is(request, Kind.SEND, Kind.RECV), lambda: _greet_peer(request), lambda: _greet_all(request))
        fn.call("advance", VOID)
        fn.store(number.to(F64), ticket)
    fn.ret(Status.OK)


def _greet_all(request: Reg) -> None:
    fn, said = request.fn, Request.SAID.address(request)
    Request.SERIAL.store(request, _increment(fn, Engine.COLLECTIVES))
    with fn.loop(0, Request.COUNT.value) as i:
        word = fn.load(I64, request.offset(i, I64)) << layout.RANK_BITS | _engine(fn, Engine.RANK)
        fn.store(word, said.offset(i, I64))
        fn.store(~word, said.offset(i + Request.COUNT.value, I64))
    words = (said, Request.HEARD.address(request), 2 * Request.COUNT, _type(fn, DTYPES.index("int64")))
    _mpi(fn, Engine.IALLREDUCE, *words, Engine.MAX, Engine.GREETINGS, Request.GREETING.address(request))


def _greet_peer(request: Reg) -> None:
    fn, is_sender = request.fn, _is(request, Kind.SEND)
    words = (Request.TICKET + 1, _type(fn, DTYPES.index("int64")), Request.PEER.load(request))
    route = (*words, Request.TAG.load(request), Engine.GREETINGS, Request.GREETING.address(request))
    Request.SERIAL.store(request, Request.TICKET.load(request))

    def greet() -> None:
        fn.choose(
            is_sender,
            lambda: _mpi(fn, Engine.ISEND, request, *route),
            lambda: _mpi(fn, Engine.IRECV, Request.HEARD.address(request), *route),
        )
        with fn.when(is_sender & (Request.PROBLEM.load(request) == 0)):
            _move_between_two(request, Engine.ISEND, request)

    fn.choose(Request.PEER.load(request) == _engine(fn, Engine.RANK), lambda: _meet_self(request), greet)


def _meet_self(request: Reg) -> None:
    """What a rank sends itself is handed over, so a process on its own needs no MPI."""
    fn, is_sender = request.fn, _is(request, Kind.SEND)
    _enter(request, UNMET)
    current = fn.variable(PTR, _engine(fn, Engine.FIRST).to(PTR))
    with fn.forever() as walking:
        walking.leave_if((other := current.get()) == 0)
        current.set(Request.NEXT.load(other, PTR))
        walking.repeat_if((Request.PHASE.load(other) != UNMET) | (Request.TAG.load(other) != Request.TAG.load(request)))
        walking.repeat_if(Request.KIND.load(other) == Request.KIND.load(request))
        sender, receiver = fn.select(is_sender, request, other), fn.select(is_sender, other, request)
        fn.call("memcpy", PTR, Request.HEARD.address(receiver), sender, fn.const(I64, 8 * (Request.TICKET + 1)))
        Request.SERIAL.store(receiver, Request.TICKET.load(sender))
        with fn.when(_expects_another(receiver)):
            Request.PROBLEM.store(receiver, layout.DISAGREED)
        with fn.when(Request.PROBLEM.load(receiver) == 0):
            fn.call("memcpy", PTR, *(Request.BLOCK.load(x, PTR) for x in (receiver, sender)), _block_bytes(sender))
        _enter(sender, DONE)
        _enter(receiver, DONE)
        current.set(fn.const(I64, 0).to(PTR))


def _expects_another(receiver: Reg) -> Reg:
    words = map(Request.DTYPE.address, (receiver, Request.HEARD.address(receiver)))
    return receiver.fn.call("memcmp", I32, *words, receiver.fn.const(I64, 8 * (Request.COUNT - Request.DTYPE))) != 0


def _move_between_two(request: Reg, routine: Engine, sender: Reg) -> None:
    """As the `sender` describes it. Its ticket is the tag, so that payloads need not be received in order."""
    fn, tag = request.fn, Request.TICKET.load(sender) & _engine(request.fn, Engine.TAG_MASK)
    elements = (Request.BLOCK.load(request), Request.COUNT.load(sender), _type(fn, Request.DTYPE.load(sender)))
    _mpi(fn, routine, *elements, Request.PEER.load(request), tag, Engine.PAYLOADS, Request.PAYLOAD.address(request))


def _write_advance(fn: Function) -> None:
    """Collectives must post their payloads in the same order on every rank, though greetings may end in any."""
    current, is_turn = fn.variable(PTR, _engine(fn, Engine.FIRST).to(PTR)), fn.variable(I64, 1)
    with fn.forever() as walking:
        walking.leave_if((request := current.get()) == 0)
        is_collective = ~_is(request, Kind.SEND, Kind.RECV)
        with fn.when(Request.PHASE.load(request) == GREETING):
            with fn.when(_is_flagged(fn, Engine.TEST, Request.GREETING.address(request))):
                fn.choose(is_collective, lambda: _hear_all(request), lambda: _hear_peer(request))
        with fn.when((Request.PHASE.load(request) == AGREED) & (is_turn.get() != 0)):
            _move_among_all(request)
        with fn.when(is_collective & (Request.PHASE.load(request) < MOVING)):
            is_turn.set(0)
        with fn.when(Request.PHASE.load(request) == MOVING):
            with fn.when(_is_flagged(fn, Engine.TEST, Request.PAYLOAD.address(request))):
                _enter(request, DONE)
        current.set(Request.NEXT.load(request, PTR))


def _hear_all(request: Reg) -> None:
    fn, heard = request.fn, Request.HEARD.address(request)
    with fn.loop(0, Request.COUNT.value) as i:
        greatest, least = fn.load(I64, heard.offset(i, I64)), ~fn.load(I64, heard.offset(i + Request.COUNT.value, I64))
        with fn.when(greatest >> layout.RANK_BITS != least >> layout.RANK_BITS):
            Request.PROBLEM.store(request, layout.DISAGREED)
    is_over = (Request.PROBLEM.load(request) != 0) | _is(request, Kind.BARRIER, Kind.EXIT)
    fn.choose(is_over, lambda: _enter(request, DONE), lambda: _enter(request, AGREED))


def _hear_peer(request: Reg) -> None:
    """A payload that does not fit is received all the same, so that its sender can go on."""
    fn, heard = request.fn, Request.HEARD.address(request)
    _enter(request, MOVING)
    with fn.when(_is(request, Kind.RECV)):
        Request.SERIAL.store(request, Request.TICKET.load(heard))
        with fn.when(_expects_another(request)):
            fn.call("tg_free", VOID, _own_context(fn), Request.BLOCK.load(request, PTR))
            Request.BLOCK.store(request, fn.call("tg_allocate", PTR, _own_context(fn), _block_bytes(heard)))
            Request.PROBLEM.store(request, layout.DISAGREED)
        can_receive = (Request.BLOCK.load(request) != 0) & (Request.COUNT.load(heard) <= _MOST_ELEMENTS)
        fn.choose(can_receive, lambda: _move_between_two(request, Engine.IRECV, heard), lambda: _enter(request, DONE))
    with fn.when(Request.PROBLEM.load(request) == layout.TOO_LARGE):
        _enter(request, DONE)


def _move_among_all(request: Reg) -> None:
    fn, operand, result = request.fn, Request.BLOCK.load(request), Request.RESULT.load(request)
    block, root = (Request.COUNT.load(request), _type(fn, Request.DTYPE.load(request))), Request.PEER.load(request)
    calls: dict[Kind, tuple[Engine, tuple[Reg | Engine, ...]]] = {
        Kind.ALL_REDUCE: (Engine.IALLREDUCE, (operand, result, *block, Engine.SUM)),
        Kind.ALL_GATHER: (Engine.IALLGATHER, (operand, *block, result, *block)),
        Kind.REDUCE_SCATTER: (Engine.IREDUCE_SCATTER_BLOCK, (operand, result, *block, Engine.SUM)),
        Kind.ALL_TO_ALL: (Engine.IALLTOALL, (operand, *block, result, *block)),
        Kind.BROADCAST: (Engine.IBCAST, (result, *block, root)),
        Kind.REDUCE: (Engine.IREDUCE, (operand, result, *block, Engine.SUM, root)),
    }
    _enter(request, DONE)
    for kind, (routine, arguments) in calls.items():
        with fn.when(_is(request, kind) & (block[0] != 0)):
            _mpi(fn, routine, *arguments, Engine.PAYLOADS, Request.PAYLOAD.address(request))
            _enter(request, MOVING)


def _write_poll(fn: Function) -> None:
    polls, phase = fn.variable(I64, 0), fn.variable(I64, DONE)
    with _locked(fn):
        fn.call("advance", VOID)
        request = fn.load(PTR, fn.call("place_of", PTR, fn.args[0]))
        with fn.when(request != 0):
            polls.set(Request.POLLS.load(request) + 1)
            Request.POLLS.store(request, polls.get())
            with fn.when((polls.get() & (_POLLS_BEFORE_SLEEPING - 1) == 0) & _is(request, Kind.SEND, Kind.RECV)):
                _look_for_farewell(request)
            phase.set(Request.PHASE.load(request))
    with fn.when(phase.get() == DONE):
        fn.ret(1)
    # A payload moves only while it is polled, so only a rank that waits for another to arrive may sleep.
    with fn.when((polls.get() > _POLLS_BEFORE_SLEEPING) & (phase.get() != MOVING)):
        fn.call("usleep", I32, fn.const(I32, _SLEEP_MICROSECONDS))
    with fn.when(polls.get() > _POLLS_BEFORE_YIELDING):
        fn.call("sched_yield", I32)
    fn.ret(0)


def _look_for_farewell(request: Reg) -> None:
    """A receiver that has been greeted gets its payload, since a rank that has ended still moves its messages on."""
    fn, phase = request.fn, Request.PHASE.load(request)
    with fn.when((phase == GREETING) | ((phase == MOVING) & _is(request, Kind.SEND))):
        with fn.when(_is_flagged(fn, Engine.IPROBE, Request.PEER.load(request), layout.FAREWELL_TAG, Engine.GREETINGS)):
            Request.FAREWELLS.store(request, seen := Request.FAREWELLS.load(request) + 1)
            with fn.when(seen == _FAREWELLS_TO_BE_SURE):
                Request.PROBLEM.store(request, layout.PEER_ENDED)
                Request.BLOCK.store(request, 0)  # never to be freed, since MPI still has it
                _enter(request, DONE)


def _write_collect(fn: Function) -> None:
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
    with _locked(fn):
        place = fn.call("place_of", PTR, number)
        request = fn.load(PTR, place)
        with fn.when(request != 0):
            fn.store(Request.NEXT.load(request, PTR), place)
    fn.store(fn.const(I64, layout.UNKNOWN_TICKET), serial)
    with fn.when(request != 0):
        block, has_problem = Request.BLOCK.load(request, PTR), Request.PROBLEM.load(request) != 0
        with fn.when(~has_problem & (size == _block_bytes(request) * Request.GETS.load(request))):
            fn.call("memcpy", PTR, result, Request.RESULT.load(request, PTR), size)
            fn.store(Request.SERIAL.load(request), serial)
        fn.call("tg_free", VOID, _own_context(fn), block)
        fn.choose(has_problem, lambda: fn.store(-request.to(I64), serial), lambda: fn.call("free", VOID, request))
    with fn.when(fn.load(I64, serial) < 0):
        fn.call("memset", PTR, result, fn.const(I32, 0), size)
    fn.ret(Status.OK)
