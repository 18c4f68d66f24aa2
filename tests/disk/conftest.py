import pytest

import tracegrad as tg
from tracegrad.disk import keys, store


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache. It stays on even if somebody edits the source while the tests run."""
    for module in (keys, store):
        monkeypatch.setattr(module, "is_as_imported", lambda: True)
    with tg.config(cache=tmp_path / "cache"):
        yield tmp_path / "cache"
