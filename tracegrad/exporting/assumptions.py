"""What compiled code takes for granted of each primitive, beyond its type rule. A file is made to prove all of it.

The tracer's graphs hold to these by construction, so the type rules leave them out, and tracing stays quick.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tracegrad import ops
from tracegrad.exporting.safeguards import Safeguards, all_of, any_of, equal, quotient
from tracegrad.exporting.schema import MOST_ELEMENTS, expect
from tracegrad.ir import Constant, Dim, Node, Shape, Type, Value
from tracegrad.ir.dtypes import FLOAT64, HANDLE, INT64, is_complex, is_inexact, kind
from tracegrad.ir.graph import as_dim
from tracegrad.ir.maps import HEADER
from tracegrad.ops import Expr, lists
from tracegrad.ops.linalg.matrices import require_matrices

# rule(safeguards, node, *operands, **params) may give other operands for the node, or a dict of other parameters.
Rule = Callable[..., list[Value] | dict[str, Any] | None]
_RULES: dict[str, Rule] = {}
_LONGEST_STEP = 2**31  # of a convolution


def admit(safe: Safeguards, node: Node) -> Node:
    """Adds a node that has passed its type rule, or one with the same types, after whatever makes it safe to run."""
    safe.origin = node.origin
    for size in (size for value in node.outputs for size in value.type.sizes):
        if size.node is node:  # the number of steps that a loop took
            safe.trust_size(size)
        safe.require_size(size)
    rule = _RULES.get(node.op.name)
    match rule and rule(safe, node, *node.inputs, **node.params):
        case list() as operands:
            node = Node(node.op, operands, node.params, node.origin)
        case dict() as params:
            node = Node(node.op, node.inputs, {**node.params, **params}, node.origin)
    safe.add(node)
    return node


def _of(names: str) -> Callable[[Rule], None]:
    return lambda rule: _RULES.update(dict.fromkeys(names.split(), rule))


def _require_type(x: Value, dtypes: Sequence[Any], rank: int) -> None:
    expect(x.dtype in dtypes and len(x.shape) == rank, f"{dtypes[0]} with {rank} axes", x.type)


def _everywhere(mask: Expr) -> Expr:
    return ops.reduce_min(mask, axes=(0,))


# Elements


@_of("convert")
def _convert(safe: Safeguards, node: Node, x: Value, dtype: Any) -> None:
    is_number = HANDLE not in (x.dtype, dtype) and (is_complex(dtype) or not is_complex(x.dtype))
    expect(is_number, f"a dtype that {x.dtype} converts to", dtype)


@_of("reinterpret")
def _reinterpret(safe: Safeguards, node: Node, x: Value, dtype: Any) -> None:
    is_plain = {kind(x.dtype), kind(dtype)} <= {"int", "uint", "float"}
    expect(is_plain and dtype.itemsize == x.dtype.itemsize, f"a dtype with the bits of {x.dtype}", dtype)


@_of("integer_power")
def _power(safe: Safeguards, node: Node, x: Value, exponent: int) -> None:
    expect(exponent >= 0 or is_inexact(x.dtype), "a power that integers have", exponent)


@_of("softmax log_softmax logsumexp")
def _exponentials(safe: Safeguards, node: Node, x: Value, **_: Any) -> None:
    expect(is_inexact(x.dtype), "floats", x.dtype)


# Shapes


@_of("iota scan")
def _one_length(safe: Safeguards, node: Node, *operands: Value, shape: Shape, **_: Any) -> None:
    expect(len(shape) == 1, "one length", shape)
    safe.require_size(shape[0])


@_of("reshape")
def _reshape(safe: Safeguards, node: Node, x: Value, shape: Shape) -> None:
    def factors(dims: Shape) -> tuple[int, Counter[Value]]:
        return math.prod(n for n in dims if isinstance(n, int)), Counter(n for n in dims if isinstance(n, Value))

    def count(dims: Shape, dtype: Any) -> Expr:
        fixed, sizes = factors(dims)
        terms = (safe.size(size).astype(dtype) for size in sizes.elements())
        return reduce(operator.mul, terms, safe.full((), fixed, dtype))

    if factors(x.shape) != factors(shape):
        none_wraps = (count(dims, FLOAT64) <= 2.0**62 for dims in (x.shape, shape) if len(dims) > 1)
        same = equal(count(x.shape, INT64), count(shape, INT64))
        safe.require(all_of(same, *none_wraps), "a reshape that keeps the number of elements")


@_of("concatenate")
def _concatenate(safe: Safeguards, node: Node, *parts: Value, axis: int, shape: Shape) -> None:
    left, fit = safe.integer(shape[axis]), []
    for part in parts:
        fit.append(left >= 0)  # so that no subtraction wraps
        left = left - safe.integer(part.shape[axis])
    safe.require(all_of(*fit, equal(left, 0)), "parts that fill the result")


@_of("slice pad update")
def _window(safe: Safeguards, node: Node, *operands: Value, starts: Shape, steps: Sequence[int], **_: Any) -> Any:
    result = node.outputs[0]
    whole, window = (operands[0], result) if node.op is ops.slice else (result, operands[-1])
    axes = zip(whole.shape, starts, steps, window.shape, strict=True)
    return {"starts": tuple(_start(safe, *axis) for axis in axes)}


def _start(safe: Safeguards, length: Dim, start: Dim, step: int, count: Dim) -> Dim:
    if count == 0 or (start == 0 and step == 1 and count == length):
        return start
    expect(step != 0, "a step other than 0", step)
    room = length if count == 1 else None  # for the start
    if isinstance(length, int) and isinstance(count, int) and step > 0:
        room = length - (count - 1) * step
    if isinstance(start, Value) and room is not None and safe.ranges.is_within(start, room):
        return start
    size, first, taken = map(safe.integer, (length, start, count))
    further = quotient(size - 1 - first if step > 0 else first, abs(step))
    fits = any_of(equal(taken, 0), all_of(first >= 0, first < size, taken - 1 <= further))
    if isinstance(start, Value):
        return safe.checked(start, fits, "a window inside its array")
    safe.require(fits, "a window inside its array")
    return start


@_of("windows fold")
def _windows(safe: Safeguards, node: Node, x: Value, axis: int, stride: int, dilation: int, shape: Shape) -> None:
    whole, parts = (x.shape, shape) if node.op is ops.windows else (shape, x.shape)
    length, count, size = map(safe.integer, (whole[axis], *parts[axis : axis + 2]))
    if parts[axis] != 0:
        further = quotient(length - 1 - (size - 1) * dilation, stride)
        safe.require(all_of(count >= 1, count - 1 <= further), "windows inside their array")


@_of("conv conv_image conv_filters")
def _convolution(safe: Safeguards, node: Node, a: Value, b: Value, sliding: Any, shape: Shape) -> None:
    for numbers in sliding[:3]:
        is_sane = len(numbers) == len(shape) - 2 and all(abs(n) <= _LONGEST_STEP for n in numbers)
        expect(is_sane, f"a number up to {_LONGEST_STEP} for each axis", numbers)
    *_, convolved = node.op.by_role([a.shape, b.shape], shape)  # type: ignore[attr-defined]
    counts = (safe.size(dim) >= 1 for dim in convolved[2:] if isinstance(dim, Value))
    safe.require(all_of(*counts), "a convolution with results")


@_of("correlate")
def _correlate(safe: Safeguards, node: Node, x: Value, taps: Value, starts: Shape, shape: Shape) -> None:
    expect(len(starts) == len(shape), "a start for each axis", starts)
    first, *lengths = (safe.integer(dims[-1]) for dims in (starts, x.shape, taps.shape, shape))
    in_range = [first >= -MOST_ELEMENTS, first <= MOST_ELEMENTS, *(length >= 1 for length in lengths)]
    safe.require(all_of(*in_range), "vectors with elements to correlate")


# Indices


@_of("gather")
def _gather(safe: Safeguards, node: Node, x: Value, *indices: Value) -> list[Value]:
    return [x, *(safe.clamped(i, n, node.outputs[0].shape) for i, n in zip(indices, x.shape, strict=False))]


@_of("scatter_add scatter scatter_onto")
def _scatter(safe: Safeguards, node: Node, *operands: Value, **_: Any) -> list[Value]:
    first = 1 if node.op is ops.scatter_add else 2
    pairs = zip(operands[first:], node.outputs[0].shape, strict=False)
    return [*operands[:first], *(safe.clamped(i, n, operands[first - 1].shape) for i, n in pairs)]


@_of("swap_each")
def _swaps(safe: Safeguards, node: Node, items: Value, *positions: Value) -> list[Value]:
    return [items, *(safe.clamped(x, items.shape[0], x.shape) for x in positions)]


@_of("sort argsort")
def _sort(safe: Safeguards, node: Node, x: Value, start: Value, count: Value, shape: Shape) -> list[Value]:
    first, taken, length = map(safe.integer, (start, count, x.shape[-1]))
    fits = all_of(safe.same((count,), shape[-1:]), first >= 0, first <= length - taken)
    return [x, safe.checked(start, fits, "ranks that exist"), count]


@_of("nonzero")
def _nonzero(safe: Safeguards, node: Node, mask: Value, count: Value, shape: Shape) -> list[Value]:
    _require_type(count, [INT64], 0)
    found = Expr(safe, mask).astype(INT64).sum([0]).value
    return [mask, safe.checked(count, safe.same((count, count), (found, *shape)), "the number of true elements")]


@_of("csr_dot csc_dot sampled_dot")
def _sparse(safe: Safeguards, node: Node, *operands: Value, shape: Shape) -> list[Value]:
    """Rows need not ascend: that changes only the result."""
    (indices, indptr, a, b), result = operands, node.outputs[0]
    data, y, x = {"csr_dot": (a, result, b), "csc_dot": (a, b, result), "sampled_dot": (result, a, b)}[node.op.name]
    for value, rank in ((indices, 1), (indptr, 1), (data, 1), (y, 2), (x, 2)):
        _require_type(value, [value.dtype], rank)
    entries, rows, columns = (safe.size(value.shape[0]) for value in (indices, y, x))
    lines_up = equal(safe.integer(indptr.shape[0]) - 1, safe.integer(y.shape[0]))
    safe.require(all_of(lines_up, safe.same(data.shape, indices.shape)), "a sparse pattern that suits its operands")
    stored, pointers = (Expr(safe, value).astype(INT64) for value in (indices, indptr))
    rising = [ops.slice_axis(pointers, 0, start, as_dim(rows.value)) for start in (0, 1)]
    first, last = (ops.slice_axis(pointers, 0, at, 1).reshape(()) for at in (0, as_dim(rows.value)))
    ranges = _everywhere((stored >= 0) & (stored < columns)), _everywhere(rising[0] <= rising[1])
    is_valid = all_of(*ranges, equal(first, 0), equal(last, entries))
    return [indices, safe.checked(indptr, is_valid, "a sparse pattern that is in range"), a, b]


@_of("fft ifft rfft irfft")
def _fourier(safe: Safeguards, node: Node, x: Value, n: Value, axis: int, shape: Shape, **_: Any) -> list[Value]:
    points, name = safe.integer(n), node.op.name
    given, made = (quotient(points, 2) + 1 if name == real else points for real in ("irfft", "rfft"))
    fits = all_of(equal(safe.integer(x.shape[axis]), given), equal(safe.integer(shape[axis]), made))
    return [x, safe.checked(n, fits, "a transform of its array's length")]


# Linear algebra


def _require_square(safe: Safeguards, a: Value, *others: Value) -> None:
    """The `others` are like it."""
    require_matrices(a)
    alike = (x.dtype == a.dtype and safe.same(x.shape, a.shape) for x in others)
    safe.require(all_of(safe.same(a.shape[-2:-1], a.shape[-1:]), *alike), "square matrices of one type")


@_of("eig eigh cholesky_pushforward cholesky_pullback")
def _square(safe: Safeguards, node: Node, *matrices: Value, **_: Any) -> None:
    _require_square(safe, *matrices)


@_of("lyapunov")
def _lyapunov(safe: Safeguards, node: Node, c: Value, root: Value, values: Value, vectors: Value) -> None:
    _require_square(safe, c, root, vectors)
    safe.require(safe.same(values.shape, c.shape[:-1]), "a value for each vector")


@_of("lu svd qr reflectors")
def _shorter_side(safe: Safeguards, node: Node, a: Value, steps: Shape = (), least: Shape = (), **_: Any) -> None:
    expect(len(steps + least) == 1, "one length", steps + least)
    shorter, m, n = map(safe.integer, (*steps, *least, *a.shape[-2:]))
    is_one = any_of(equal(shorter, m), equal(shorter, n))
    is_least = (any_of(equal(shorter, side), shorter < side) for side in (m, n))
    safe.require(all_of(is_one, *is_least), "the shorter side of a matrix")


@_of("solve inverse det slogdet cofactors")
def _factored(safe: Safeguards, node: Node, a: Value, *rest: Value, method: str = "lu", **_: Any) -> list[Value] | None:
    if node.op.name == "solve":
        b, *factors = rest
        safe.require(b.dtype == a.dtype and safe.same(b.shape[:-1], a.shape[:-1]), "right-hand sides that line up")
    else:
        factors = [*rest]
    expect(len(factors) == (3 if method == "lu" else 1), f"the factors of {method}", len(factors))
    _require_square(safe, a, factors[0])
    if method != "lu":
        return None
    pivots, order = factors[1:]
    fit = (kind(x.dtype) == "int" and safe.same(x.shape, a.shape[:-1]) for x in (pivots, order))
    safe.require(all_of(order.dtype == INT64, *fit), "a pivot and a place for each row")
    return [*node.inputs[:-1], safe.clamped(order, a.shape[-1], a.shape)]


# Lists. Their primitives are told their result's type, and have no type rule of their own.

_LIST, _NUMBER, _INTEGERS, _WORDS = ([HANDLE], 0), ([INT64], 0), ([INT64], 1), ([FLOAT64, INT64], 1)
_SIGNATURES: dict[str, Sequence[tuple[Sequence[Any], int]]] = {  # the operands, and then the result
    "list_entry": (_WORDS, _NUMBER, _INTEGERS, _LIST),
    "list_read": (_LIST, _NUMBER, _INTEGERS, _WORDS),
    "list_dims": (_LIST, _NUMBER, _INTEGERS, _INTEGERS),
    "list_flatten": (_LIST, _LIST, _WORDS),
    "list_split": (_WORDS, _LIST, _LIST),
    "list_pack": (_LIST, _INTEGERS),
    "list_unpack": (_INTEGERS, _LIST),
    **dict.fromkeys(("list_length", "list_elements", "list_packed_size"), (_LIST, _NUMBER)),
}


@_of(" ".join(_SIGNATURES))
def _list(safe: Safeguards, node: Node, *operands: Value, shape: Shape, **_: Any) -> list[Value] | None:
    name, first = node.op.name, operands[0]
    for value, (dtypes, rank) in zip((*operands, *node.outputs), _SIGNATURES[name], strict=True):
        _require_type(value, dtypes, rank)
    vector = shape or first.shape  # of the elements that go in or come out
    if name in ("list_entry", "list_read"):
        key, dims = operands[1:]
        count, position = ops.reduce_prod(Expr(safe, dims), axes=(0,)).value, safe.integer(key)
        fits = all_of(position >= 0, position <= MOST_ELEMENTS, safe.same((count,), vector))
        return [first, safe.checked(key, fits, "an array that suits its place in a list"), dims]
    if name == "list_dims":
        safe.require(safe.same(operands[2].shape, shape), "a size for each axis")
    elif name in ("list_flatten", "list_split"):
        total = lists.element_total(Expr(safe, operands[1]))
        safe.require(safe.same((total,), vector), "the number of elements in a list")
    elif name == "list_pack":
        words = safe.apply(ops.PRIMITIVES["list_packed_size"], [Expr(safe, first)], Type(INT64)._asdict())[0]
        safe.require(safe.same((words.value,), shape), "the number of words in a list")
    elif name == "list_unpack":
        expect(isinstance(first, Constant) and _is_packed(first), "a constant list", first.type)
    return None


def _is_packed(constant: Constant) -> bool:
    """Whether it is what `ArrayMap.packed` gives."""
    if not constant.data.ndim:  # only an empty list's words are all the same
        return constant.shape == (1,) and not constant.data
    length, *words = constant.data.tolist()
    start = count = 0
    while start + HEADER <= len(words) and 0 <= words[start + 1] <= words[start] - HEADER:
        start, count = start + words[start], count + 1
    return (start, count) == (len(words), length)
