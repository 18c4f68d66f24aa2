import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.graphs import built, op_names, traced
from tracegrad import ops
from tracegrad.errors import UnsupportedError, VerificationError
from tracegrad.ir import UNKNOWN, Constant, Graph, Node, Type, Value, interpret, verify
from tracegrad.ir.dtypes import FLOAT32, FLOAT64, INT64, canonical


def test_printing_names_types_parameters_and_lines():
    def f(x):
        return np.exp(x).sum(axis=0) * 2

    line = f.__code__.co_firstlineno + 1
    assert [" ".join(text.split()) for text in str(traced(f, np.ones((2, 3), "float32"))).splitlines()] == [
        "graph(%0: f32[2, 3]):",
        f"%1: f32[2, 3] = exp(%0) # test_graph.py:{line}",
        f"%2: f32[3] = sum(%1, axes=[0]) # test_graph.py:{line}",
        f"%3: f32[3] = multiply(%2, 2.0) # test_graph.py:{line}",
        "return %3",
    ]


def test_printing_nested_graphs_and_run_time_sizes():
    def f(n):
        branch = built(lambda k: -k, np.array(0))
        (count,) = n.builder.apply(ops.cond, [n, n], {"graphs": (branch,)})
        return n.builder.iota(count.value)

    assert str(built(f, np.array(0))).splitlines() == [
        "graph(%0: i64[]):",
        "  %1: i64[] = cond(%0, %0)",
        "    cond.0(%2: i64[]):",
        "      %3: i64[] = negative(%2)",
        "      return %3",
        "  %4: i64[%1] = iota(shape=[%1])",
        "  return %4",
    ]


class TestVerifier:
    graph = built(lambda x: ops.sin(ops.exp(x)), np.ones(3))

    def test_use_before_definition(self):
        with pytest.raises(VerificationError, match=r"sin.*not defined before"):
            verify(Graph(self.graph.inputs, self.graph.nodes[::-1], self.graph.outputs))

    def test_a_value_defined_twice(self):
        with pytest.raises(VerificationError, match="belongs elsewhere"):
            verify(Graph(self.graph.inputs, self.graph.nodes * 2, self.graph.outputs))

    def test_a_wrong_result_type(self):
        graph = built(ops.exp, np.ones(3))
        graph.outputs[0].type = Type(FLOAT32, (3,))
        with pytest.raises(VerificationError, match="wrong type"):
            verify(graph)

    def test_a_size_must_be_an_earlier_integer(self):
        for size, inputs in [(Value(Type(INT64)), 0), (Value(Type(FLOAT64)), 1)]:
            with pytest.raises(VerificationError):
                verify(Graph([size] * inputs + [Value(Type(FLOAT64, (size,)))], [], []))

    def test_operands_must_match(self):
        with pytest.raises(VerificationError, match="add is not defined"):
            Node(ops.add, [Value(Type(FLOAT64)), Value(Type(FLOAT32))], {}, UNKNOWN)


def test_dead_code_goes():
    assert op_names(built(lambda x: [ops.exp(x), ops.sin(x)][1], np.ones(3))) == ["sin"]


def test_uniform_constants_are_shared_by_bit_pattern():
    assert Constant.of(np.zeros(3)) is Constant.full(Type(FLOAT64, (3,)), 0)
    assert Constant.of(np.zeros(3)) is not Constant.of(-np.zeros(3))
    assert Constant.of(np.array([0.0, -0.0, 0.0])).data.shape == (3,)


def test_dtypes():
    assert canonical(">f8") is FLOAT64
    assert canonical(np.longlong) is INT64
    assert canonical(ml_dtypes.bfloat16).name == "bfloat16"
    for dtype in (np.clongdouble, object, "U3", "M8[s]"):
        with pytest.raises(UnsupportedError, match="not supported"):
            canonical(dtype)


def test_the_interpreter_is_silent_about_floating_point():
    with np.errstate(all="raise"):
        assert np.isnan(interpret(built(ops.log, np.ones(1)), [-np.ones(1)])[0]).all()


def test_a_graph_knows_what_its_nested_graphs_hold():
    def step(x, _):
        return np.sin(x.astype("float32")).astype("float64"), None

    graph = traced(lambda x: tg.scan(step, x, length=2)[0], np.ones(3))
    assert {op.name for op in graph.operations} - {"copy"} == {"scan", "convert", "sin"}
    assert graph.dtypes == {FLOAT32, FLOAT64}


def test_a_copy_with_operands_of_another_type_has_its_type_inferred_again():
    graph, builder = built(lambda x: ops.sin(x).sum([0]), np.ones((2, 3), "float32")), ops.Builder()
    same, other = (builder.inline(graph, [builder.input(Type(FLOAT32, (2, n)))])[0] for n in (3, 5))
    assert (same.value.type, other.value.type) == (Type(FLOAT32, (3,)), Type(FLOAT32, (5,)))
