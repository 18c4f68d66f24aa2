"""Sums of products over labelled axes: the one road from dot, matmul, tensordot and einsum to `ops.dot`."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tracegrad import ops
from tracegrad.ir import Dim
from tracegrad.numpy.rules.sizes import product
from tracegrad.ops import Expr
from tracegrad.trace import active_trace

Labels = Sequence[Hashable]


class Factor(NamedTuple):
    """An array with a different label on each axis."""

    value: Expr
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def ordered(self, labels: Labels) -> Expr:
        return self.value.transpose(map(self.labels.index, labels))

    def summed_to(self, keep: Collection[Hashable]) -> Factor:
        total = self.value.sum(axis for axis, label in enumerate(self.labels) if label not in keep)
        return Factor(total, [label for label in self.labels if label in keep])

    def without_broadcast_axes(self, sizes: dict[Hashable, Dim]) -> Factor:
        """An axis of size 1 that others stretch is dropped, so that the data is never repeated along it."""
        stretches = self.value.builder.stretches
        kept = [label for label, size in self.sizes.items() if sizes[label] == 1 or not stretches(size, sizes[label])]
        fitted = self.value.fitted(tuple(sizes[label] if label in kept else 1 for label in self.labels))
        return Factor(fitted.reshape(sizes[label] for label in kept), kept)

    def spread_over(self, labels: Labels, sizes: dict[Hashable, Dim]) -> Expr:
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        own = self.ordered([label for label in labels if label in self.labels])
        return own.expand(tuple(sizes[label] for label in labels), missing)

    def as_matrices(self, batch: Labels, rows: Labels, columns: Labels) -> Expr:
        if rows and columns and list(self.labels) == [*batch, *columns, *rows]:
            # Merging axes first leaves a plain transposed matrix, which a product reads in place.
            return ops.swap_last(self.as_matrices(batch, columns, rows))
        sizes = self.sizes
        matrix = [product(sizes[label] for label in group) for group in (rows, columns)]
        return self.ordered([*batch, *rows, *columns]).reshape([*(sizes[label] for label in batch), *matrix])


def contract(a: Factor, b: Factor, keep: Collection[Hashable]) -> Factor:
    """The product, summed over every label that is not to be kept. Equal labels have equal sizes."""
    a, b = a.summed_to({*keep, *b.labels}), b.summed_to({*keep, *a.labels})
    sizes = a.sizes | b.sizes
    batch = [label for label in a.labels if label in b.labels and label in keep]
    summed = [label for label in a.labels if label not in keep]
    if not summed:
        labels = list(sizes)
        return Factor(a.spread_over(labels, sizes) * b.spread_over(labels, sizes), labels)
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    result = ops.dot(a.as_matrices(batch, rows, summed), b.as_matrices(batch, summed, columns))
    if (trace := active_trace()) and trace.path and trace.path.on_product and result.value.node:
        trace.path.on_product(result.value.node)
    labels = [*batch, *rows, *columns]
    return Factor(result.reshape(sizes[label] for label in labels), labels)
