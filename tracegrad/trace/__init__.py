"""Runs Python functions on stand-ins for arrays, and records what they do as a graph."""

# ruff: noqa: F401
from tracegrad.trace.cells import Cell
from tracegrad.trace.guards import Path
from tracegrad.trace.leaves import Resizable, Varying, as_array, as_resident, describe, is_dynamic, is_value
from tracegrad.trace.recording import Recording, Skeleton, call, record, split, traceable
from tracegrad.trace.source import user_errors
from tracegrad.trace.stack import active_trace, assign, current_trace, lift, stabilizing, wrap
from tracegrad.trace.storage import Storage
from tracegrad.trace.trace import Trace
from tracegrad.trace.tracer import FUNCTIONS, METHODS, PROPERTIES, Form, Tracer, fill_tables
