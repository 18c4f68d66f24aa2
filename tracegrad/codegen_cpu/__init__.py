"""The CPU target: schedule, emit and load machine code."""
