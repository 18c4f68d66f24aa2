"""Checks a smooth program's gradient by finite differences, since every other comparison uses our own derivatives."""

import numpy as np

import tracegrad as tg

_STEPS = 1e-6, 1e-8


def slope_difference(program):
    """Describes how the gradient of a random sum of the results is wrong along a random direction, or gives None."""
    rng, here = np.random.default_rng(0), program.in_numpy()
    moving = [i for i, x in enumerate(program.arguments) if x.dtype == float]
    weights = {i: rng.normal(size=y.shape) for i, y in enumerate(here) if y.dtype == float}
    if not (moving and weights):
        return None
    direction = {i: rng.normal(size=program.arguments[i].shape) for i in moving}

    def weighted(results):
        return sum((results[i] * weight).sum() for i, weight in weights.items())

    def quotient(step):
        moved = [np.asarray(x + step * direction[i]) if i in direction else x for i, x in enumerate(program.arguments)]
        there = program.in_numpy(moved)
        return weighted({i: there[i] - here[i] for i in weights}) / step

    gradients = tg.grad(lambda *arguments: weighted(program(*arguments)), tuple(moving))(*program.arguments)
    slope = sum(np.vdot(gradient, direction[i]) for i, gradient in zip(moving, gradients, strict=True))
    size = 1 + sum(np.linalg.norm(here[i].ravel()) for i in weights)
    steepness = sum(np.linalg.norm(np.ravel(gradient)) for gradient in gradients)
    for step in _STEPS:
        # Curvature, a kink or a jump within the step shows as a difference between the two sides.
        left, right = quotient(-step), quotient(step)
        mean, spread = (left + right) / 2, abs(left - right)
        is_chaotic = spread > 0.1 * abs(mean) + 1e-4 * size
        if is_chaotic or abs(slope - mean) <= spread + 1e-6 * (size + steepness):
            return None
    return f"the slope is {slope}, but finite differences give {left} and {right}"
