"""A test in any folder may ask for a GPU."""

from tests.gpu.conftest import gpu, pytest_collection_modifyitems  # noqa: F401
