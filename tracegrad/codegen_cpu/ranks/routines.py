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

from tracegrad.codegen_cpu.abi import Status
from tracegrad.codegen_cpu.ranks import layout
from tracegrad.codegen_cpu.ranks.access import (
    bytes_of_block,
    call_mpi,
    engine_word,
    enter,
    increment,
    is_flagged,
    is_kind,
    locked,
    mpi_type,
    own_context,
)
from tracegrad.codegen_cpu.ranks.layout import AGREED, DONE, GREETING, MOVING, UNMET, Engine, Request
from tracegrad.codegen_cpu.ranks.waiting import write_collect, write_poll
from tracegrad.loops.llvm import F64, I32, I64, PTR, VOID, Function, Module, Reg
from tracegrad.ops.communication import DTYPES, Kind

_MOST_ELEMENTS = 2**31 - 1  # MPI counts in ints


def define(module: Module) -> None:
    module.zeroed_data(layout.ENGINE, 8 * Engine.SIZE)
    with module.function("advance", VOID, ()) as fn:
        _write_advance(fn)
    with module.function("place_of", PTR, (I64,)) as fn:
        _write_place_of(fn)
    with module.function(layout.PROGRESS, VOID, (), export=True) as fn, locked(fn):
        fn.call("advance", VOID)
    with module.function(layout.CLOSE, VOID, (), export=True) as fn, locked(fn):
        for word in (Engine.IS_OPEN, Engine.FIRST):
            word.store(fn.symbol(layout.ENGINE), 0)
    with module.function(layout.POLL, I32, (I64,), export=True) as fn:
        write_poll(fn)
    with module.function(layout.POST, I32, (PTR, PTR), export=True) as fn:
        _write_post(fn)
    with module.function(layout.COLLECT, I32, (PTR, PTR), export=True) as fn:
        write_collect(fn)


def _write_place_of(fn: Function) -> None:
    """The word that points at a ticket's request, or else the null one that ends the list."""
    place = fn.variable(PTR, Engine.FIRST.address(fn.symbol(layout.ENGINE)))
    with fn.forever() as walking:
        request = fn.load(PTR, place.get())
        walking.leave_if(request == 0)
        walking.leave_if((Request.TICKET.load(request) == fn.args[0]) & (Request.IS_BUFFERED.load(request) == 0))
        place.set(Request.NEXT.address(request))
    fn.ret(place.get())


def _write_post(fn: Function) -> None:
    header, _, operand, _, ticket = (fn.load(PTR, fn.args[1].offset(i, I64)) for i in range(5))
    is_too_large = Request.COUNT.load(header) > _MOST_ELEMENTS
    block_bytes = fn.select(is_too_large, fn.const(I64, 0), bytes_of_block(header))
    given, got = (block_bytes * blocks.load(header) for blocks in (Request.GIVES, Request.GETS))
    in_place = is_kind(header, Kind.BROADCAST) | is_kind(header, Kind.ALL_REDUCE)
    to_result = fn.select(in_place, fn.const(I64, 0), (given + 63) & -64)
    request = fn.call("calloc", PTR, fn.const(I64, Request.SIZE), fn.const(I64, 8))
    block = fn.call("tg_allocate", PTR, own_context(fn), to_result + got)
    with fn.when((request == 0) | (block == 0)):
        fn.call("free", VOID, request)
        fn.call("tg_free", VOID, own_context(fn), block)
        fn.ret(Status.OUT_OF_MEMORY)
    fn.call("memcpy", PTR, request, header, fn.const(I64, 8 * Request.TICKET))
    fn.call("memcpy", PTR, block, operand, given)
    Request.BLOCK.store(request, block)
    Request.RESULT.store(request, block.offset(to_result))
    with fn.when(is_too_large):
        Request.PROBLEM.store(request, layout.TOO_LARGE)
    fn.store(fn.const(F64, 0), ticket)
    with locked(fn), fn.when(engine_word(fn, Engine.IS_OPEN) != 0):
        fn.store(request, fn.call("place_of", PTR, fn.const(I64, 0)))
        Request.TICKET.store(request, number := increment(fn, Engine.TICKETS))
        fn.choose(is_kind(request, Kind.SEND, Kind.RECV), lambda: _greet_peer(request), lambda: _greet_all(request))
        fn.call("advance", VOID)
        fn.store(number.to(F64), ticket)
    fn.ret(Status.OK)


