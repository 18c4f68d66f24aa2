import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def percentage(text):
    return float(re.search(r"([\d.]+)%", text)[1])


def test_digits():
    done = run("examples/digits.py")
    assert percentage(done.stdout) >= 97
    assert "60/60" in done.stderr


def test_logistic_regression():
    output = run("examples/logistic_regression.py").stdout
    assert re.search(r"nan in NumPy, [\d.]+ in tracegrad", output)
    assert percentage(output) == 100


def test_importing_loads_nothing_heavy():
    modules = run("-c", "import sys, tracegrad; print(*sys.modules)").stdout.split()
    assert not {"llvmlite", "scipy", "ml_dtypes"} & set(modules)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/derivatives.md", "docs/architecture.md", "docs/custom-derivatives.md"]
)
def test_the_code_in_a_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    run("-c", "\n".join(blocks))
