"""Moves the reductions of a product's result into the product, once all steps are made.

Only whole kernels move, so no other fusion is broken up, and a sum has the same terms in the same order either way.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracegrad.loops import index as ix
from tracegrad.loops.index import Integer
from tracegrad.loops.nest import Check
from tracegrad.loops.scalars import Buffer
from tracegrad.loops.steps import Follower, Kernel, Product, Step, buffers


def attach_followers(steps: Sequence[Step]) -> list[Step]:
    """The steps, less the kernels that have become followers of a product."""
    remaining: list[Step] = []
    written_at: dict[Buffer, int] = {}
    barrier = -1  # nothing moves before a step that may have an effect
    for step in steps:
        if isinstance(step, Kernel) and not _has_checks(step):
            latest = max([barrier, *(written_at.get(buffer, -1) for buffer in buffers(step))])
            product = remaining[latest] if latest > barrier else None
            if isinstance(product, Product) and _reduces(step, product) and (parts := common_parts(product, step)):
                product.followers.append(Follower(step, parts))
                written_at.update(dict.fromkeys(_written(step), latest))
                continue
            written_at.update(dict.fromkeys(_written(step), len(remaining)))
        elif isinstance(step, Product):
            written_at.update(dict.fromkeys([step.result, *_written(step.epilogue)], len(remaining)))
        else:
            barrier = len(remaining)
        remaining.append(step)
    return remaining


def _has_checks(kernel: Kernel) -> bool:
    return any(isinstance(statement, Check) for nest in kernel.nests for statement in nest.statements)


def _written(kernel: Kernel) -> set[Buffer]:
    return {store.buffer for nest in kernel.nests for store in nest.stores}


def _reduces(kernel: Kernel, product: Product) -> bool:
    """Whether all that it does is to reduce what the product makes, and to work on with the fewer numbers."""
    size, stores = product.result.size, [store for nest in kernel.nests for store in nest.stores]
    made = {product.result, *_written(product.epilogue)}
    # Followers run side by side, so one cannot wait for another.
    unfinished = {buffer for other in product.followers for buffer in _written(other.kernel)}
    return (
        any(nest.combining_stores() and made.intersection(nest.reads()) for nest in kernel.nests)
        and all((made | _written(kernel)).intersection(nest.reads()) for nest in kernel.nests)
        and all(ix.estimate(nest.elements) <= ix.estimate(size) for nest in kernel.nests)
        and all(store.fresh and (store.buffer in kernel.private or _is_fewer(store.buffer, size)) for store in stores)
        and unfinished.isdisjoint(buffers(kernel))
    )


def _is_fewer(buffer: Buffer, size: Integer) -> bool:
    return ix.estimate(buffer.size) < ix.estimate(size)


def common_parts(product: Product, kernel: Kernel) -> Integer | None:
    """Into how many parts the rows of both can be cut, so that the kernel's read only the product's of that number.

    None if the kernel has rows, but must wait for the whole product all the same.
    """
    rows = ix.product(product.shape[:-1])
    made: dict[Buffer, Integer] = {product.result: rows}
    for nest in product.epilogue.nests:
        for store in nest.stores:
            made[store.buffer] = ix.gcd(made.get(store.buffer, rows), nest.locality(store.buffer, store.offset))
    parts = kernel.rows
    for nest in kernel.nests:
        for load in (load for load in nest.loads if load.buffer in made):
            parts = ix.gcd(parts, ix.gcd(made[load.buffer], nest.locality(load.buffer, load.index)))
    return parts if parts != 1 or kernel.rows == 1 else None
