import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tracegrad as tg
from tests.display.pages import shown
from tracegrad.cuda import transfers

LARGE = np.arange(2 * 300 * 1000, dtype=np.int32).reshape(2, 300, 1000)


def check_corners(page):
    (_, *columns), *rows = page.rows
    assert columns == ["0", "1", "2", "3", "…", "996", "997", "998", "999"]
    assert [row[0] for row in rows] == ["0", "1", "2", "3", "⋮", "296", "297", "298", "299"]
    for i, *cells in rows[:4] + rows[5:]:
        assert cells == [j if j == "…" else str(LARGE[0, int(i), int(j)]) for j in columns]
    assert "The matrix at [0, :, :]" in page.text


def test_a_shared_variable_shows_its_corners_and_copies_nothing():
    variable = tg.shared(LARGE, "w")
    shown(variable)  # for the imports
    tracemalloc.start()
    page = shown(variable)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check_corners(page)
    assert "shared w int32[2, 300, 1000] on cpu, 2.40 MB" in page.text and peak < LARGE.nbytes / 20


def test_from_a_gpu_only_the_corners_come_back(gpu, monkeypatch):
    array, sizes, download = tg.device_put(LARGE), [], transfers.download
    monkeypatch.setattr(transfers, "download", lambda *args: (sizes.append(args[1].size), download(*args)))
    for thing in (array, tg.shared(array)):
        page = shown(thing)
        check_corners(page)
        assert "on cuda:0" in page.text
    assert sum(sizes) == 2 * 64


@pytest.mark.parametrize(
    ("array", "rows"),
    [
        (np.array(2.5), [["", "2.5"]]),
        (np.zeros((3, 0)), []),
        (np.array([True, False]), [["", "0", "1"], ["", "True", "False"]]),
        (np.array([[np.nan, -0.0]], ml_dtypes.bfloat16), [["", "0", "1"], ["0", "nan", "-0"]]),
        (np.array([1 - 2j], np.complex64), [["", "0"], ["", "1-2j"]]),
        (np.array([2**64 - 1], np.uint64), [["", "0"], ["", "18446744073709551615"]]),
    ],
)
def test_every_rank_and_dtype(gpu, array, rows):
    assert shown(tg.shared(array)).rows == shown(tg.device_put(array, "cuda:0")).rows == rows