def _greet_all(request: Reg) -> None:
    fn, said = request.fn, Request.SAID.address(request)
    Request.SERIAL.store(request, increment(fn, Engine.COLLECTIVES))
    with fn.loop(0, Request.COUNT.value) as i:
        word = fn.load(I64, request.offset(i, I64)) << layout.RANK_BITS | engine_word(fn, Engine.RANK)
        fn.store(word, said.offset(i, I64))
        fn.store(~word, said.offset(i + Request.COUNT.value, I64))
    words = (said, Request.HEARD.address(request), 2 * Request.COUNT, mpi_type(fn, DTYPES.index("int64")))
    call_mpi(fn, Engine.IALLREDUCE, *words, Engine.MAX, Engine.GREETINGS, Request.GREETING.address(request))


def _greet_peer(request: Reg) -> None:
    fn, is_sender = request.fn, is_kind(request, Kind.SEND)
    words = (Request.TICKET + 1, mpi_type(fn, DTYPES.index("int64")), Request.PEER.load(request))
    route = (*words, Request.TAG.load(request), Engine.GREETINGS, Request.GREETING.address(request))
    Request.SERIAL.store(request, Request.TICKET.load(request))

    def greet() -> None:
        fn.choose(
            is_sender,
            lambda: call_mpi(fn, Engine.ISEND, request, *route),
            lambda: call_mpi(fn, Engine.IRECV, Request.HEARD.address(request), *route),
        )
        with fn.when(is_sender & (Request.PROBLEM.load(request) == 0)):
            _move_between_two(request, Engine.ISEND, request)

    fn.choose(Request.PEER.load(request) == engine_word(fn, Engine.RANK), lambda: _meet_self(request), greet)


def _meet_self(request: Reg) -> None:
    """What a rank sends itself is handed over, so a process on its own needs no MPI."""
    fn, is_sender = request.fn, is_kind(request, Kind.SEND)
    enter(request, UNMET)
    current = fn.variable(PTR, engine_word(fn, Engine.FIRST).to(PTR))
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
            fn.call("memcpy", PTR, *(Request.BLOCK.load(x, PTR) for x in (receiver, sender)), bytes_of_block(sender))
        enter(sender, DONE)
        enter(receiver, DONE)
        current.set(fn.const(I64, 0).to(PTR))


def _expects_another(receiver: Reg) -> Reg:
    words = map(Request.DTYPE.address, (receiver, Request.HEARD.address(receiver)))
    return receiver.fn.call("memcmp", I32, *words, receiver.fn.const(I64, 8 * (Request.COUNT - Request.DTYPE))) != 0


def _move_between_two(request: Reg, routine: Engine, sender: Reg) -> None:
    """As the `sender` describes it. Its ticket is the tag, so that payloads need not be received in order."""
    fn, tag = request.fn, Request.TICKET.load(sender) & engine_word(request.fn, Engine.TAG_MASK)
    elements = (Request.BLOCK.load(request), Request.COUNT.load(sender), mpi_type(fn, Request.DTYPE.load(sender)))
    call_mpi(fn, routine, *elements, Request.PEER.load(request), tag, Engine.PAYLOADS, Request.PAYLOAD.address(request))


def _write_advance(fn: Function) -> None:
    """Collectives must post their payloads in the same order on every rank, though greetings may end in any."""
    place, is_turn = fn.variable(PTR, Engine.FIRST.address(fn.symbol(layout.ENGINE))), fn.variable(I64, 1)
    with fn.forever() as walking:
        walking.leave_if((request := fn.load(PTR, place.get())) == 0)
        is_collective = ~is_kind(request, Kind.SEND, Kind.RECV)
        with fn.when(Request.PHASE.load(request) == GREETING):
            with fn.when(is_flagged(fn, Engine.TEST, Request.GREETING.address(request))):
                fn.choose(is_collective, lambda: _hear_all(request), lambda: _hear_peer(request))
        with fn.when((Request.PHASE.load(request) == AGREED) & (is_turn.get() != 0)):
            _move_among_all(request)
        with fn.when(is_collective & (Request.PHASE.load(request) < MOVING)):
            is_turn.set(0)
        with fn.when(Request.PHASE.load(request) == MOVING):
            with fn.when(is_flagged(fn, Engine.TEST, Request.PAYLOAD.address(request))):
                enter(request, DONE)
        is_spent = (Request.PHASE.load(request) == DONE) & (Request.IS_BUFFERED.load(request) != 0)
        fn.choose(is_spent, lambda: _discard(request, place.get()), lambda: place.set(Request.NEXT.address(request)))


