import re
import sys
from functools import partial
from xml.etree import ElementTree

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.sparse

import tracegrad as tg
from tests.display.pages import HAS_DOT, shown
from tracegrad import ops
from tracegrad.display import graphs, listing
from tracegrad.ir import Graph, Node, Op, Origin, Type, Value
from tracegrad.stages import observed_by

X = np.ones(3)


def nested(xs, start):
    def step(total, x):
        return tg.cond(x > 0, lambda: np.sin(total), lambda: np.cos(total)), total

    return tg.scan(step, start, xs)


def chain(x, length):
    for _ in range(length):
        x = np.sin(x)
    return x


def labels(dot):
    """By box, its lines as Graphviz reads them: XML, in which two backslashes stand for one and a single is special."""
    found = {}
    for name, label in re.findall(r"^ *(n\d+) \[label=<(<table.*</table>)> color=\S+ fillcolor=\S+\]$", dot, re.M):
        lines = ["".join(row.itertext()) for row in ElementTree.fromstring(label)]
        assert not any("\\" in line.replace("\\\\", "") for line in lines)
        found[name] = [line.replace("\\\\", "\\") for line in lines]
    return found


def test_dot_has_a_box_for_each_operation_and_an_arrow_for_each_use():
    line = sys._getframe().f_lineno + 1
    dot = tg.jit(lambda a, b: np.exp(a) * b - a).lower(X, X).graph.dot()
    boxes = labels(dot)
    titles = {name: lines[0].partition("(")[0] for name, lines in boxes.items()}
    arrows = [f"{titles[a]}>{titles[b]}" for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)]
    assert arrows == ["a>exp", "exp>multiply", "b>multiply", "multiply>subtract", "a>subtract", "subtract>return %4"]
    assert ["exp(%0)", f"%2: f64[3] · test_graphs.py:{line}"] in boxes.values()


def test_nested_graphs_are_nested_clusters_and_values_have_the_numbers_of_the_listing():
    graph = tg.jit(nested).lower(X, 0.5).graph
    assert [len(indent) for indent in re.findall(r"^( *)subgraph cluster", graph.dot(), re.M)] == [2, 4, 4]
    for operation in re.findall(r"(?:sin|cos)\(%\d+\)", str(graph)):
        assert operation in [lines[0] for lines in labels(graph.dot()).values()]
    page = shown(graph)
    assert str(graph) in page.text and "return tg.scan(step, start, xs)" in page.text
    assert ({"scan.0", "cond.0", "cond.1", "xs", "start"} <= set(page.picture)) == HAS_DOT


def test_inputs_have_the_users_names():
    w, captured, rng = tg.shared(X, "w"), np.arange(3.0), tg.random.RandomStreams(0)

    def f(params, flag, x, *rest, v, m):
        return params["a"] * x.sum() * rest[0] * w * v + captured + rng.normal() + m @ X

    arguments = {"v": tg.shared(X), "m": scipy.sparse.eye_array(3, format="csr")}
    lowered = tg.jit(f, dynamic={"x": 1}).lower({"a": X}, True, np.ones((2, 5)), 2.0, **arguments)
    names = dict(zip(lowered.graph.names, lowered.graph.inputs, strict=False))
    assert len(lowered.graph.names) == len(lowered.graph.inputs) == len(lowered.optimized.inputs)
    assert names["x"].shape == (2, names["x.shape[1]"]) and names["m.indptr"].shape == (4,)
    assert {"params['a']", "rest[0]", "w", "shared variable", "captured array", "state"} < set(names)


NAMES = [
    "<script>alert(1)</script>",
    "\"'><img src=x onerror=y>",
    "&lt; &amp; &#65; &",
    r"\N \G \l \" \\",
    "{a|<p> b} ] ]]> --> $x$",
    "line\nbreak\r\0\x1b",
    "größe 重み 🙂",
    "\ud800\u202e",
]


def as_text(name):
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_names_stay_text(name):
    variable, text = tg.shared(X, name), as_text(name)
    code = (lambda tree: tree[name] * variable).__code__
    file = name.replace("/", "").replace("\ud800", "\udc80").replace("\0", "")[:16]

    def f(tree):
        return tree[name] * variable

    f.__name__, f.__code__ = name, code.replace(co_filename=file)
    jitted = tg.jit(f)
    np.testing.assert_equal(jitted({name: X}), X)
    lowered = jitted.lower({name: X})
    for thing in (variable, jitted, lowered, lowered.graph):
        assert text in shown(thing).text.replace("\xa0", " ")
    assert f"# {as_text(file)}:" in shown(lowered.graph).text
    assert repr(jitted).isprintable() and repr(lowered).isprintable()
    boxes = labels(lowered.graph.dot()).values()
    assert [text, "%1: f64[3]"] in boxes and len(boxes) == 5
    assert (text in shown(lowered.graph).picture) == HAS_DOT
    llvm.parse_assembly(lowered.llvm_ir()).verify()
    for stage in (lowered.loops(), lowered.llvm_ir(), lowered.assembly(), lowered.ptx()):
        assert stage.expandtabs().rstrip("\n") in shown(stage).text or "more line" in shown(stage).text


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_an_operations_name_and_parameters_stay_text(name):
    op = type("Mine", (Op,), {"name": name, "result_types": lambda *_: [], "effect": lambda *_: ops.exp.effect({})})()
    x = Value(Type(np.dtype(float)))
    graph = Graph([x], [Node(op, [x], {"say": name}, Origin("file", 1))], [])
    lines = [f"{as_text(name)}(%0)", f"say={name!r}", "file:1"]
    assert lines in labels(graph.dot()).values()
    assert (set(lines) <= set(shown(graph).picture)) == HAS_DOT


