"""The fuzzer can fail, and says so briefly."""

import numpy as np
import pytest

from tests.fuzz.arrays import array
from tests.fuzz.compare import Case, failure_of
from tests.fuzz.generate import EXACT, generate
from tests.fuzz.rounding import Reference
from tests.fuzz.shrink import shrink
from tests.graphs import traced
from tracegrad import ops
from tracegrad.codegen_cpu.kernels import accumulate, schedule

WHOLE, NORMAL = (array("float32", (40, 30), contents, 0) for contents in ("whole", "normal"))


@pytest.mark.parametrize(
    ("f", "x", "allowed", "refused"),
    [
        (lambda x: np.sqrt(x * x + 1) / 3, NORMAL, 0, 1),
        (lambda x: (x @ x.T).sum(0) / 3, WHOLE, 0, 1),
        (lambda x: np.exp(x) / 3, NORMAL, 4, 200),
        (lambda x: abs(x).sum(0), NORMAL, 20, 200),
    ],
)
def test_errors_are_allowed_only_as_far_as_rounding_explains_them(f, x, allowed, refused):
    reference = Reference(traced(f, x), [x])

    def difference(ulps):
        result = f(x)
        result.flat[7] += ulps * np.spacing(result.flat[7])
        return reference.difference([result], signed_zeros=True)

    assert difference(allowed) is None
    assert "1 of" in difference(refused)


def test_the_sign_of_a_zero_counts_unless_a_maximum_chose_it():
    x = np.zeros(3)
    assert Reference(traced(np.negative, x), [x]).difference([x], signed_zeros=True)
    assert not Reference(traced(lambda x: np.maximum(x, -x), x), [x]).difference([np.array([0.0, -0.0, 0.0])], True)


def test_a_planted_fault_is_found(monkeypatch):
    case = Case("import numpy as np\nf = lambda x: [x.max(0)]\narguments = [np.full((9, 99), -1)]", "host")
    assert failure_of(case) is None
    for module in (accumulate, schedule):
        monkeypatch.setattr(module, "identity", lambda combine, dtype: 0)
    assert failure_of(case).startswith("host: result 0 is 0, not -1")


def test_a_planted_fault_in_a_derivative_is_found(monkeypatch):
    case = Case("import numpy as np\nf = lambda x: [np.sin(x)]\narguments = [np.arange(9.0)]", "host", has_slope=True)
    assert failure_of(case) is None
    monkeypatch.setattr(ops.sin, "jvp", lambda tangents, out, x: tangents[0] * ops.cos(x) * 1.001)
    assert failure_of(case._replace(source=case.source.replace("9", "11"))).startswith("the slope is")


def test_shrinking_leaves_only_what_matters():
    sources = (generate(seed, EXACT).source for seed in range(100))
    source = next(source for source in sources if "np.pad" in source and len(source) > 600)
    small = shrink(source, lambda source: "np.pad" in source)
    assert "np.pad" in small
    assert len(small.splitlines()) <= 9
