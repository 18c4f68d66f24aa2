"""Editing code, reading errors and watching progress, as in a notebook."""

import itertools
import os
import textwrap

import pytest

from tests.display.kernels import Cells, started_kernel

_seconds = itertools.count(2_000_000_000, 10)


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with started_kernel(folder) as manager:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(120)
        cells = Cells(client, folder)
        cells("import numpy as np, tracegrad as tg\ntg.config.progress = False")
        # The second call takes the native path.
        cells("def twice(f):\n    return [float(f(np.float64(3))) for _ in range(2)]")
        yield cells
        client.stop_channels()


def both(number):
    return str([float(number)] * 2)


EDITS = {
    "function": ("def helper(x): return x * N", "helper(x)"),
    "jitted function": ("@tg.jit\ndef helper(x): return x * N", "helper(x)"),
    "function under grad": ("def helper(x): return x * x * N / 2", "tg.grad(helper)(x)"),
    "gradient": ("@tg.grad\ndef helper(x): return x * x * N / 2", "helper(x)"),
    "loop body": ("def helper(i, x): return x * N", "tg.fori_loop(0, 1, helper, x)"),
    "custom rule": (
        "@tg.custom_jvp\ndef helper(x): return x\n@helper.defjvp\ndef _(p, t): return p[0], t[0] * N * p[0]",
        "tg.grad(helper)(x)",
    ),
    "custom function": (
        "@tg.custom_jvp\ndef helper(x): return x * N\nhelper.defjvp(lambda p, t: (helper(*p), t[0]));",
        "helper(x)",
    ),
    "batched function": ("@tg.vmap\ndef helper(x): return x * N", "helper(np.reshape(x, 1))[0]"),
    "jitted gradient": ("def loss(x): return x * x * N / 2\nhelper = tg.jit(tg.grad(loss))", "helper(x)"),
    "default": ("def helper(x, n=N): return x * n", "helper(x)"),
    "class": ("class helper:\n    def apply(self, x): return x * N", "helper().apply(x)"),
    "jitted method": ("class helper:\n    @tg.jit\n    def apply(self, x): return x * N", "helper().apply(x)"),
    "number": ("helper = N", "x * helper"),
    "array": ("helper = np.array([N, 0.0])", "(x * helper).sum()"),
    "shared variable": ("helper = tg.shared(N * 1.0)", "x * helper"),
}


@pytest.mark.parametrize("kind", EDITS)
def test_running_an_edited_cell_takes_effect(cell, kind):
    definition, use = EDITS[kind]
    assert cell(definition.replace("N", "2")) is None
    assert cell(f"f = tg.jit(lambda x: {use})\ntwice(f)") == both(6)
    cell(definition.replace("N", "5"))
    assert cell("twice(f)") == both(15)


def test_running_a_cell_unchanged_compiles_nothing(cell):
    cell("def same(x): return x + 1")
    cell("f = tg.jit(lambda x: same(x))\ntwice(f)")
    cell("def same(x): return x + 1")
    assert cell("twice(f), f.cache_info().compiles") == f"({both(4)}, 1)"
    assert cell("f.cache_info().last_retrace") == "'same changed'"


def save(cell, module, source):
    file = cell.folder / f"{module}.py"
    file.write_text("import numpy as np, tracegrad as tg\n" + textwrap.dedent(source))
    os.utime(file, (next(_seconds),) * 2)


# `from module import helper` makes a second name for a number or an array, which no reload reaches.
RELOADED = [kind for kind in EDITS if kind not in ("number", "array", "shared variable")]


@pytest.mark.parametrize("mode", ["2", "2 --full"])
@pytest.mark.parametrize("kind", RELOADED)
def test_autoreload_takes_effect(cell, kind, mode):
    (definition, use), module = EDITS[kind], f"edited_{RELOADED.index(kind)}_{len(mode)}"
    save(cell, module, definition.replace("N", "2"))
    cell(f"%load_ext autoreload\n%autoreload {mode}")
    cell(f"from {module} import helper\nplain = lambda x: {use}\nf = tg.jit(plain)")
    assert cell("twice(f) + twice(plain)") == str([6.0] * 4)
    save(cell, module, definition.replace("N", "5"))
    result = cell("twice(f) + twice(plain)")
    cell("%autoreload 0")
    assert result == str([15.0] * 4)


def test_errors_and_listings_name_the_cell_and_its_line(cell):
    cell("def pick(x, i):\n    y = x + 1\n    return y[i] @ x")
    number = cell.number
    assert cell("tg.jit(pick)(np.ones((2, 3)), 0)").endswith(f"(at In[{number}]:3)")
    compiled = cell("f = tg.jit(lambda x, i: pick(x, i))\nf(np.ones((2, 2)), 7)")
    assert compiled.startswith("IndexError") and compiled.endswith(f"(at In[{number}]:3)")
    assert f"# In[{number}]:2" in cell("f.lower(np.ones((2, 2)), 0).graph")
    assert "y = x + 1" in cell.data["text/html"]

    cell("def pick(x, i):\n\n    y = x + 1\n    return y[i] @ x")
    number = cell.number
    assert cell("f(np.ones((2, 2)), 7)").endswith(f"(at In[{number}]:4)")
    cell("def pick(x, i):\n\n    y = x + 1\n    return y[i] @ x")
    number = cell.number
    assert cell("f(np.ones((2, 2)), 7)").endswith(f"(at In[{number}]:4)")


def test_code_is_shown_as_lines_and_not_as_a_quoted_string(cell):
    assert cell("tg.jit(np.tanh).lower(np.ones(50)).loops()").endswith("\n    out0[i0] = tanh(in0[i0])")


def test_progress_is_one_display_that_updates_and_is_emptied(cell):
    result = cell("""
        import threading
        from unittest import mock
        from tracegrad.display import progress

        show, updates = progress._NotebookLine.__call__, threading.Semaphore(0)

        def slow(x):
            assert updates.acquire(timeout=60) and updates.acquire(timeout=60)
            return x * 2

        spy = mock.patch.object(progress._NotebookLine, "__call__", lambda *args: (show(*args), updates.release()))
        with spy, mock.patch.multiple(progress, DELAY=0, INTERVAL=0.01), tg.config(progress=True):
            result = float(tg.jit(slow)(3.0))
        result
    """)
    assert result == "6.0"
    first, *updates, last = [x for x in cell.messages if "display_data" in x["msg_type"]]
    assert first["msg_type"] == "display_data" and "Compiling slow" in first["content"]["data"]["text/plain"]
    assert updates and all(x["content"]["transient"] == first["content"]["transient"] for x in (*updates, last))
    assert last["msg_type"] == "update_display_data" and not any(last["content"]["data"].values())
