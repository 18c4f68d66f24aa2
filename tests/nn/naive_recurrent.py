"""Recurrent layers, one sequence and one step at a time. Nothing is written in place, so it can be traced too."""

import numpy as np

import tracegrad as tg

CELLS = ("rnn_tanh", "rnn_relu", "gru", "lstm")


def layers(cell, params, x, states=None, **options):
    """The function under test, with its states in a list."""
    if cell == "lstm":
        y, final = tg.nn.lstm(params, x, states, **options)
        return y, list(final)
    options |= {} if cell == "gru" else {"activation": cell[4:]}
    y, final = getattr(tg.nn, cell[:3])(params, x, states and states[0], **options)
    return y, [final]


def random_params(rng, cell, inputs, hidden, depth=1, directions=1, skip_input=False, bias=True):
    rows = {"gru": 3, "lstm": 4}.get(cell, 1) * hidden

    def direction(layer):
        shapes = {"weight_hh": (rows, hidden)} | ({"bias_ih": rows, "bias_hh": rows} if bias else {})
        if layer or not skip_input:
            shapes["weight_ih"] = (rows, directions * hidden if layer else inputs)
        return {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}

    return [[direction(layer) for _ in range(directions)] for layer in range(depth)]


def random_states(rng, cell, *shape):
    return [rng.normal(size=shape) for _ in range(1 + (cell == "lstm"))]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(cell, p, x, h, c=None):
    b = (p["weight_hh"] @ h + p.get("bias_hh", 0)).reshape(-1, len(h))
    a = ((p["weight_ih"] @ x if "weight_ih" in p else np.tile(x, len(b))) + p.get("bias_ih", 0)).reshape(b.shape)
    if cell == "lstm":
        c = sigmoid(a[1] + b[1]) * c + sigmoid(a[0] + b[0]) * np.tanh(a[2] + b[2])
        return [sigmoid(a[3] + b[3]) * np.tanh(c), c]
    if cell == "gru":
        z = sigmoid(a[1] + b[1])
        return [(1 - z) * np.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2]) + z * h]
    return [np.tanh(a[0] + b[0]) if cell == "rnn_tanh" else np.maximum(a[0] + b[0], 0)]


def sequence(cell, params, rows, states):
    finals = []
    for layer in params:
        outputs = [[] for _ in rows]
        for backwards, p in enumerate(layer):
            state = [h[len(finals)] for h in states]
            for t in sorted(range(len(rows)), reverse=bool(backwards)):
                state = step(cell, p, rows[t], *state)
                outputs[t].append(state[0])
            finals.append(state)
        rows = [np.concatenate(parts) for parts in outputs]
    return rows, [np.stack(each) for each in zip(*finals, strict=True)]


def naive(cell, params, x, states=None, lengths=None):
    (steps, batch, _), directions, hidden = x.shape, len(params[0]), params[0][0]["weight_hh"].shape[1]
    states = states or [np.zeros((len(params) * directions, batch, hidden))] * (1 + (cell == "lstm"))
    ys, finals = [], []
    for n, length in enumerate([steps] * batch if lengths is None else lengths):
        rows, final = sequence(cell, params, [x[t, n] for t in range(length)], [h[:, n] for h in states])
        ys.append(np.stack(rows + [np.zeros(directions * hidden)] * (steps - length)))
        finals.append(final)
    return np.stack(ys, 1), [np.stack(each, 1) for each in zip(*finals, strict=True)]
