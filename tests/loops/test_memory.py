import itertools
import random

from tracegrad.loops.memory import ALIGNMENT, Arena


def test_live_blocks_never_overlap():
    rng, arena, live = random.Random(0), Arena(), {}
    for _ in range(3000):
        if live and rng.random() < 0.5:
            offset = rng.choice(list(live))
            arena.release(offset)
            del live[offset]
        else:
            size = rng.choice([0, 1, 64, 1000, 4096, 100_000])
            offset = arena.allocate(size)
            assert offset % ALIGNMENT == 0
            assert offset not in live
            live[offset] = size
        edges = [*sorted(live), arena.size]
        assert all(start + live[start] <= following for start, following in itertools.pairwise(edges))


def test_neighbouring_holes_join():
    arena = Arena()
    offsets = [arena.allocate(640) for _ in range(4)]
    for position in (0, 2, 1):
        arena.release(offsets[position])
    assert (arena.allocate(1920), arena.size) == (0, 2560)