def test_without_graphviz_a_listing_says_what_to_install(monkeypatch, tmp_path):
    graph = tg.jit(nested).lower(X, 0.5).graph
    monkeypatch.setenv("PATH", str(tmp_path))
    for reason in ("needs the dot program", 'pip install "tracegrad[viz]"'):
        page = shown(graph)
        assert reason in page.text and str(graph) in page.text and not page.picture and ["%1", "start"] in page.rows
        with pytest.raises(RuntimeError, match=re.escape(reason)):
            graph.draw(tmp_path / "graph.svg")
        monkeypatch.setitem(sys.modules, "graphviz", None)
    graph.draw(tmp_path / "graph.dot")
    assert [file.read_text("utf-8") for file in tmp_path.iterdir()] == [graph.dot()]


def test_a_dot_program_that_fails_leaves_the_listing(monkeypatch, tmp_path):
    (tmp_path / "dot").write_text("#!/bin/sh\necho 'out of <memory>' >&2\nexit 1\n")
    (tmp_path / "dot").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    text = shown(tg.jit(np.tanh).lower(X).graph).text
    assert "out of <memory>" in text and "tanh(%0)" in text


@pytest.mark.parametrize(("ending", "start"), [("svg", b"<?xml"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_draw_writes_what_the_name_asks_for(tmp_path, ending, start):
    graph, path = tg.jit(nested).lower(X, 0.5).optimized, tmp_path / f"-o graph.{ending}"
    if HAS_DOT:
        graph.draw(path)
        assert path.read_bytes().startswith(start)
    else:
        with pytest.raises(RuntimeError):
            graph.draw(path)
    with pytest.raises(ValueError, match=r"\.svg, \.png, \.pdf, \.dot, and 'graph\.bmp'"):
        graph.draw("graph.bmp")


def test_a_large_graph_is_listed_in_part_and_never_laid_out(monkeypatch):
    monkeypatch.delattr(graphs, "_render")
    text = shown(tg.jit(chain, static_argnums=1).lower(X, listing.MOST_LINES + 98).graph).text
    assert "1,100 boxes" in text and "too large" in text and "100 more lines" in text


def test_a_lowered_call_shows_each_stage():
    lowered = tg.jit(lambda x: np.log(1 + np.exp(x))).lower(np.ones(64))
    assert repr(lowered).startswith("<lowered <lambda>: 1 input, 3 operations; see .graph")
    text = shown(lowered).text
    assert all(part in text for part in (str(lowered.graph), str(lowered.optimized), lowered.loops(), "define "))
    assert "softplus" in lowered.loops() and "softplus" not in str(lowered.graph)


def test_a_large_lowered_call_runs_only_the_stages_asked_for():
    lowered = tg.jit(chain, static_argnums=1).lower(X, 201)
    with observed_by(lambda name: pytest.fail(f"{name} ran")):
        assert "ask for .optimized" in shown(lowered).text and "201 operations" in repr(lowered)
    assert str(lowered.optimized) and "ask for .optimized" not in shown(lowered).text


def test_a_stage_that_fails_is_shown_with_its_error(monkeypatch):
    monkeypatch.setattr("tracegrad.codegen_cpu.generate.generate", lambda *_: 1 / 0)
    text = shown(tg.jit(np.tanh).lower(X)).text
    assert "ZeroDivisionError" in text and "tanh(in0" in text


@pytest.mark.parametrize(
    ("f", "arguments"),
    [
        (lambda: (), []),
        (lambda x: (x[x > 0], 1.0), [X]),
        (lambda x: np.fft.fft(x * 1j).real, [X]),
        (lambda x: np.linalg.solve(x, x) @ x, [np.eye(40)]),
        (tg.grad(lambda x: tg.while_loop(lambda y: y < 9, lambda y: y * y, x)), [2.0]),
        (lambda x: tg.nn.pool(tg.nn.conv(x, x), (1, 1)), [np.ones((1, 1, 3, 3))]),
        (lambda items: items.append(X), [tg.List([X])]),
    ],
)
def test_every_kind_of_program_can_be_shown(f, arguments):
    page = shown(tg.jit(f).lower(*arguments))
    assert "which fails" not in page.text and bool(page.picture) == HAS_DOT


def test_a_jitted_function_shows_its_signature_and_its_cache():
    @tg.jit(static_argnames="depth", fastmath=True)
    def model(x: np.ndarray, depth=2, *, table=np.broadcast_to(0, 1 << 40)) -> np.ndarray:  # noqa: B008
        return x * depth

    assert repr(model) == "<jit model(x, depth=2, *, table=...): 0 traces, 0 compilations>"
    model(X), model(np.ones(4, np.float32))
    page = shown(model)
    assert "2 traces, 2 compilations" in page.text
    assert page.rows[1:] == [
        ["options", "static=['depth'], fastmath=True"],
        ["traced again since", "the argument x was ndarray f64[3], and is ndarray f32[4]"],
        ["last traced for", "x: ndarray f32[4]"],
    ]
    assert repr(tg.jit(tg.grad(chain))).startswith("<jit chain(x, length)")
    assert repr(tg.jit(partial(chain, length=3))).startswith("<jit chain(x, *, length=3)")
    assert "jit tanh(" in shown(tg.jit(np.tanh)).text
