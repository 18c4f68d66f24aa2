"""docs/coverage.md says what the code does. That the table reaches every rule is checked in ops/test_table.py."""

import re

import numpy as np
import pytest

import tracegrad as tg
from tools.coverage_page import PAGE, VERSION, page


def listed(text):
    """The status of each name on a page, by part of NumPy and name."""
    statuses = {}
    for part, section in re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL):
        for status, body in re.findall(r"^### ([^\n]+)\n(.*?)(?=^### |\Z)", section, re.MULTILINE | re.DOTALL):
            names = re.sub(r" \| .*", "", body)  # less the reasons
            statuses |= {(part, name): status for name in re.findall(r"`(\w+)`", names)}
    return statuses


def test_the_page_is_current():
    """Another version of NumPy has other names, and only those that both have can be compared."""
    written, current = listed(PAGE.read_text()), listed(page())
    shared = written.keys() & current.keys()
    assert len(shared) > 400
    assert {key: written[key] for key in shared} == {key: current[key] for key in shared}, "run tools.coverage_page"
    if f"NumPy {VERSION}," in PAGE.read_text():
        assert PAGE.read_text() == page(), "run python -m tools.coverage_page"


def test_every_refusal_on_the_page_has_a_reason():
    assert "it has no rule" not in PAGE.read_text()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (np.array_str, "no contents"),
        (lambda x: np.shares_memory(x, x), "no place in memory"),
        (lambda x: x.resize(4), "use np.resize"),
        (lambda x: x.tobytes(), "no contents"),
        (np.min_scalar_type, "cannot depend on values"),
    ],
)
def test_a_refusal_gives_its_reason(function, reason):
    with pytest.raises(tg.UnsupportedError, match=reason):
        tg.jit(function)(np.ones(3))


def test_attributes_about_memory_are_absent():
    assert tg.jit(lambda x: x + hasattr(x, "flags"))(np.zeros(1)) == 0
    with pytest.raises(AttributeError, match="no place in memory"):
        tg.jit(lambda x: x.strides)(np.ones(3))
