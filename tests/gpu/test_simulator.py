"""The simulator catches each kind of fault, and lets the legitimate cases beside it pass."""

import itertools

import numpy as np
import pytest

from tests.gpu.ptxas import Refused, assemble
from tests.gpu.simulator import Deadlock, Fault, Memory, Misaligned, OutOfBounds, Program, Race, UninitializedRead
from tests.gpu.written_kernels import module, run, words

BOARD = ".shared .align 4 .b8 board[256]; mov.u64 %d0, board;"
CAS = "atom.global.cas.b32"


def exchange(barrier, distance):
    """Each thread gets the number of the one whose own differs by the bit `distance`."""
    return f"""{BOARD} mad.wide.u32 %d1, %t, 4, %d0; st.shared.u32 [%d1], 0; barrier.sync 0; st.shared.u32 [%d1], %t;
        {barrier} xor.b32 %r0, %t, {distance}; mad.wide.u32 %d1, %r0, 4, %d0; ld.shared.u32 %r0, [%d1];
        st.global.u32 [%x0], %r0;"""


FAULTS = {
    "load past the end": (OutOfBounds, "ld.global.u32 %r0, [%x0+4];"),
    "store before the start": (OutOfBounds, "st.global.u32 [%x0+-4], 1;"),
    "store far away": (OutOfBounds, "mad.wide.u32 %d0, %t, 0x7FFFFFF0, %x0; st.u32 [%d0], 1;"),
    "null": (OutOfBounds, "mov.u64 %d0, 0; ld.global.u32 %r0, [%d0];"),
    "atomic past the end": (OutOfBounds, "red.global.add.u32 [%x0+4], 1;"),
    "into the next shared variable": (OutOfBounds, f"{BOARD} .shared .u32 next; st.shared.u32 [%d0+256], 1;"),
    "into the next thread's stack": (OutOfBounds, ".local .align 4 .b8 own[32]; st.local.u32 [own+32], 1;"),
    "shared address taken for generic": (OutOfBounds, f"{BOARD} st.u32 [%d0], 1;"),
    "shared address taken for global": (OutOfBounds, f"{BOARD} cvta.shared.u64 %d0, %d0; st.global.u32 [%d0], 1;"),
    "odd word": (Misaligned, "ld.global.u32 %r0, [%a0+2];"),
    "odd vector": (Misaligned, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a0+8];"),
    "wider than declared": (Misaligned, f"{BOARD} st.shared.u64 [%d0], 1;"),
    "unwritten global": (UninitializedRead, "ld.global.u32 %r0, [%x1];"),
    "half-written word": (UninitializedRead, "st.global.u16 [%x1], 1; ld.global.u32 %r0, [%x1];"),
    "unwritten shared": (UninitializedRead, f"{BOARD} ld.shared.u32 %r0, [%d0];"),
    "unwritten local": (UninitializedRead, ".local .u32 own; ld.local.u32 %r0, [own];"),
    "sum into unwritten": (UninitializedRead, "red.global.add.u32 [%x1], 1;"),
    "swap on unwritten": (UninitializedRead, f"{CAS} %r0, [%x1], 0, 1;"),
    "another block's shared": (
        UninitializedRead,
        f"{BOARD} setp.eq.u32 %p0, %i, 0; @%p0 st.shared.u32 [%d0], 1; barrier.sync 0; ld.shared.u32 %r0, [%d0];",
    ),
    "writes in one instruction": (Race, "st.global.u32 [%a0], %t;"),
    "writes of two blocks": (Race, "st.global.u32 [%a0], %b;"),
    "no barrier within a warp": (Race, exchange("", 1)),
    "shuffle for a barrier": (Race, exchange("shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;", 1)),
    "fence for a barrier": (Race, exchange("membar.gl;", 1)),
    "warp barrier between warps": (Race, exchange("bar.warp.sync -1;", 32)),
    "barrier between blocks": (Race, "st.global.u32 [%x0], 1; barrier.sync 0; ld.global.u32 %r0, [%a0];"),
    "write after read": (Race, "ld.global.u32 %r0, [%a0]; st.global.u32 [%x0], 1;"),
    "byte of a word": (Race, "ld.global.u8 %r0, [%a0+7]; st.global.u32 [%x0], 1;"),
    "read beside atomics": (Race, "red.global.add.u32 [%a0], 1; ld.global.u32 %r0, [%a0];"),
    "write beside volatile reads": (Race, "ld.volatile.global.u32 %r0, [%a0]; st.global.u32 [%x0], 1;"),
    "stale cache": (Race, "st.global.u32 [%x0], 1; barrier.sync 0; ld.global.nc.u32 %r0, [%x0];"),
    "two barriers": (Deadlock, "setp.lt.u32 %p0, %t, 32; @%p0 barrier.sync 0; @!%p0 barrier.sync 1;"),
    "shuffle against barrier": (
        Deadlock,
        "setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; barrier.sync 0;",
    ),
    "endless loop": (Deadlock, "again: ld.volatile.global.u32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;"),
    "outside its own mask": (Fault, "bar.warp.sync 0xFFFF;"),
    "trap": (Fault, "trap;"),
}


