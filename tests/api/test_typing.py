import subprocess
import sys
from pathlib import Path


def test_type_checkers_see_through_the_decorators():
    program, root = Path(__file__).with_name("typed_program.py"), Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
