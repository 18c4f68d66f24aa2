"""Installs tracegrad as a user would, outside the clone, and trains the digits example with no compiler on the path.

The environment gets the Python that runs this script, and the newest packages unless --oldest is given.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LEAST_ACCURACY = 95  # per cent
TEST_TOOLS = ("pytest", "hypothesis", "mpmath", "cffi", "cloudpickle")
# What leans on the insides of CPython, NumPy, SciPy and llvmlite, or on the formats of the other two packages.
VERSION_TESTS = """
    codegen_cpu/test_entry.py codegen_cpu/test_fourier.py codegen_cpu/test_lapack.py loops/test_llvm.py
    loops/test_pieces.py loops/test_conversions.py ops/test_table.py::test_values random/test_frozen_draws.py
    saving/test_round_trips.py test_pickling.py trace/test_tracing.py transforms/test_jit.py
    transforms/test_jit_state.py transforms/test_jit_watch.py
"""


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


def pip_install(python, *arguments):
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments)


def require_files(archive, names, expected):
    if (found := set(names)) != expected:
        sys.exit(f"{archive.name} lacks {sorted(expected - found)} and should not have {sorted(found - expected)}")


def checked_wheel(python, folder):
    """The wheel is built from the source distribution, so that both are tested."""
    pip_install(python, "build")
    run(python, "-m", "build", "-qq", "--outdir", folder, ROOT)
    (source,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    library = {"tracegrad/py.typed", *(str(path.relative_to(ROOT)) for path in ROOT.glob("tracegrad/**/*.py"))}
    with tarfile.open(source) as archive:
        names = [member.name.partition("/")[2] for member in archive if member.isfile()]
    beside = {"LICENSE", "MANIFEST.in", "PKG-INFO", "README.md", "pyproject.toml", "setup.cfg"}
    require_files(source, (name for name in names if ".egg-info/" not in name), library | beside)
    with zipfile.ZipFile(wheel) as archive:
        names = [name.rpartition(".dist-info/")[2] for name in archive.namelist()]
    require_files(wheel, names, library | {"METADATA", "RECORD", "WHEEL", "licenses/LICENSE", "top_level.txt"})
    return wheel


def train_digits(python, folder):
    script = shutil.copy(ROOT / "examples/digits.py", folder)
    bare = {"PATH": str(python.parent), "HOME": str(folder), "TQDM_DISABLE": "1"}
    printed = run(python, script, cwd=folder, env=bare, stdout=subprocess.PIPE, text=True).stdout
    print(printed, end="", flush=True)
    if float(printed.split()[-1].removesuffix("%")) < LEAST_ACCURACY:
        sys.exit(f"the accuracy is below {LEAST_ACCURACY}%")


def run_tests(python, arguments):
    pip_install(python, *(x for x in PROJECT["optional-dependencies"]["test"] if x.partition("=")[0] in TEST_TOOLS))
    run(python, "-m", "tracegrad", "info", cwd=ROOT)
    os.environ["TRACEGRAD_TEST_GPU"] = "none"
    run(python, "-m", "pytest", "--quiet", *arguments or (f"tests/{x}" for x in VERSION_TESTS.split()), cwd=ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit by its URL, and not a wheel")
    parser.add_argument("--oldest", action="store_true", help="take the oldest packages that pyproject.toml admits")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder to leave the environment in")
    parser.add_argument("--test", nargs=argparse.REMAINDER, help="then run pytest, by default where versions matter")
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # or pip might find the clone installed already
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        python = folder / "venv/bin/python"
        package = f"git+{ROOT.as_uri()}" if options.git else checked_wheel(python, folder)
        floors = [x.replace(">=", "==") for x in PROJECT["dependencies"]] if options.oldest else []
        pip_install(python, package, *floors, "scikit-learn", "tqdm")
        train_digits(python, folder)
        if options.test is not None:
            run_tests(python, options.test)


if __name__ == "__main__":
    main()
