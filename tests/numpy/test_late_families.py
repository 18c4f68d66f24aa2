"""A first call loads the families of rules and the passes that it uses, and no others."""

import subprocess
import sys

from tracegrad.numpy.rules import LATER_FAMILIES
from tracegrad.trace import FUNCTIONS, METHODS, PROPERTIES, fill_tables


def test_every_listed_name_has_a_rule():
    fill_tables()
    known = {key[1] if isinstance(key, tuple) else key.__name__ for key in FUNCTIONS} | {*METHODS, *PROPERTIES}
    assert {name for names in LATER_FAMILIES.values() for name in names.split()} <= known


def test_a_first_derivative_imports_only_what_it_uses():
    source = """if True:
        import sys, numpy as np, tracegrad as tg
        step = lambda carry, x: (tg.nn.softmax(np.tile(carry[:1], 2)[x.astype(int) * np.arange(2)] * x), None)
        tg.jit(tg.grad(lambda x: tg.scan(step, x, np.ones(3))[0].cumsum().sum())).lower(np.ones(2)).loops()
        print(*sys.modules)
    """
    loaded = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()
    assert {"tracegrad.numpy.rules.repeating", "tracegrad.passes.control.prune"} <= set(loaded)
    unused = (
        "numpy.rules.padding passes.differentiate.lanes passes.control.step_products transforms.checkpoint ops.labels"
    )
    assert not {f"tracegrad.{name}" for name in unused.split()} & set(loaded)
