"""Runs Python functions on stand-ins for arrays, and records what they do as a graph."""

# ruff: noqa: F401
from tracegrad.trace.cells import Cell
from tracegrad.trace.guards import Path
from tracegrad.trace.recording import Recording, Skeleton, call, record, split, traceable
from tracegrad.trace.source import user_errors
from tracegrad.trace.stack import Trace, active_trace, assign, current_trace, lift, stabilizing, wrap
from tracegrad.trace.storage import Storage
from tracegrad.trace.tracer import (
    FUNCTIONS,
    METHODS,
    PROPERTIES,
    Form,
    Resizable,
    Tracer,
    Varying,
    as_array,
    as_resident,
    describe,
    fill_tables,
    is_dynamic,
    is_value,
)
