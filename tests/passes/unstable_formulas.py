"""Unstable formulas in many spellings. Each takes `n`, which is NumPy or its twin in mpmath, and an array."""

from functools import cache
from types import SimpleNamespace

import mpmath
import numpy as np


def _lifted(function, arity=1):
    return np.frompyfunc(cache(function), arity, 1)


EXACT = SimpleNamespace(
    **{name: _lifted(getattr(mpmath, name)) for name in ("exp", "expm1", "log", "log1p", "log10")},
    log2=_lifted(lambda x: mpmath.log(x, 2)),
    reciprocal=_lifted(lambda x: 1 / x),
    logaddexp=_lifted(lambda a, b: mpmath.log(mpmath.exp(a) + mpmath.exp(b)), 2),
    e=mpmath.e,
)


def sigmoid(n, x):
    return 1 / (1 + n.exp(-x))


def softmax(n, x, axis=-1):
    e = n.exp(x)
    return e / e.sum(axis, keepdims=True)


def logsumexp(n, x, axis=-1, keepdims=False):
    return n.log(n.exp(x).sum(axis, keepdims=keepdims))


def shifted(x):
    return x - x.max(-1, keepdims=True)


def crossentropy(n, p, y):
    return -y * n.log(p) - (1 - y) * n.log(1 - p)


NEAR_ZERO = {
    "log(1+x)": lambda n, x: n.log(1 + x),
    "log(x+1)": lambda n, x: n.log(x + 1.0),
    "log(1-x)": lambda n, x: n.log(1 - x),
    "log(-x+1)": lambda n, x: n.log(-x + 1),
    "log(-(x-1))": lambda n, x: n.log(-(x - 1)),
    "log(1+x+xx)": lambda n, x: n.log(1 + x + x * x),
    "log(1+(x+xx))": lambda n, x: n.log(1 + (x + x * x)),
    "log2(1+x)": lambda n, x: n.log2(1 + x),
    "log10(1-x)": lambda n, x: n.log10(1 - x),
    "exp(x)-1": lambda n, x: n.exp(x) - 1,
    "1-exp(x)": lambda n, x: 1 - n.exp(x),
    "-1+exp(x)": lambda n, x: -1 + n.exp(x),
    "-exp(-x)+1": lambda n, x: -n.exp(-x) + 1,
    "e**x-1": lambda n, x: n.e**x - 1,
}

NEGATIVE = {
    "log(1-exp(x))": lambda n, x: n.log(1 - n.exp(x)),
    "log(-exp(x)+1)": lambda n, x: n.log(-n.exp(x) + 1),
    "log(-(exp(x)-1))": lambda n, x: n.log(-(n.exp(x) - 1)),
    "log1p(-exp(x))": lambda n, x: n.log1p(-n.exp(x)),
    "log(-expm1(x))": lambda n, x: n.log(-n.expm1(x)),
    "log10(1-exp(x))": lambda n, x: n.log10(1 - n.exp(x)),
}

