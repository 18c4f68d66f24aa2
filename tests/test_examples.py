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


def test_sparse_logistic_regression():
    output = run("examples/sparse_logistic_regression.py").stdout
    assert percentage(output) >= 90
    assert output.endswith("compilations of the step: 1\n")


def test_importing_loads_nothing_heavy():
    modules = run("-c", "import sys, tracegrad; print(*sys.modules)").stdout.split()
    assert not {"llvmlite", "scipy", "ml_dtypes"} & set(modules)


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


GPU_PAGES = [ROOT / f"docs/{name}.md" for name in ("gpu", "cudnn", "kernels", "nccl")]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_in(page) and page not in GPU_PAGES
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page):
    run("-c", code_in(page))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", GPU_PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_on_gpus_runs(gpu, page):
    exec(code_in(page), {})
