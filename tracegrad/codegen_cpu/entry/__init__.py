"""The native way from a Python call into a compiled program and back.

One builtin function, compiled once a process, interprets tables of steps. A table checks the arguments and whatever
else a specialisation relies on, runs its program and builds the result. Writing one needs no compiler.
"""

from tracegrad.codegen_cpu.entry.dispatch import make_entry
from tracegrad.codegen_cpu.entry.hosts import host_table
from tracegrad.codegen_cpu.entry.table import Register, Spare, Table, TableWriter, release_arenas

__all__ = ["Register", "Spare", "Table", "TableWriter", "host_table", "make_entry", "release_arenas"]
