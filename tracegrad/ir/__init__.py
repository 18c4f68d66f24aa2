"""The typed SSA graph that every transform reads and writes, with its printer, verifier and interpreter."""

from tracegrad.ir.graph import UNKNOWN, Constant, Dim, Effect, Graph, Node, Op, Origin, Shape, Type, Value
from tracegrad.ir.interpreter import interpret
from tracegrad.ir.verifier import verify

__all__ = [
    "UNKNOWN",
    "Constant",
    "Dim",
    "Effect",
    "Graph",
    "Node",
    "Op",
    "Origin",
    "Shape",
    "Type",
    "Value",
    "interpret",
    "verify",
]