def _discard(request: Reg, place: Reg) -> None:
    fn = request.fn
    fn.store(Request.NEXT.load(request, PTR), place)
    increment(fn, Engine.BUFFERED_BYTES, -bytes_of_block(request))
    fn.call("tg_free", VOID, own_context(fn), Request.BLOCK.load(request, PTR))
    fn.call("free", VOID, request)


def _hear_all(request: Reg) -> None:
    fn, heard = request.fn, Request.HEARD.address(request)
    with fn.loop(0, Request.COUNT.value) as i:
        greatest, least = fn.load(I64, heard.offset(i, I64)), ~fn.load(I64, heard.offset(i + Request.COUNT.value, I64))
        with fn.when(greatest >> layout.RANK_BITS != least >> layout.RANK_BITS):
            Request.PROBLEM.store(request, layout.DISAGREED)
    is_over = (Request.PROBLEM.load(request) != 0) | is_kind(request, Kind.BARRIER, Kind.EXIT)
    fn.choose(is_over, lambda: enter(request, DONE), lambda: enter(request, AGREED))


def _hear_peer(request: Reg) -> None:
    """A payload that does not fit is received all the same, so that its sender can go on."""
    fn, heard = request.fn, Request.HEARD.address(request)
    enter(request, MOVING)
    with fn.when(is_kind(request, Kind.RECV)):
        Request.SERIAL.store(request, Request.TICKET.load(heard))
        with fn.when(_expects_another(request)):
            fn.call("tg_free", VOID, own_context(fn), Request.BLOCK.load(request, PTR))
            Request.BLOCK.store(request, fn.call("tg_allocate", PTR, own_context(fn), bytes_of_block(heard)))
            Request.PROBLEM.store(request, layout.DISAGREED)
        can_receive = (Request.BLOCK.load(request) != 0) & (Request.COUNT.load(heard) <= _MOST_ELEMENTS)
        fn.choose(can_receive, lambda: _move_between_two(request, Engine.IRECV, heard), lambda: enter(request, DONE))
    with fn.when(Request.PROBLEM.load(request) == layout.TOO_LARGE):
        enter(request, DONE)


def _move_among_all(request: Reg) -> None:
    fn, operand, result = request.fn, Request.BLOCK.load(request), Request.RESULT.load(request)
    block, root = (Request.COUNT.load(request), mpi_type(fn, Request.DTYPE.load(request))), Request.PEER.load(request)
    calls: dict[Kind, tuple[Engine, tuple[Reg | Engine, ...]]] = {
        Kind.ALL_REDUCE: (Engine.IALLREDUCE, (Engine.IN_PLACE, result, *block, Engine.SUM)),
        Kind.ALL_GATHER: (Engine.IALLGATHER, (operand, *block, result, *block)),
        Kind.REDUCE_SCATTER: (Engine.IREDUCE_SCATTER_BLOCK, (operand, result, *block, Engine.SUM)),
        Kind.ALL_TO_ALL: (Engine.IALLTOALL, (operand, *block, result, *block)),
        Kind.BROADCAST: (Engine.IBCAST, (result, *block, root)),
        Kind.REDUCE: (Engine.IREDUCE, (operand, result, *block, Engine.SUM, root)),
    }
    enter(request, DONE)
    for kind, (routine, arguments) in calls.items():
        with fn.when(is_kind(request, kind) & (block[0] != 0)):
            call_mpi(fn, routine, *arguments, Engine.PAYLOADS, Request.PAYLOAD.address(request))
            enter(request, MOVING)
