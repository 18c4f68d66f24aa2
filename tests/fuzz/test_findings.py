"""What the fuzzer has found, shrunk."""

import pytest

from tests.fuzz.compare import Case, check


def check_function(function, *arguments, target="host", call="bare"):
    """Each argument is a dtype, a shape and perhaps its contents."""
    arrays = ", ".join(f"array{(*(*x, 'normal')[:3], seed)}" for seed, x in enumerate(arguments))
    imports = "import numpy as np\nimport tracegrad as tg\nfrom tests.fuzz.arrays import array"
    check(Case(f"{imports}\nf = {function}\narguments = [{arrays}]", target, call))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_select_reads_no_more_than_its_one_float(dtype):
    select = "lambda x, y: [np.where(x.sum() > 0.5, y, x.sum())]"
    check_function(select, (dtype, (12,)), (dtype, (1,)))


@pytest.mark.parametrize("target", ["host", "sse4"])
def test_winograd_on_an_image_of_one_window(target):
    conv = "tg.nn.conv(x, w, stride=(1, 1), padding=[(0, 0)] * 2, dilation=(1, 1), groups=1, algo='winograd')"
    for result in (conv, f"tg.grad(lambda w: {conv}.sum())(w)"):
        check_function(
            f"lambda w, x: [{result}]", ("float32", (17, 20, 3, 3)), ("float32", (1, 20, 3, 3)), target=target
        )


@pytest.mark.parametrize("row", [(1,), (1, 1), (3,)])
def test_the_last_of_repeated_writes_stays_whatever_the_rows_shape(row):
    write = "lambda x, i, v: [y := x.copy(), y.__setitem__(i, v)][:1]"
    check_function(write, ("float64", (30, *row)), ("int64", (200, 3), 30), ("float64", (200, 1, *row)))


@pytest.mark.usefixtures("gpu")
def test_a_gpu_adds_at_an_index_that_it_has_just_checked():
    beside_a_copy = "lambda x, y, i: [y, tg.grad(lambda x: x[i])(x)]"
    check_function(beside_a_copy, ("float64", (2,)), ("float64", (2,)), ("int64", (), 2), target="gpu")


@pytest.mark.parametrize(
    ("target", "dtype", "length", "step"), [("host", "int64", 2052, 1), ("avx512", "float32", 30802, 2)]
)
def test_a_row_of_padding_is_not_read_where_its_last_vector_is_half_empty(target, dtype, length, step):
    padded = f"lambda x, y: [(np.pad(x[:, ::{step}], [(1, 3), (0, 0)]).astype('float32') * y).sum(1)]"
    check_function(padded, (dtype, (2, step * length), "whole"), ("float32", (length,), "whole"), target=target)