SATURATING = {
    "log(1+exp(x))": lambda n, x: n.log(1 + n.exp(x)),
    "log(exp(-x)+1)": lambda n, x: n.log(n.exp(-x) + 1),
    "log(1+3exp(x))": lambda n, x: n.log(1 + 3 * n.exp(x)),
    "log(1+1/exp(x))": lambda n, x: n.log(1 + 1 / n.exp(x)),
    "log1p(exp(x))": lambda n, x: n.log1p(n.exp(x)),
    "log2(1+exp(x))": lambda n, x: n.log2(1 + n.exp(x)),
    "sigmoid": sigmoid,
    "1/(exp(-x)+1)": lambda n, x: 1 / (n.exp(-x) + 1),
    "1/(1+exp(x))": lambda n, x: 1.0 / (1.0 + n.exp(x)),
    "1/(1+e**-x)": lambda n, x: 1 / (1 + n.e**-x),
    "-3/(1+exp(-x))": lambda n, x: -3 / (1 + n.exp(-x)),
    "x/(1+exp(-x))": lambda n, x: x / (1 + n.exp(-x)),
    "exp(x)/(1+exp(x))": lambda n, x: n.exp(x) / (1 + n.exp(x)),
    "-exp(x)/(exp(x)+1)": lambda n, x: -n.exp(x) / (n.exp(x) + 1),
    "exp(x)*(1/(1+exp(x)))": lambda n, x: n.exp(x) * (1 / (1 + n.exp(x))),
    "exp(-x)/(1+exp(-x))**2": lambda n, x: n.exp(-x) / (1 + n.exp(-x)) ** 2,
    "reciprocal": lambda n, x: n.reciprocal(1 + n.exp(-x)),
    "**-1": lambda n, x: (1 + n.exp(-x)) ** -1,
    "**-1.0": lambda n, x: (1 + n.exp(-x)) ** -1.0,
    "**-2": lambda n, x: (1 + n.exp(-x)) ** -2,
    "1-sigmoid": lambda n, x: 1 - sigmoid(n, x),
    "sigmoid-1": lambda n, x: sigmoid(n, x) - 1,
    "1+-1/(1+exp(-x))": lambda n, x: 1 + -1 / (1 + n.exp(-x)),
    "log(sigmoid)": lambda n, x: n.log(sigmoid(n, x)),
    "log2(sigmoid)": lambda n, x: n.log2(sigmoid(n, x)),
    "log(1/sigmoid)": lambda n, x: n.log(1 / sigmoid(n, x)),
    "log(1-sigmoid)": lambda n, x: n.log(1 - sigmoid(n, x)),
    "log1p(-sigmoid)": lambda n, x: n.log1p(-sigmoid(n, x)),
    "log(1-exp(x)/(1+exp(x)))": lambda n, x: n.log(1 - n.exp(x) / (1 + n.exp(x))),
    "crossentropy of 1": lambda n, x: crossentropy(n, sigmoid(n, x), 1.0),
    "crossentropy of 0.25": lambda n, x: crossentropy(n, sigmoid(n, x), 0.25),
    "log(1+exp(x))-x": lambda n, x: n.log(1 + n.exp(x)) - x,
    "x+log(1+exp(-x))": lambda n, x: x + n.log(1 + n.exp(-x)),
    "x+log(1+exp(x))": lambda n, x: x + n.log(1 + n.exp(x)),
    "x-logaddexp(0,x)": lambda n, x: x - n.logaddexp(0, x),
}

Y = np.array([1.0, 0.0, 0.0])
WEIGHTS = np.array([0.25, 0.0, 0.75])