@pytest.mark.parametrize(("fault", "body"), FAULTS.values(), ids=FAULTS.keys())
def test_faults_are_caught(fault, body):
    with pytest.raises(Fault) as caught:
        run(body, words(128), 128, blocks=2, threads=64, step_limit=1000)
    assert caught.type is fault


def test_a_fault_names_the_threads_and_the_instruction():
    expected = r"read by thread 0 of block 0 at offset 4 of board .* write by thread 1 of block 0, in `ld.shared.u32"
    with pytest.raises(Race, match=expected):
        run(exchange("", 1), 32)


@pytest.mark.parametrize(("barrier", "distance"), [("bar.warp.sync -1;", 1), ("barrier.sync 0;", 32)])
def test_barriers_order_memory(barrier, distance):
    (got,) = run(exchange(barrier, distance), 64 * 300, blocks=300, threads=64)
    np.testing.assert_array_equal(got, np.arange(64 * 300) % 64 ^ distance)


def test_blocks_race_however_far_apart():
    body = "setp.eq.u32 %p0, %i, 0; setp.eq.or.u32 %p0, %i, 99999, %p0; @%p0 st.global.u32 [%a0], VALUE;"
    assert run(body.replace("VALUE", "7"), 1, blocks=1000, threads=100)[0] == 7
    with pytest.raises(Race, match=r"block 999 .* block 0"):
        run(body.replace("VALUE", "%i"), 1, blocks=1000, threads=100)


