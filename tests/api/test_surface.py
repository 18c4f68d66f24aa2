"""The reference lists the public names, and what a release had is kept."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
from tools.api_page import PAGE, page, summary
from tools.public_api import public_names

NAMES = public_names()


def parsed(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"np": np}))


def keeps(old, new):
    """Whether every call that suits `old` means the same to `new`."""
    before, after = (list(signature.parameters.values()) for signature in (old, new))
    kept = []
    for position, x in enumerate(before):
        if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD):
            y = next((y for y in after if (y.name == x.name) or (y.kind is x.kind is x.VAR_KEYWORD)), None)
        else:
            y = after[position] if position < len(after) else None
        is_wider = y and y.kind is y.POSITIONAL_OR_KEYWORD and x.kind in (x.POSITIONAL_ONLY, x.KEYWORD_ONLY)
        if not y or not (y.kind is x.kind or is_wider) or x.default not in (x.empty, y.default):
            return False
        if x.kind is x.POSITIONAL_OR_KEYWORD and x.name != y.name:
            return False
        kept.append(y)
    return all(y in kept or y.default is not y.empty or y.kind in (y.VAR_POSITIONAL, y.VAR_KEYWORD) for y in after)


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, c=2, d=3, **more)", True),
        ("(a, b=1)", False),
        ("(a, b=0, *, c=2)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_what_counts_as_keeping_a_signature(new, is_kept):
    assert keeps(parsed("(a, b=1, *, c=2)"), parsed(new)) == is_kept


@pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("release_*.txt")), ids=lambda path: path.stem)
def test_a_release_is_kept(release):
    current = {f"{x.owner}.{x.name}": x.signature for x in NAMES}
    for line in release.read_text().splitlines():
        name, bracket, parameters = line.partition("(")
        assert name in current
        assert not bracket or keeps(parsed(bracket + parameters), parsed(str(current[name]))), line


def test_the_reference_is_current():
    assert PAGE.read_text() == page(), "run python -m tools.api_page"


def test_every_function_says_what_it_does():
    assert [str(x) for x in NAMES if x.signature is not None and x.owner[:2] == "tg" and not summary(x.value)] == []


def test_completion_offers_only_public_names():
    for module in (tg, *(x.value for x in NAMES if inspect.ismodule(x.value) and x.value is not tg.numpy)):
        assert dir(module) == sorted(module.__all__)
    for thing in (tg.shared(0.0), tg.random.RandomStreams(0), tg.jit(np.sin).lower(1.0)):
        assert all(hasattr(thing, name) for name in dir(thing))
        assert not {"contents", "lock", "as_operand"} & set(dir(thing))
    assert tg.jit(lambda x: x + ("sum" in dir(x)) + 10 * ("storage" in dir(x)))(0) == 1


def test_other_processors_are_asked_for_by_name():
    lowered = tg.jit(lambda x: x * x).lower(np.ones(999, np.float32))
    assert "zmm" in lowered.assembly("avx512") and ".4s" in lowered.assembly("neon")
    assert "<4 x float>" in lowered.llvm_ir("sse4")
    with pytest.raises(ValueError, match="'neon', not 'sm_90'"):
        lowered.assembly("sm_90")