OF_THREE = {
    "log(sum(exp))": lambda n, x: n.log(np.sum(n.exp(x))),
    "log(mean(exp))": lambda n, x: n.log(np.mean(n.exp(x))),
    "log(sum(exp)/2)": lambda n, x: n.log(0.5 * n.exp(x).sum()),
    "log2(sum(exp(-x)))": lambda n, x: n.log2(n.exp(-x).sum()),
    "log(1+sum(exp))": lambda n, x: n.log(1 + n.exp(x).sum()),
    "shifted back": lambda n, x: x.max() + n.log(n.exp(x - x.max()).sum()),
    "log(exp+exp)": lambda n, x: n.log(n.exp(x[0]) + n.exp(x[1])),
    "log(exp+exp+exp)": lambda n, x: n.log(n.exp(x[0]) + n.exp(x[1]) + n.exp(x[2])),
    "log(builtin sum)": lambda n, x: n.log(sum(n.exp(x))),
    "log((exp+exp)/2)": lambda n, x: n.log((n.exp(x[0]) + n.exp(x[1])) / 2),
    "log(.3exp+.7exp)": lambda n, x: n.log(0.3 * n.exp(x[0]) + 0.7 * n.exp(x[1])),
    "log(sum(where))": lambda n, x: n.log(np.where(WEIGHTS > 0, n.exp(x), 0).sum()),
    "logaddexp-a": lambda n, x: n.log(n.exp(x[0]) + n.exp(x[1])) - x[0],
    "exp/(exp+exp)": lambda n, x: n.exp(x[0]) / (n.exp(x[1]) + n.exp(x[0])),
    "exp*(1/(exp+exp))": lambda n, x: n.exp(x[1]) * (1 / (n.exp(x[0]) + n.exp(x[1]))),
    "exp/(exp+exp+exp)": lambda n, x: n.exp(x[0]) / (n.exp(x[0]) + n.exp(x[1]) + n.exp(x[2])),
    "1/(1+exp+exp)": lambda n, x: 1 / (1 + n.exp(x[0]) + n.exp(x[1])),
    "log(exp/(exp+exp+exp))": lambda n, x: n.log(n.exp(x[0]) / (n.exp(x[0]) + n.exp(x[1]) + n.exp(x[2]))),
    "a-log(exp+exp+exp)": lambda n, x: x[0] - n.log(n.exp(x[0]) + n.exp(x[1]) + n.exp(x[2])),
    "softmax[0]": lambda n, x: softmax(n, x)[0],
    "softmax[1], exp twice": lambda n, x: (n.exp(x) / np.sum(n.exp(x)))[1],
    "exp(x[0])/sum": lambda n, x: n.exp(x[0]) / n.exp(x).sum(),
    "exp*(1/sum)": lambda n, x: (n.exp(x) * (1 / n.exp(x).sum()))[0],
    "sum**-1*exp": lambda n, x: (n.exp(x).sum() ** -1 * n.exp(x))[0],
    "exp/mean": lambda n, x: (n.exp(x) / n.exp(x).mean())[0],
    "softmax(x/2)": lambda n, x: softmax(n, x / 2)[0],
    "softmax(shifted)": lambda n, x: softmax(n, shifted(x))[0],
    "log(softmax)[0]": lambda n, x: n.log(softmax(n, x))[0],
    "log(softmax[1])": lambda n, x: n.log(softmax(n, x)[1]),
    "log(softmax(shifted))": lambda n, x: n.log(softmax(n, shifted(x)))[0],
    "x-logsumexp": lambda n, x: (x - logsumexp(n, x))[0],
    "logsumexp-x[0]": lambda n, x: logsumexp(n, x) - x[0],
    "-x[0]+logsumexp": lambda n, x: -x[0] + logsumexp(n, x),
    "shifted-logsumexp": lambda n, x: (shifted(x) - logsumexp(n, shifted(x)))[0],
    "log(exp(x-logsumexp))": lambda n, x: n.log(n.exp(x - logsumexp(n, x)))[0],
    "one-hot crossentropy": lambda n, x: -(Y * n.log(softmax(n, x))).sum(),
    "binary crossentropy": lambda n, x: crossentropy(n, sigmoid(n, x), Y).mean(),
    "crossentropy of logits": lambda n, x: (n.log(1 + n.exp(x)) - Y * x).sum(),
    "of negated logits": lambda n, x: (n.log(1 + n.exp(-x)) + (1 - Y) * x).sum(),
    "likelihood of logits": lambda n, x: (x * Y - n.logaddexp(0, x)).sum(),
    "log(where(y,p,1-p))": lambda n, x: n.log(np.where(Y > 0, sigmoid(n, x), 1 - sigmoid(n, x))).sum(),
    "log(p**y*q**(1-y))": lambda n, x: n.log(sigmoid(n, x) ** Y * (1 - sigmoid(n, x)) ** (1 - Y)).sum(),
    "log(sigmoid[1:])": lambda n, x: n.log(sigmoid(n, x)[1:]).sum(),
    "log(stack(q,p))": lambda n, x: n.log(np.stack([1 - sigmoid(n, x), sigmoid(n, x)]))[1].sum(),
}

# Right in value and gradient. Their higher derivatives are accurate only beside the gradient's size.
WEIGHTED = {
    "1-softmax, logged": lambda n, x: n.log(1 - softmax(n, x / 4))[0],
    "log(sum(w*exp))": lambda n, x: n.log((WEIGHTS * n.exp(x)).sum()),
    "log(w*exp+v*exp)": lambda n, x: n.log(WEIGHTS[:2] * n.exp(x[0]) + (1 - WEIGHTS[:2]) * n.exp(x[1])).sum(),
    "log(sum(y*softmax))": lambda n, x: n.log((Y * softmax(n, x)).sum()),
    "log(y*p+(1-y)*q)": lambda n, x: n.log(Y * sigmoid(n, x) + (1 - Y) * (1 - sigmoid(n, x))).sum(),
    "exp(a)/sum(exp(b))": lambda n, x: n.exp(x[0] - 1) / n.exp(x).sum(),
    "log(exp(a)/sum(exp(b)))": lambda n, x: n.log(n.exp(x[0] - 1) / n.exp(x[1:]).sum()),
}

