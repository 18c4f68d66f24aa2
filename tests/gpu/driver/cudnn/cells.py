"""Recurrent layers on one sequence, and their gradients, by NVIDIA's equations.

`weights[layer, number]` is a matrix and a bias. The first half of the numbers take the input, and the rest the state.
"""

import numpy as np

GATES = {"RNN_RELU": 1, "RNN_TANH": 1, "GRU": 3, "LSTM": 4}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _step(cell, sums, h, c):
    """The new h and c, and a function from their gradients to those of `sums`, h and c."""
    if cell == "LSTM":
        i, f, o = (_sigmoid(sums[k] + sums[k + 4]) for k in (0, 1, 3))
        g = np.tanh(sums[2] + sums[6])
        squashed = np.tanh(f * c + i * g)

        def back(dh, dc):
            dc = dc + dh * o * (1 - squashed**2)
            dsums = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
            return dsums * 2, 0, dc * f

        return o * squashed, f * c + i * g, back
    if cell == "GRU":
        r, z = (_sigmoid(sums[k] + sums[k + 3]) for k in (0, 1))
        n = np.tanh(sums[2] + r * sums[5])

        def back(dh, dc):
            dn = dh * (1 - z) * (1 - n**2)
            dr, dz = dn * sums[5] * r * (1 - r), dh * (h - n) * z * (1 - z)
            return [dr, dz, dn, dr, dz, dn * r], dh * z, dc

        return (1 - z) * n + z * h, c, back
    new = np.tanh(sums[0] + sums[1]) if cell == "RNN_TANH" else np.maximum(sums[0] + sums[1], 0)
    return new, c, lambda dh, dc: ([dh * (1 - new**2 if cell == "RNN_TANH" else new > 0)] * 2, 0, dc)


def run(net, weights, x, h, c):
    """Gives y, h and c, and a function from their gradients to those of x, h and c, which adds to `dweights`."""
    gates, h, c, tape = GATES[net.cell], h.copy(), c.copy(), []
    for depth in range(net.layers):
        y, steps = np.zeros((len(x), net.directions, net.hidden)), []
        for direction in range(net.directions):
            layer = depth * net.directions + direction
            for t in range(len(x))[:: -1 if direction else 1]:
                sources = [x[t]] * gates + [h[layer].copy()] * gates
                sums = [weights[layer, k][0] @ source + weights[layer, k][1] for k, source in enumerate(sources)]
                h[layer], c[layer], back = _step(net.cell, sums, sources[-1], c[layer].copy())
                y[t, direction] = h[layer]
                steps.append((layer, direction, t, sources, back))
        tape.append((x.shape, steps))
        x = y.reshape(len(x), -1)

    def pull_back(dy, dh, dc, dweights):
        dh, dc = dh.copy(), dc.copy()
        for shape, steps in reversed(tape):
            dx, dy = np.zeros(shape), dy.reshape(len(dy), net.directions, -1)
            for layer, direction, t, sources, back in reversed(steps):
                dsums, dh[layer], dc[layer] = back(dh[layer] + dy[t, direction], dc[layer])
                for k, (dsum, source) in enumerate(zip(dsums, sources, strict=True)):
                    (dx[t] if k < gates else dh[layer])[:] += dsum @ weights[layer, k][0]
                    dweights[layer, k][0][:] += np.outer(dsum, source)
                    dweights[layer, k][1][:] += dsum
            dy = dx
        return dy, dh, dc

    return x, h, c, pull_back
