import numpy as np
import pytest
import scipy.special

import tracegrad as tg
from tracegrad import ops, random
from tracegrad.loops.lower import lower
from tracegrad.trace import lift, wrap

KEY = random.key(2024)
# Counter, key and result, from the file kat_vectors of Random123.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""


def textbook_philox(key, stream, block):
    """Four 32-bit words, in Python's integers."""
    c, k = [block % 2**32, block >> 32, stream % 2**32, stream >> 32], [key % 2**32, key >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
        c = [high1 ^ c[1] ^ k[0], low1, high0 ^ c[3] ^ k[1], low0]
        k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
    return c


@pytest.mark.parametrize("line", KNOWN_ANSWERS.strip().splitlines())
def test_known_answers(line):
    words = np.array([int(word, 16) for word in line.split()], "<u4")
    block, stream, key, *expected = words.view("<u8")
    assert textbook_philox(int(key), int(stream), int(block)) == words[6:].tolist()
    halves = ops.random.philox_block(*(np.array([x]) for x in (key, stream, block)))
    assert np.concatenate(halves).tolist() == expected


@pytest.mark.parametrize("mode", ["interpret", "compile"])
@pytest.mark.parametrize("bits", [32, 64])
def test_words_at_any_position(mode, bits):
    key, stream = (np.uint64(x) for x in (0xFEDCBA9876543210, 0xF123456789ABCDEF))
    scattered = np.random.default_rng(0).integers(2**64, size=99, dtype=np.uint64)
    # Aligned runs share blocks between lanes; the other positions cannot.
    runs = [np.arange(128, dtype=np.uint64) + np.uint64(start) for start in (2**34 - 64, 2**63 + 1)]
    positions, per_block = np.concatenate([*runs, scattered]), 128 // bits
    generator = ops.PRIMITIVES[f"philox{bits}"]
    found = tg.jit(lambda *xs: wrap(generator(*map(lift, xs))), mode=mode)(key, stream, positions)
    blocks = np.array([textbook_philox(int(key), int(stream), int(p) // per_block) for p in positions], "<u4")
    np.testing.assert_array_equal(found, blocks.view(f"<u{bits // 8}")[np.arange(len(found)), positions % per_block])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_bits_depend_on_the_position_alone(dtype):
    with tg.config(mode="interpret"):
        flat = random.bits(KEY, 301 * 333, dtype)
    for threads in (1, 3):
        with tg.config(threads=threads):
            np.testing.assert_array_equal(random.bits(KEY, (301, 333), dtype).ravel(), flat)
    assert random.bits(KEY, (), dtype) == flat[0]
    fused = tg.jit(lambda key, row: (random.bits(key, (301, 333), dtype) + row)[::-2].T)(KEY, flat[:333])
    np.testing.assert_array_equal(fused, (flat.reshape(301, 333) + flat[:333])[::-2].T)


def test_a_draw_fuses_with_its_reader():
    graph = tg.jit(lambda key, x: np.sum(x * random.normal(key, x.shape))).lower(KEY, np.ones((512, 512))).optimized
    assert len(lower(graph).steps) == 1


def test_splits_folds_and_draws_are_all_different():
    numbers = np.array([*range(-3, 500), 2**32, 2**62, -(2**63)])
    folded = tg.jit(tg.vmap(random.fold_in, (None, 0)))(KEY, numbers)
    np.testing.assert_array_equal(folded[10], random.fold_in(KEY, 7))
    children = random.split(KEY, 500)
    words = np.concatenate([x.ravel() for x in (folded, children, random.split(children[0]), random.bits(KEY, 1000))])
    assert len(np.unique(words)) == len(words)


@pytest.mark.parametrize("seed", [0, 7, -1, np.int8(-1), np.uint64(2**64 - 1)])
def test_traced_seeds(seed):
    np.testing.assert_array_equal(tg.jit(random.key)(seed), random.key(seed))


def test_large_seeds_and_bad_arguments():
    assert random.key(3 * 2**64 + 5).tolist() == [5, 3]
    with pytest.raises(TypeError, match="one integer"):
        random.key(1.5)
    with pytest.raises(ValueError, match="2\\*\\*128"):
        random.key(2**128)
    with pytest.raises(TypeError, match="a key is a u64"):
        random.normal(0, 3)
    with pytest.raises(TypeError, match="vmap"):
        random.normal(random.split(KEY), 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_quantile(dtype):
    p = np.concatenate([np.geomspace(2.0**-64, 0.5, 2000), np.linspace(0.01, 0.5, 2000)]).astype(dtype)
    found = tg.jit(lambda p: wrap(ops.special.ndtri(lift(p))))(p)
    np.testing.assert_allclose(found, scipy.special.ndtri(p.astype(float)), rtol=8 * np.finfo(dtype).eps)