LABELS = np.array([0, 2, 1])

# Square, so that only the axes can tell a row from a column.
OF_MATRIX = {
    "logsumexp of rows": lambda n, x: logsumexp(n, x, 1),
    "logsumexp of columns, kept": lambda n, x: logsumexp(n, x, 0, keepdims=True),
    "log(sum(sum(exp)))": lambda n, x: n.log(n.exp(x).sum(1).sum()),
    "log(mean(exp.T))": lambda n, x: n.log(n.exp(x).T.mean(0)),
    "log(sum(exp*exp))": lambda n, x: n.log((n.exp(x[0])[:, None] * n.exp(x)).sum(0)),
    "shifted back": lambda n, x: n.log(n.exp(shifted(x)).sum(1)) + x.max(1, keepdims=True)[:, 0],
    "shifted back, max twice": lambda n, x: x.max(1) + n.log(n.exp(x - x.max(1)[:, None]).sum(1)),
    "softmax of rows": softmax,
    "softmax of columns": lambda n, x: n.exp(x) / n.exp(x).sum(0),
    "softmax of all": lambda n, x: n.exp(x) / n.exp(x).sum(),
    "softmax, [:, None]": lambda n, x: n.exp(x) / n.exp(x).sum(1)[:, None],
    "softmax, reshaped": lambda n, x: n.exp(x) / n.exp(x).sum(1).reshape(-1, 1),
    "softmax, transposed": lambda n, x: (n.exp(x).T / n.exp(x).sum(1)).T,
    "softmax of the transpose": lambda n, x: n.exp(x.T) / n.exp(x).T.sum(0),
    "softmax, sum transposed": lambda n, x: n.exp(x) / n.exp(x).T.sum(0)[:, None],
    "softmax of a slice": lambda n, x: softmax(n, x[:, 1:]),
    "softmax, shifted by all": lambda n, x: softmax(n, x - x.max()),
    "x-logsumexp": lambda n, x: x - logsumexp(n, x, keepdims=True),
    "log(softmax).T": lambda n, x: n.log(softmax(n, x).T),
    "log(p[arange,y])": lambda n, x: n.log(softmax(n, x)[np.arange(3), LABELS]),
    "log(p)[arange,y]": lambda n, x: n.log(softmax(n, x))[np.arange(3), LABELS],
    "log(take_along_axis)": lambda n, x: n.log(np.take_along_axis(softmax(n, x), LABELS[:, None], 1)),
    "logsumexp-x[arange,y]": lambda n, x: logsumexp(n, x) - x[np.arange(3), LABELS],
    "logsumexp-x[range,y]": lambda n, x: logsumexp(n, x) - x[range(3), LABELS],
    "logsumexp-take_along_axis": lambda n, x: logsumexp(n, x) - np.take_along_axis(x, LABELS[:, None], 1)[:, 0],
    "log(exp(x[arange,y])/sum)": lambda n, x: n.log(n.exp(x[np.arange(3), LABELS]) / n.exp(x).sum(1)),
}

# These look like the ones above, but pair an element with another row's sum.
MISALIGNED = {
    "rows by column sums": lambda n, x: n.exp(x) / n.exp(x).sum(1),
    "x-logsumexp crosswise": lambda n, x: x - logsumexp(n, x),
    "logsumexp-x[y,y]": lambda n, x: logsumexp(n, x) - x[[0, 2, 1], LABELS],
    "logsumexp-x[::-1,0]": lambda n, x: logsumexp(n, x) - x[::-1, 0],
    "shifted back crosswise": lambda n, x: x.max(1) + n.log(n.exp(x - x.max(1)).sum(1)),
    "softmax, shifted crosswise": lambda n, x: softmax(n, x - x.max(1)),
}
