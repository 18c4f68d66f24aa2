"""Runs PTX text in NumPy, and raises on what a GPU would let pass or get wrong only now and then.

It is stricter than the hardware in three ways. Threads that wait for each other must do so at the same instruction.
Only barriers order memory: fences do not, nor does a warp barrier that leaves out some running lanes. And a load of
memory that was never written raises even if its value goes unused.
"""

from tests.gpu.simulator.faults import Deadlock, Fault, Misaligned, OutOfBounds, Race, UninitializedRead
from tests.gpu.simulator.memory import Memory
from tests.gpu.simulator.program import Program

__all__ = ["Deadlock", "Fault", "Memory", "Misaligned", "OutOfBounds", "Program", "Race", "UninitializedRead"]
