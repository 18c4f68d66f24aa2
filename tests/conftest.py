"""What holds for the tests of every folder. Any of them may ask for a GPU."""

from collections.abc import MappingView, Set

import pytest

from tests.gpu.conftest import gpu, pytest_collection_modifyitems  # noqa: F401
from tests.repeatable import nothing_left_over, rewound_generators  # noqa: F401


def pytest_generate_tests(metafunc):
    """A set's order differs between processes, and parallel workers that collect different orders run nothing."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        for values in (*mark.args, *mark.kwargs.values()):
            if isinstance(values, Set) and not isinstance(values, MappingView):
                pytest.fail(f"{metafunc.definition.nodeid} is parametrised by a set; sort it", pytrace=False)
