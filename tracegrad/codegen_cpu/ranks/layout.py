"""The records that the routines for messages share with Python."""

from __future__ import annotations

from tracegrad.codegen_cpu.abi import Words
from tracegrad.ops.communication import DTYPES, NAMED_AXES

POST, COLLECT, POLL, PROGRESS, CLOSE, ENGINE = SYMBOLS = (
    "tg_ranks_post",
    "tg_ranks_collect",
    "tg_ranks_poll",
    "tg_ranks_progress",
    "tg_ranks_close",
    "tg_ranks_engine",
)
FAREWELL_TAG = 32767  # the greatest that every MPI has; a rank that has ended its program sends it to the others
RANK_BITS = 20  # a word of a greeting has its sender's rank in these, so that the greatest and the least name a rank
UNKNOWN_TICKET = -1
SECONDS_BEFORE_BUFFERING = 3  # after which any send leaves its copy to be sent later
MOST_BYTES_BUFFERED_AT_ONCE = 1 << 28  # beyond these, a sender is slowed down to let its receiver catch up


class Engine(Words):
    """Python fills in the words up to `IS_OPEN`. Handles take a word, whether they are ints or pointers."""

    IALLREDUCE = 0
    IALLGATHER = 1
    IREDUCE_SCATTER_BLOCK = 2
    IALLTOALL = 3
    IBCAST = 4
    IREDUCE = 5
    ISEND = 6
    IRECV = 7
    TEST = 8
    IPROBE = 9
    SUM = 10
    MAX = 11
    GREETINGS = 12  # a communicator
    PAYLOADS = 13  # and another
    RANK = 14
    TAG_MASK = 15  # the bits that a tag may have
    ANY_SOURCE = 16
    ANY_TAG = 17
    IN_PLACE = 18
    TYPES = 19  # one for each of `DTYPES`
    IS_OPEN = TYPES + len(DTYPES)  # if not, MPI is never called, and every ticket is unknown
    LOCK = IS_OPEN + 1
    FIRST = LOCK + 1  # of the requests that are buffered or have not been collected, in the order they were posted
    TICKETS = LOCK + 2  # so far
    COLLECTIVES = LOCK + 3
    BUFFERED_BYTES = LOCK + 4
    CONTEXT = LOCK + 5  # for the allocator, since a request may outlive the call that posted it
    SIZE = CONTEXT + 8


class Request(Words):
    """One message in flight. It starts with `ops.communication.header`, of which ranks must agree up to `COUNT`."""

    KIND = 0
    PEER = 1
    TAG = 2
    DTYPE = 3
    STAMP = 4
    BY_NCCL = 5
    NDIM = 6
    DIMS = 7
    COUNT = DIMS + NAMED_AXES  # of elements in a block
    ITEM_BYTES = COUNT + 1
    GIVES = COUNT + 2
    GETS = COUNT + 3
    TICKET = COUNT + 4  # the last word of a sender's greeting
    SERIAL = COUNT + 5  # the same on all ranks that take part
    NEXT = COUNT + 6
    PHASE = COUNT + 7
    PROBLEM = COUNT + 8
    POLLS = COUNT + 9  # in this phase
    FAREWELLS = COUNT + 10  # how often the peer has been seen to have ended
    GREETING = COUNT + 11  # MPI's request
    PAYLOAD = COUNT + 12  # and another
    BLOCK = COUNT + 13  # the memory, which starts with the operand
    RESULT = COUNT + 14
    IS_EXCUSED = COUNT + 15  # a send whose wait is over, though it may not have been received
    IS_BUFFERED = COUNT + 16  # such a send once it has been collected: nobody has its ticket, and it frees itself
    DEADLINE = COUNT + 17  # the second at which a send is excused, once it is awaited
    SAID = COUNT + 18  # by a collective: the words to agree on, and then their complements
    HEARD = SAID + 2 * COUNT  # the greatest of those; or the sender's words up to `TICKET`
    SIZE = HEARD + 2 * COUNT


GREETING, AGREED, MOVING, DONE, UNMET = range(5)  # phases; the last is that of a message to oneself
DISAGREED, PEER_ENDED, TOO_LARGE = range(1, 4)  # problems