def test_races_agree_with_a_check_of_every_pair():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(300):
        lines, accesses, syncs = [], [], np.zeros(2, int)
        for number in range(6):
            barrier = rng.choice(3, p=[0.2, 0.3, 0.5])
            syncs = syncs + np.array([barrier > 0, barrier > 1])
            pair = rng.choice([0, 1, 2, 32, 33, 64], 2, p=[0.4, 0.2, 0.15, 0.1, 0.1, 0.05])
            writes, strong, width = rng.random() < 0.3, rng.random() < 0.3, rng.choice([1, 2, 4])
            offset, kind = rng.integers(8 // width) * width, f"{'.volatile' * strong}.global.u{8 * width}"
            access = f"st{kind} [%a0+{offset}], {0x01010101 * (number + 1) % 256**width}"
            lines += [
                ["", "bar.warp.sync -1;", "barrier.sync 0;"][barrier],
                f"setp.eq.u32 %p0, %i, {pair[0]}; setp.eq.or.u32 %p0, %i, {pair[1]}, %p0;",
                f"@%p0 {access if writes else f'ld{kind} %r0, [%a0+{offset}]'};",
            ]
            accesses += [(number, i, writes, strong, set(range(offset, offset + width)), syncs) for i in pair]
        expected = any(itertools.starmap(_conflict, itertools.combinations(accesses, 2)))
        try:
            run("\n".join(lines), words(2), blocks=2, threads=64)
        except Race:
            verdicts.append(True)
        else:
            verdicts.append(False)
        assert verdicts[-1] == expected, "\n".join(lines)
    assert 50 < sum(verdicts) < 250


def _conflict(first, second):
    instructions, threads, writes, strong, touched, syncs = zip(first, second, strict=True)
    warps_wait, blocks_wait = syncs[0] != syncs[1]
    apart = threads[0] ^ threads[1]
    ordered = not apart or (apart < 32 and warps_wait) or (apart < 64 and blocks_wait)
    same_bits = instructions[0] == instructions[1]
    return any(writes) and not all(strong) and bool(touched[0] & touched[1]) and not ordered and not same_bits


def test_a_thread_that_exits_counts_as_arrived_and_its_writes_are_ordered():
    body = f"""{BOARD} setp.eq.u32 %p0, %t, 33; @%p0 bra early; barrier.sync 0; ld.shared.u32 %r0, [%d0];
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.global.u32 [%x0], %r0; ret;
        early: st.shared.f32 [%d0], 2.5;"""
    (got,) = run(body, np.zeros(40, np.float32), threads=40)
    np.testing.assert_array_equal(got, [2.5] * 32 + [np.nan, 0] + [2.5] * 6)


def test_after_a_failed_check_the_other_threads_may_read_anything():
    body = f"""{BOARD} setp.eq.u32 %p0, %t, 0; @%p0 atom.global.cas.b64 %d1, [%a0], 0, 5; @%p0 exit;
        barrier.sync 0; ld.shared.u32 %r0, [%d0];"""
    assert run(body, np.zeros(2, np.int64))[0].tolist() == [5, 0]


@pytest.mark.parametrize("branch", ["@%p0 bra set; bra spin;", "@!%p0 bra spin;"])
def test_a_spinning_thread_lets_the_others_run(branch):
    body = f"""setp.eq.u32 %p0, %t, 1; {branch} set: st.volatile.global.u32 [%a0], 9; ret;
        spin: ld.volatile.global.u32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin; st.global.u32 [%x1], %r0;"""
    assert run(body, words(1), words(3), threads=3, step_limit=50_000)[1].tolist() == [9, 0, 9]


def test_threads_keep_their_own_registers_through_uneven_loops():
    body = """add.u32 %r0, %i, 1; mov.u32 %r1, 0; bra test;
        odd: mad.lo.u32 %r0, %r0, 3, 1; bra count;
        step: and.b32 %r2, %r0, 1; setp.eq.u32 %p0, %r2, 1; @%p0 bra odd; shr.u32 %r0, %r0, 1;
        count: add.u32 %r1, %r1, 1;
        test: setp.ne.u32 %p0, %r0, 1; @%p0 bra step;
        shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1; st.global.u32 [%x0], %r1;"""

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert run(body, 1500, blocks=30, threads=50)[0].tolist() == [steps((i ^ 1) + 1) for i in range(1500)]


def test_calls_tables_and_generic_addresses():
    preamble = """.const .align 4 .b8 table[8] = {10, 0, 0, 0, 20, 1};
        .func (.param .b32 sum) add(.param .b64 pointer, .param .align 8 .b8 pair[8]) {
            .reg .b32 %r<3>; .reg .b64 %d0; ld.param.u64 %d0, [pointer]; ld.param.v2.u32 {%r1, %r2}, [pair];
            ld.u32 %r0, [%d0]; mad.lo.u32 %r0, %r1, %r2, %r0; st.param.b32 [sum], %r0; ret; }"""
    body = """.local .u32 own; st.local.u32 [own], 1000; cvta.local.u64 %d0, own; cvta.const.u64 %d1, table;
        setp.eq.u32 %p0, %t, 1; selp.b64 %d0, %d1, %d0, %p0; setp.eq.u32 %p0, %t, 2; selp.b64 %d0, %x0, %d0, %p0;
        ld.const.u32 %r0, [table+4];
        { .param .b64 p0; .param .align 8 .b8 p1[8]; .param .b32 result;
          st.param.b64 [p0], %d0; st.param.v2.b32 [p1], {%t, %r0}; call.uni (result), add, (p0, p1);
          ld.param.b32 %r0, [result]; }
        st.global.u32 [%x0], %r0;"""
    assemble(module(body, 1, preamble), "sm_100")
    assert run(body, words(4, 5), threads=4, preamble=preamble)[0].tolist() == [1000, 286, 557, 1828]


def test_atomics_take_turns():
    body = "and.b32 %r0, %i, 3; mad.wide.u32 %d0, %r0, 4, %a0; atom.add.u32 %r0, [%d0], 1; st.global.u32 [%x1], %r0;"
    counts, tickets = run(body, words(4), 400, blocks=4, threads=100)
    assert counts.tolist() == [100] * 4
    np.testing.assert_array_equal(np.sort(tickets.reshape(100, 4), axis=0).T, [np.arange(100)] * 4)
    assert (np.diff(tickets[::4].astype(int)) < 0).any()


@pytest.mark.parametrize(("t", "expected"), [("f32", 0), ("f64", 32)])
def test_only_float32_atomics_flush_subnormals(t, expected):
    one = {"f32": "0f00000001", "f64": "0d0000000000000001"}[t]
    assert run(f"red.global.add.{t} [%a0], {one};", words(2))[0][0] == expected


def test_bytes_are_summed_by_swapping_the_word_around_them():
    body = f"""rem.u32 %r0, %t, 2; shl.b32 %r0, %r0, 3; shl.b32 %r0, 1, %r0; ld.volatile.global.u32 %r1, [%a0];
        again: mov.b32 %r2, %r1; add.u32 %r3, %r2, %r0; {CAS} %r1, [%a0], %r2, %r3;
        setp.ne.u32 %p0, %r1, %r2; @%p0 bra again;"""
    assert run(body, np.zeros(2, np.uint8))[0].tolist() == [16, 16]
    with pytest.raises(OutOfBounds, match="changes bytes past the end"):
        run(body, np.zeros(1, np.uint8))
    with pytest.raises(UninitializedRead):  # a swap does not vouch for the bytes that it leaves alone
        run(f"st.global.u16 [%a0], 0; {body} ld.global.u8 %r0, [%a0+3];", 1, threads=1)


def test_the_host_is_checked_too():
    memory = Memory()
    first, second = memory.allocate(16), memory.allocate(16)
    memory.write(first + 8, np.array([1.5]))
    memory.write(second, bytes(16))
    memory.copy(second, first, 16)
    np.testing.assert_array_equal(np.frombuffer(memory.read(second, 16)), [np.nan, 1.5])
    program = Program(module("ld.global.u32 %r0, [%a0];"))
    program.launch(memory, "k", 1, 1, [second + 8])
    memory.poison(first + 8, 8)
    for unwritten in (second, first + 8):
        with pytest.raises(UninitializedRead):
            program.launch(memory, "k", 1, 1, [unwritten])
    memory.free(second)
    for deed in (
        lambda: program.launch(memory, "k", 1, 1, [second + 8]),
        lambda: memory.free(second),
        lambda: memory.free(first + 8),
        lambda: memory.read(first + 1, 16),
        lambda: memory.write(first - 1, b"x"),
    ):
        with pytest.raises(OutOfBounds):
            deed()


def test_launch_limits():
    big = ".shared .b8 big[SIZE]; st.shared.u8 [big], 0;"
    run(big.replace("SIZE", "49152"), 1, threads=1024)
    for body, blocks, threads in [(big.replace("SIZE", "49153"), 1, 1), ("", 1, 1025), ("", 0, 1), ("", 1, 0)]:
        with pytest.raises(ValueError, match="cannot have"):
            run(body, 1, blocks=blocks, threads=threads)


@pytest.mark.parametrize("text", ["add.rz.f32 %r0, %r0, %r0;", "activemask.b32 %r0;", "mov.u32 %r0, %clock;"])
def test_what_is_not_simulated_raises_even_if_never_reached(text):
    with pytest.raises(NotImplementedError):
        run(f"ret; {text}", 1)


def test_ptxas_reports_usage_and_refuses_nonsense():
    (usage,) = assemble(module(exchange("barrier.sync 0;", 1)), "sm_100").values()
    assert (usage.shared_bytes % 1024, usage.spills) == (256, 0) and usage.registers > 0
    loads = "".join(f"ld.volatile.global.u32 %v{i}, [%x0+{4 * i}];" for i in range(300))
    stores = "".join(f"st.volatile.global.u32 [%x0+{4 * i}], %v{i};" for i in range(300))
    assert assemble(module(f".reg .b32 %v<300>; {loads} {stores}"), "sm_100")["k"].spills > 0
    with pytest.raises(Refused, match="mismatch"):
        assemble(module("add.u32 %r0, %d0, 1;"), "sm_100")
