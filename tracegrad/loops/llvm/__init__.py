"""Writes LLVM IR as text. LLVM's syntax lives here alone: generators use operators and `with` blocks.

Text is about twenty times quicker to produce than `llvmlite.ir` objects.
"""

# ruff: noqa: F401
from tracegrad.loops.llvm.function import UNOPTIMIZED, Function, Loop
from tracegrad.loops.llvm.module import Module
from tracegrad.loops.llvm.values import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    PTR,
    U8,
    U16,
    U32,
    U64,
    VOID,
    Kind,
    Operand,
    Reg,
    Ty,
    ty,
)
from tracegrad.loops.llvm.variables import Variable
