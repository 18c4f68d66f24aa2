"""Each script checks itself on every rank, against NumPy on all the ranks' arrays."""

import pytest

from tests.distributed.jobs import assert_cases_pass


@pytest.mark.parametrize(
    ("ranks", "scripts"),
    [
        (None, "values.py derivatives.py"),
        (2, "tools.py values.py derivatives.py programs.py"),  # tools.py must be the one to join
        (3, "values.py derivatives.py parallel.py disagreements.py"),
    ],
)
def test_jobs(ranks, scripts):
    assert_cases_pass(ranks, *scripts.split())
