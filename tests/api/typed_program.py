"""Only for mypy. An ignored error that does not occur is itself an error."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import tracegrad as tg

Vector = NDArray[np.float64]
x: Vector = np.ones(3)


def scaled(x: Vector, *, times: int = 1) -> Vector:
    return x * times


class Model:
    @tg.jit
    def plain(self, x: Vector) -> Vector:
        return x

    @tg.jit(fastmath=True)
    def with_options(self, x: Vector) -> Vector:
        return x

    @tg.custom_jvp
    def with_a_rule(self, x: Vector) -> Vector:
        return x


assert_type(tg.jit(scaled)(x, times=2), Vector)
assert_type(tg.jit(static_argnames="times")(scaled)(x), Vector)
assert_type(tg.jit(tg.vmap(tg.checkpoint(scaled)))(x), Vector)
assert_type(tg.jit(tg.value_and_grad(scaled))(x), tuple[Any, Any])
assert_type(tg.distributed.data_parallel(scaled)(x), Vector)
assert_type(tg.custom_vjp(scaled)(x), Vector)
assert_type(Model().plain(x), Vector)
assert_type(Model().with_options(x), Vector)
assert_type(Model().with_a_rule(x), Vector)
assert_type(Model().plain.cache_info().compiles, int)
assert_type(tg.shared(x), tg.Shared)
assert_type(tg.config.threads, int)
tg.custom_jvp(scaled).defjvp(lambda primals, tangents: (primals[0], tangents[0]))

tg.jit(scaled)(x, times="2")  # type: ignore[arg-type]
tg.jit(scaled).lower(x, 2)  # type: ignore[call-arg]
tg.jit(scaled, fast_math=True)  # type: ignore[call-overload]
Model().plain()  # type: ignore[call-arg]
tg.grad(scaled)(x, time=2)  # type: ignore[call-arg]
tg.hessian(scaled)(x, time=2)  # type: ignore[call-arg]
tg.custom_jvp(scaled)(x, time=2)  # type: ignore[call-arg]
tg.as_op(scaled, float)(x, time=2)  # type: ignore[call-arg]
tg.nn.softmax(x, axes=0)  # type: ignore[call-arg]
tg.random.normal(tg.random.key(0), size=3)  # type: ignore[call-arg]
tg.gard(scaled)  # type: ignore[attr-defined]
tg.nn.rectify(x)  # type: ignore[attr-defined]
