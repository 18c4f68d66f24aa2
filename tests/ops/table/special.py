"""Special functions, through SciPy's ufuncs. tests/special/ has their accuracy, tails and edges."""

import numpy as np
import scipy.special

from tests.ops.table.entries import between, entry, functions, positive, real, reseed

reseed()

OF_TWO = "beta betaln gammainc gammaincc chdtrc xlogy xlog1py rel_entr"


def family(names, *args):
    return [function(*args) for function in functions(names, scipy.special)]


def of_one_argument(x, p):
    line = "erf erfc erfcx ndtr log_ndtr expit log_expit expm1 i0 i1 i0e i1e rgamma gammasgn"
    inverses = family("erfinv erfcinv ndtri logit entr log1p", p)
    return [*family(line, x), *inverses, *family("gamma gammaln digamma", 1 + p), np.log(scipy.special.erfc(x))]


def of_several(a, b, p):
    pairs = family(OF_TWO, a, b)
    return pairs + family("betainc betaincc", a, b, p)


def outer_products(a, b):
    return [function.outer(a, b) for function in functions(OF_TWO, scipy.special)]


entry("special functions of one argument", of_one_argument, real(3), between(0.1, 0.9, 3))
entry("special functions of several arguments", of_several, positive(3), positive(3), between(0.1, 0.9, 3))
entry("outer special functions", outer_products, np.array([1, 3]), np.array([2, 5]))
