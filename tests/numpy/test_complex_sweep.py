"""No function may drop an imaginary part or skip a conjugation: the table's calls, made again with complex arguments.

An entry bundles several functions, of which one may refuse. So each call that an entry makes is also tried alone.
"""

import warnings

import numpy as np
import pytest

import tracegrad as tg
from tests.numpy.compare import assert_same
from tests.ops.table import TABLE
from tests.ops.table.entries import Entry

# NumPy takes complex numbers in these, and we raise an error that says this.
REFUSED = dict.fromkeys(("histogram", "histogram2d", "histogramdd", "histogram_bin_edges"), "complex")
REFUSED |= dict.fromkeys(("var", "std"), "cannot have a complex mean")
REFUSED["expm and sqrtm"] = "Hermitian"  # the entry's matrix is only symmetric
# NumPy leaves the order or the contents open, so only the whole entries can be compared.
UNSPECIFIED = {"empty_like", "partition", "argpartition", "unique_values"}


class Spy(np.ndarray):
    """Notes the NumPy calls that it takes part in."""

    calls: list

    def __array_function__(self, function, types, args, kwargs):
        return self._call(function, args, kwargs)

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return self._call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def _call(self, function, args, kwargs):
        args, kwargs = tg.tree.map(lambda x: x.view(np.ndarray) if type(x) is Spy else x, (args, kwargs))
        # `axes` is how NumPy spells `@=`, and under `where` it warns of a cast of `out` that loses nothing.
        if not ("out" in kwargs and kwargs.keys() & {"axes", "where"}):
            Spy.calls.append((function, copied((args, kwargs))))
        return function(*args, **kwargs)


def copied(values):
    return tg.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, values)


def is_double(x):
    return isinstance(x, np.ndarray | np.generic) and x.dtype == np.float64


def name_of(function):
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{function.__name__}" if isinstance(owner, np.ufunc) else function.__name__


def as_entry(function, arguments):
    """A function of the call's float arrays, which also gives them, since it may write to them."""
    leaves, structure = tg.tree.flatten(arguments)

    def call(*arrays):
        own = [x.copy() for x in arrays]
        remaining = iter(own)
        args, kwargs = tg.tree.unflatten(structure, [next(remaining) if is_double(x) else copied(x) for x in leaves])
        return function(*args, **kwargs), own

    return Entry(call, tuple(filter(is_double, leaves)), call)


def single_calls():
    """By function, one for each form of call."""
    Spy.calls = []
    for function, args, reference in TABLE.values():
        if function is reference:
            outcome(function, [x.view(Spy) if isinstance(x, np.ndarray) else x for x in copied(args)])
    found = {}
    for function, arguments in Spy.calls:
        leaves, structure = tg.tree.flatten(arguments)
        form = str(structure), *(x.dtype if isinstance(x, np.ndarray) else repr(x) for x in leaves)
        if any(map(is_double, leaves)) and name_of(function) not in UNSPECIFIED:
            found.setdefault(name_of(function), {}).setdefault(form, as_entry(function, arguments))
    return {name: list(forms.values())[:6] for name, forms in found.items()}


def outcome(function, args):
    """The result or the error, and whether an imaginary part was dropped with a warning."""
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="ignore"):
        warnings.simplefilter("always")
        try:
            result = function(*args)
        except Exception as error:
            result = error
    return result, any(warning.category is np.exceptions.ComplexWarning for warning in caught)


def made_complex(args, chosen=None):
    rng = np.random.default_rng(0)
    return [
        np.asarray(x + 1j * rng.normal(size=x.shape)) if is_double(x) and chosen in (None, i) else x
        for i, x in enumerate(args)
    ]


def assert_as_numpy(entry, args, refusal):
    want, numpy_warned = outcome(entry.reference, copied(args))
    got, we_warned = outcome(tg.jit(entry.function, mode="interpret"), copied(args))
    if isinstance(got, Exception):
        is_listed = numpy_warned or (refusal is not None and refusal in str(got))
        if isinstance(want, Exception) or (
            isinstance(got, TypeError | tg.UnsupportedError | np.linalg.LinAlgError) and is_listed
        ):
            return
        raise got
    assert not isinstance(want, Exception), f"NumPy raises {want!r}"
    assert we_warned == numpy_warned
    assert_same(got, want)


CALLS = single_calls()


def test_the_sweep_sees_the_tables_calls():
    assert {"vdot", "correlate", "cov", "var", "interp", "norm", "add.reduce", "unique", "exp"} <= CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_each_call_with_each_argument_complex(name):
    for entry in CALLS[name]:
        for chosen in [None, *range(len(entry.args))] if 1 < len(entry.args) < 4 else [None]:
            assert_as_numpy(
                entry, made_complex(entry.args, chosen), "complex" if is_scipys(name) else REFUSED.get(name)
            )


def is_scipys(name):
    """Special functions are for real numbers only."""
    return not any(hasattr(module, name.split(".")[0]) for module in (np, np.linalg, np.fft, np.lib.stride_tricks))


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if any(map(is_double, entry.args))])
def test_whole_entries(name):
    entry = TABLE[name]
    if name == "nn.conv_transpose":  # whose oracle sums into a real array
        entry = entry._replace(reference=by_parts(entry.reference))
    usual = None if entry.function is entry.reference else "complex"  # our own libraries may be for real numbers
    assert_as_numpy(entry, made_complex(entry.args), REFUSED.get(name, usual))


def by_parts(bilinear):
    def whole(x, w):
        real = np.subtract(bilinear(x.real, w.real), bilinear(x.imag, w.imag))
        return real + 1j * np.add(bilinear(x.real, w.imag), bilinear(x.imag, w.real))

    return whole


DIFFERENTIATED = "vdot vecdot correlate cov corrcoef var std norm prod cumprod einsum sort polyval interp sign power"
DIFFERENTIATED += " absolute angle tanh arcsinh arccos arccosh arctanh log1p sqrt divide sinc max median convolve"


@pytest.mark.parametrize("name", DIFFERENTIATED.split())
def test_derivatives_against_differences(name):
    """`Re(conj(gradient) * direction)` is the slope, and so is the tangent's."""
    function, args, _ = CALLS[name][0]
    point = made_complex(args, 2 if name == "interp" else None)
    rng = np.random.default_rng(1)
    direction = [rng.normal(size=x.shape) * (np.exp(1j * x.imag) if np.iscomplexobj(x) else 1) for x in point]

    def cost(xs):
        return sum(np.sum(np.sin(y.real + 2 * y.imag)) for y in tg.tree.leaves(function(*xs)[0]))

    above, below = (cost([x + step * u for x, u in zip(point, direction, strict=True)]) for step in (1e-6, -1e-6))
    pulled = sum(np.vdot(g, u).real for g, u in zip(tg.grad(cost)(point), direction, strict=True))
    np.testing.assert_allclose([pulled, tg.jvp(cost, (point,), (direction,))[1]], (above - below) / 2e-6, 1e-6, 1e-8)
