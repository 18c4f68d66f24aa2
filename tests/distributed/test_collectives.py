"""Each script checks itself on every rank, against NumPy on all the ranks' arrays."""

import pytest

from tests.distributed.jobs import assert_cases_pass


@pytest.mark.parametrize("ranks", [None, 2, 3])
@pytest.mark.parametrize("script", ["values.py", "derivatives.py"])
def test_jobs(script, ranks):
    assert_cases_pass(ranks, script)


def test_ranks_that_disagree_are_told_so_and_can_go_on():
    assert_cases_pass(3, "disagreements.py")
