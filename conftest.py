"""Runs before anything imports tracegrad, here or in a child process."""

import os

os.environ["TRACEGRAD_CONFIG"] = "off"  # a developer's own settings files must not reach the tests
os.environ["TRACEGRAD_CACHE"] = "off"  # they must compile what they test, and leave nothing behind
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # idle threads that spin would take the other worker's core
# Parallel workers get one hash order on every run, and their own children another.
seed = os.environ.get("PYTHONHASHSEED", "")
os.environ["PYTHONHASHSEED"] = str(int(seed) + 1 if seed.isdigit() else 1)
