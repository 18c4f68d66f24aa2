"""Tables, differences and timelines."""

import json
import linecache
from xml.etree import ElementTree

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.units import byte_size, duration

X = np.linspace(1, 2, 2000)


def defined(source, file, monkeypatch):
    """As a notebook's cell would be."""
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    scope = {"np": np}
    exec(compile(source, file, "exec"), scope)
    return scope["f"]


def test_text_fits_and_html_is_escaped(monkeypatch):
    line = "x = np.sort(np.exp(-x))  # <script>alert('&')</script>\x1b[2J" + " long" * 40
    f = defined("def f(x):\n" + f"    {line}\n" * 15 + "    return x", "<b>.py", monkeypatch)
    f.__name__ = "<i>\nname"
    profile = tg.profile(f, X)
    assert len(profile.kernels) == 30
    assert "and 10 more" in str(profile) and "more" not in str(profile.kernels)
    assert "<b>.py:2  x = np.sort" in str(profile.lines)
    for view in (profile, profile - profile, profile.kernels[:2], profile.memory_by_kernel):
        assert max(map(len, str(view).split("\n"))) <= 120 and "\x1b" not in str(view)
        page = ElementTree.fromstring(f"<body>{view._repr_html_().replace('<details open', '<details')}</body>")
        assert not {"script", "i"} & {element.tag for element in page.iter()}
        assert "<script>alert('&')</script>" in "".join(page.itertext())


def test_a_difference_matches_lines_that_have_moved(monkeypatch):
    old = defined("def f(x):\n    y = np.sort(x)\n    return np.exp(y)", "old.py", monkeypatch)
    new = defined("\n\ndef f(x):\n    y = np.sort(x)\n    return np.sin(y)", "new.py", monkeypatch)
    before, after = tg.profile(old, X), tg.profile(new, X)
    changes = {row.name: row for row in (after - before).lines}
    sides = {name: (row.before is not None, row.after is not None) for name, row in changes.items()}
    assert sides == {"y = np.sort(x)": (1, 1), "return np.exp(y)": (1, 0), "return np.sin(y)": (0, 1)}
    assert changes["return np.exp(y)"].change < 0 < changes["return np.sin(y)"].change
    assert sum(row.change for row in changes.values()) == pytest.approx(after.kernel_seconds - before.kernel_seconds)
    with pytest.raises(TypeError):
        after - 1


def test_a_trace_nests_and_stays_small_for_a_long_loop(tmp_path):
    profile = tg.profile(lambda x: tg.fori_loop(0, 2000, lambda i, x: np.sin(x), x), X[:400])
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {x["args"]["name"] for x in events if x["name"] == "thread_name"} == {"compiling", "cpu"}
    slices = [x for x in events if x["ph"] == "X"]
    assert all(x["ts"] >= 0 and x["dur"] >= 0 and {"name", "cat", "pid", "tid"} <= x.keys() for x in slices)
    (whole,), (loop,) = ([x for x in slices if x["name"].startswith(name)] for name in ("compile", "scan"))
    steps, stages = ([x for x in slices if key(x)] for key in (lambda x: "sin" in x["name"], lambda x: x["tid"] == 1))
    assert (len(steps), steps[0]["args"]["calls"]) == (32, 2000)
    assert {"trace", "LLVM"} <= {x["name"] for x in stages}
    for outer, inner in ((loop, steps), (whole, stages)):
        assert all(outer["ts"] <= x["ts"] <= x["ts"] + x["dur"] <= outer["ts"] + outer["dur"] + 1e-6 for x in inner)
    assert loop["ts"] >= whole["dur"]


def test_units():
    seconds = [0, 7e-9, 999.7e-9, 12.34e-6, -0.5, 4000]
    assert [*map(duration, seconds)] == ["0 ns", "7 ns", "1.00 us", "12.3 us", "-500 ms", "4000 s"]
    assert [*map(byte_size, [999, 1_500_000])] == ["999 B", "1.50 MB"]
