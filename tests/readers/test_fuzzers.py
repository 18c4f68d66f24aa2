import subprocess
import sys
from pathlib import Path

SLICE = {
    "checkpoint_bytes": 200,
    "checkpoint_nodes": 600,
    "other_tools": 300,
    "function_bytes": 100,
    "interpreted": 300,
    "compiled": 12,
    "toml": 200,
    "environment": 200,
}


def test_a_slice_of_each_fuzzer():
    command = [sys.executable, "-m", "tests.readers", *(f"{name}:{count}" for name, count in SLICE.items())]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = dict(line.split(": ") for line in done.stdout.splitlines()[-len(SLICE) :])
    assert all(" refused" in outcomes[name] for name in SLICE if name != "compiled")
    assert all(" read" in outcomes[name] for name in ("checkpoint_nodes", "other_tools", "toml", "environment"))
    assert all(" ran" in outcomes[name] for name in ("interpreted", "compiled"))
