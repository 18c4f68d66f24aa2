"""Each simulated instruction against its definition in Python's unbounded numbers, or against the C library."""

import ctypes
import ctypes.util
import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.gpu.written_kernels import run, words
from tests.loops.kernels import BFLOAT16, assert_identical, random_values, special_operands, special_values

DTYPES = {f"{k}{n}": np.dtype(f"{'i' if k == 's' else 'u'}{n // 8}") for k in "bus" for n in (16, 32, 64)}
DTYPES |= {"f16": np.dtype("f2"), "bf16": BFLOAT16, "f32": np.dtype("f4"), "f64": np.dtype("f8")}


def compute(text, result, *operands):
    """`text` is an opcode, or instructions that set R from A, B, C and D."""
    count, names = len(operands[0]), "RABCD"[: 1 + len(operands)]
    arrays = [np.resize(x, -(-count // 32) * 32) for x in (np.zeros(count, DTYPES[result]), *operands)]
    lines = []
    for i, (name, x) in enumerate(zip(names, arrays, strict=True)):
        lines.append(f".reg .b{8 * x.itemsize} {name}; mad.wide.u32 %d{i}, %i, {x.itemsize}, %a{i};")
        lines.append(f"ld.global.b{8 * x.itemsize} {name}, [%d{i}];")
    lines.append(text if ";" in text else f"{text} {', '.join(names)};")
    lines.append(f"st.global.b{8 * arrays[0].itemsize} [%d0], R;")
    return run("\n".join(lines), *arrays, blocks=len(arrays[0]) // 32)[0][:count]


def check(text, result, sources, definition):
    rng = np.random.default_rng(0)
    edges = [rng.choice(special_values(DTYPES[t]), 600) for t in sources]
    operands = [np.append(x, random_values(x.dtype, 400, rng)) for x in edges]
    size = DTYPES[result].itemsize
    expected = [definition(*row) for row in zip(*(x.tolist() for x in operands), strict=True)]
    got = compute(text, result, *operands).view(f"u{size}").tolist()
    wrong = [i for i, value in enumerate(expected) if value is not None and got[i] != value % 256**size]
    assert not wrong, f"{text} of {[x[wrong[0]] for x in operands]} gave {got[wrong[0]]}, not {expected[wrong[0]]}"


@pytest.mark.parametrize("t", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(t):
    n = int(t[1:])
    for stem, definition in {
        **{"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max},
        "mul.hi": lambda a, b: a * b >> n,
        "div": lambda a, b: int(Fraction(a, b)) if b else None,
        "rem": lambda a, b: a - int(Fraction(a, b)) * b if b else None,
    }.items():
        check(f"{stem}.{t}", t, [t, t], definition)
    check(f"mad.hi.{t}", t, [t] * 3, lambda a, b, c: (a * b >> n) + c)
    check(f"shr.{t}", t, [t, "u32"], lambda a, count: a >> count)
    check(f"shl.b{n}", t, [t, "u32"], lambda a, count: a << min(count, n))
    if n < 64:
        wide = f"{t[0]}{2 * n}"
        check(f"mad.wide.{t}", wide, [t, t, wide], lambda a, b, c: a * b + c)
    for to in ("s16", "u16", "s32", "u64"):
        info = np.iinfo(DTYPES[to])
        check(f"cvt.{to}.{t}", to, [t], lambda a: a)
        check(f"cvt.sat.{to}.{t}", to, [t], lambda a, info=info: min(max(a, info.min), info.max))


def test_narrow_types_in_wide_registers():
    check("cvt.s32.s8", "s32", ["u16"], lambda a: (a + 128) % 256 - 128)
    check("cvt.s8.s32", "s16", ["s32"], lambda a: (a + 128) % 256 - 128)
    check("ld.global.s8 R, [%d1+1];", "s32", ["s16"], lambda a: a >> 8)
    check("ld.global.u8 R, [%d1+1];", "s32", ["u16"], lambda a: a >> 8)
    check("mov.b64 R, {A, B};", "b64", ["b32"] * 2, lambda a, b: a + (b << 32))
    check("{ .reg .b16 t; mov.b64 {_, t, R, _}, A; }", "b16", ["b64"], lambda a: a >> 32)


def test_carries():
    for stem, sign in (("add", 1), ("sub", -1)):
        chain = f"{stem}.cc.s64 %d7, A, C; {stem}c.cc.s64 R, B, D;"

        def whole(a, b, c, d, sign=sign):
            return a + (b << 64) + sign * (c + (d << 64))

        check(chain, "u64", ["u64"] * 4, lambda *parts: whole(*parts) >> 64)
        check(f"{chain} {stem}c.s64 R, 0, 0;", "u64", ["u64"] * 4, lambda *parts: whole(*parts) >> 128)
    check("mad.lo.cc.u32 %r0, A, B, C; madc.hi.u32 R, A, B, 0;", "u32", ["u32"] * 3, lambda a, b, c: a * b + c >> 32)


@pytest.mark.parametrize("n", [32, 64])
def test_bit_fields(n):
    def extract(a, start, length, signed):
        start, length = start & 255, length & 255
        fill = a >> min(start + length - 1, n - 1) & 1 if signed and length else 0
        return sum((a >> start + i & 1 if i < length and start + i < n else fill) << i for i in range(n))

    def insert(a, b, start, length):
        start, length = start & 255, length & 255
        return sum((a >> i - start if start <= i < start + length else b >> i) % 2 << i for i in range(n))

    b, s = f"b{n}", f"s{n}"
    check(f"bfe.u{n}", b, [b, "u32", "u32"], lambda *x: extract(*x, False))
    check(f"bfe.{s}", b, [b, "u32", "u32"], lambda *x: extract(*x, True))
    check(f"bfi.{b}", b, [b, b, "u32", "u32"], insert)
    check(f"popc.{b}", "u32", [b], int.bit_count)
    check(f"clz.{b}", "u32", [b], lambda a: n - a.bit_length())
    check(f"bfind.{s}", "u32", [s], lambda a: max(a, ~a).bit_length() - 1)
    check(f"bfind.shiftamt.u{n}", "u32", [b], lambda a: n - a.bit_length() if a else -1)
    check(f"brev.{b}", b, [b], lambda a: int(f"{a:0{n}b}"[::-1], 2))


def test_word_permutations():
    def permute(a, b, c):
        source, nibbles = (a + (b << 32)).to_bytes(8, "little"), [c >> shift & 15 for shift in (0, 4, 8, 12)]
        return int.from_bytes([source[i] if i < 8 else 255 * (source[i - 8] > 127) for i in nibbles], "little")

    for text, definition in {
        "prmt.b32": permute,
        "shf.l.wrap.b32": lambda a, b, c: (a + (b << 32)) << c % 32 >> 32,
        "shf.l.clamp.b32": lambda a, b, c: (a + (b << 32)) << min(c, 32) >> 32,
        "shf.r.wrap.b32": lambda a, b, c: (a + (b << 32)) >> c % 32,
        "shf.r.clamp.b32": lambda a, b, c: (a + (b << 32)) >> min(c, 32),
        f"lop3.b32 R, A, B, C, {(0xF0 & ~0xCC) ^ 0xAA};": lambda a, b, c: (a & ~b) ^ c,
    }.items():
        check(text, "b32", ["b32"] * 3, definition)


@pytest.mark.parametrize("t", ["f16", "f32", "f64"])
def test_comparisons_and_extremes(t):
    select = "selp.u32 R, 1, 0, %p0;"
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        for suffix in ("", "u"):

            def holds(a, b, name=name, suffix=suffix):
                return suffix == "u" if a != a or b != b else getattr(operator, name)(a, b)

            check(f"setp.{name}{suffix}.{t} %p0, A, B; {select}", "u32", [t, t], holds)
    check(f"setp.nan.{t} %p0, A, B; {select}", "u32", [t, t], lambda a, b: a != a or b != b)
    a, b = special_operands(DTYPES[t], 2)
    for pick in (min, max):
        numbers = ([x for x in pair if x == x] or [np.nan] for pair in zip(a, b, strict=True))
        expected = np.array([pick(pair, key=lambda x: (x, math.copysign(1, x))) for pair in numbers], a.dtype)
        assert_identical(compute(f"{pick.__name__}.{t}", t, a, b), expected, [a, b], pick)
        if t != "f64":
            expected[np.isnan(a) | np.isnan(b)] = np.nan
            assert_identical(compute(f"{pick.__name__}.NaN.{t}", t, a, b), expected, [a, b], pick)


@pytest.mark.parametrize("t", ["f32", "f64"])
@pytest.mark.parametrize("to", ["s16", "s32", "u32", "s64", "u64"])
def test_floats_saturate_to_integers(t, to):
    info = np.iinfo(DTYPES[to])
    for mode, rounded in {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}.items():

        def definition(a, rounded=rounded):
            if a != a:
                return 0 if t == "f32" and info.bits < 64 else 2 ** (info.bits - 1)
            return rounded(min(max(a, info.min), info.max))

        check(f"cvt.{mode}.{to}.{t}", to, [t], definition)


def nearest(exact, dtype, rounded=round):
    """For results in range."""
    info, exact = ml_dtypes.finfo(dtype), Fraction(exact)
    exponent = math.frexp(exact)[1] - 1
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return math.copysign(rounded(exact / unit) * unit, exact)


@pytest.mark.parametrize(
    ("to", "t"), [("f32", "f64"), ("f16", "f32"), ("f16", "f64"), ("bf16", "f32"), ("bf16", "f64")]
)
def test_narrowing_rounds_once(to, t):
    dtype, rng = DTYPES[to], np.random.default_rng(0)
    info = ml_dtypes.finfo(dtype)
    ties = rng.integers(-(2 ** (info.nmant + 2)), 2 ** (info.nmant + 2), 60) * 2.0 ** -rng.integers(0, 30, 60)
    ties = np.append(ties, np.arange(1, 9) * float(info.smallest_subnormal) / 2).astype(DTYPES[t])
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    for mode, rounded in {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}.items():
        expected = np.array([nearest(value, dtype, rounded) for value in x.tolist()]).astype(dtype)
        assert_identical(compute(f"cvt.{mode}.{to}.{t}", to, x), expected, [x], mode)


@pytest.mark.parametrize("t", ["s64", "u64"])
def test_integers_round_once(t):
    x = np.array([2**62 + 2**38 + nudge for nudge in (-1, 0, 1)] + [np.iinfo(DTYPES[t]).max], DTYPES[t])
    assert compute(f"cvt.rn.f32.{t}", "f32", x).tolist() == [nearest(value, np.float32) for value in x.tolist()]


@pytest.mark.parametrize(("t", "name", "scalar"), [("f32", "fmaf", ctypes.c_float), ("f64", "fma", ctypes.c_double)])
def test_fma_matches_the_c_library(t, name, scalar):
    oracle = ctypes.CFUNCTYPE(*[scalar] * 4)((name, ctypes.CDLL(ctypes.util.find_library("m"))))
    dtype, rng = DTYPES[t], np.random.default_rng(0)
    a, b, c = (random_values(dtype, 4000, rng) for _ in range(3))
    eps = np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        nudge = (rng.integers(1, 100, 4000) * eps).astype(dtype)
        beside_ties = [np.spacing(c) / 2 * (1 + nudge), 1 - nudge, c]
        tiny = [a * np.finfo(dtype).smallest_normal, b, c * np.finfo(dtype).smallest_subnormal]
        cases = np.concatenate([special_operands(dtype, 3), [a, b, c], [a, b, -a * b], beside_ties, tiny], axis=1)
    expected = np.array(list(itertools.starmap(oracle, cases.T.tolist())), dtype)
    assert_identical(compute(f"fma.rn.{t}", t, *cases), expected, cases, name)


def test_pairs_flushing_and_signs():
    a, b = np.array([1.5, -3, 1e-40, 8], np.float32), np.array([2, 0.25, -1e-41, -1], np.float32)
    halves = compute("cvt.rn.f16x2.f32", "b32", a, b)
    assert halves.view(np.float16).tolist() == [2, 1.5, 0.25, -3, 0, 0, -1, 8]
    assert compute("mul.rn.f16x2", "b32", halves, halves).view(np.float16).tolist() == [4, 2.25, 1 / 16, 9, 0, 0, 1, 64]
    np.testing.assert_array_equal(compute("sub.rn.f32x2", "b64", a.view("u8"), b.view("u8")).view("f4"), a - b)
    assert compute("add.ftz.f32", "f32", a, b).tolist() == [3.5, -2.75, 0, 7]
    assert compute("cvt.sat.f32.f32", "f32", b).tolist() == [1, 0.25, 0, 0]
    np.testing.assert_array_equal(compute("copysign.f32", "f32", a, b), np.abs(b) * np.sign(a))


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffles_as_cuda_c_defines_them(mode, width):
    def source(lane):
        first = lane // width * width
        if mode in ("bfly", "idx"):
            return lane ^ 5 if mode == "bfly" else first + 5
        wanted = lane - 5 if mode == "up" else lane + 5
        return wanted if first <= wanted < first + width else lane

    control = (32 - width) << 8 | 31 * (mode != "up")
    got = compute(f"shfl.sync.{mode}.b32 R|%p0, A, 5, {control}, -1;", "u32", np.arange(64, dtype=np.uint32))
    assert got.tolist() == [warp + source(lane) for warp in (0, 32) for lane in range(32)]


def test_votes_and_matches_leave_out_absent_lanes():
    values = [i * i % 5 for i in range(20)]
    for text, expected in {
        "vote.sync.ballot.b32 %r1, !%p0, -1;": [sum((x != 4) << i for i, x in enumerate(values))] * 20,
        "vote.sync.any.pred %p1, %p0, -1; selp.u32 %r1, 1, 0, %p1;": [1] * 20,
        "vote.sync.all.pred %p1, %p0, -1; selp.u32 %r1, 1, 0, %p1;": [0] * 20,
        "setp.lt.u32 %p0, %t, 20; vote.sync.all.pred %p1, %p0, -1; selp.u32 %r1, 1, 0, %p1;": [1] * 20,
        "match.any.sync.b32 %r1, %r0, -1;": [sum((x == own) << i for i, x in enumerate(values)) for own in values],
        "redux.sync.add.u32 %r1, %r0, -1;": [sum(values)] * 20,
        "mov.u32 %r1, %lanemask_lt;": [2**i - 1 for i in range(20)],
    }.items():
        body = f"ld.global.u32 %r0, [%x0]; setp.eq.u32 %p0, %r0, 4; {text} st.global.u32 [%x0], %r1;"
        assert run(body, words(20, values), threads=20)[0].tolist() == expected, text
