"""Programs as a NumPy user writes them, with no thought of tracing. The tests change the import and nothing else."""

import math

import numpy as np


def kmeans(points, k=3, steps=4):
    rng = np.random.default_rng(0)
    centres = points[rng.choice(len(points), k, replace=False)]
    for _ in range(steps):
        distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
        labels = np.argmin(distances, axis=1)
        for j in range(k):
            members = points[labels == j]
            if len(members) > 0:
                centres[j] = members.mean(axis=0)
    return centres, labels


def jacobi(source, tolerance=1e-2):
    n = source.shape[0]
    grid = np.linspace(0, 1, n)
    h = grid[1] - grid[0]
    u = np.zeros((n, n))
    u[0, :] = np.sin(math.pi * grid) / math.sqrt(h)
    sweeps = 0
    while True:
        old = u.copy()
        u[1:-1, 1:-1] = (
            old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2] + h**2 * source[1:-1, 1:-1]
        ) / 4
        sweeps += 1
        if np.max(np.abs(u - old)) < tolerance:
            return u, sweeps


def bouncing_particles(position, velocity, dt=0.1, steps=8):
    position, velocity = np.array(position), np.array(velocity)
    gravity = np.array([0, -9.81])
    energy = np.empty(steps)
    for step in range(steps):
        velocity += gravity * dt
        position += velocity * dt
        below, above = position < 0, position > 1
        position[below] = -position[below]
        position[above] = 2 - position[above]
        velocity[below | above] *= -0.9
        energy[step] = 0.5 * np.sum(velocity**2) + 9.81 * position[:, 1].sum()
    return position, energy


EMISSION = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])


def viterbi(transition, observations):
    steps, states = len(observations), transition.shape[0]
    log_emission = np.log(EMISSION)
    score = np.full((steps, states), -np.inf)
    back = np.zeros((steps, states), dtype=int)
    score[0] = np.log(np.ones(states) / states) + log_emission[:, observations[0]]
    for t in range(1, steps):
        for s in range(states):
            candidates = score[t - 1] + np.log(transition[:, s])
            back[t, s] = np.argmax(candidates)
            score[t, s] = candidates[back[t, s]] + log_emission[s, observations[t]]
    path = [int(np.argmax(score[-1]))]
    for t in range(steps - 1, 0, -1):
        path.append(back[t, path[-1]])
    return score[-1].max(), np.array(path[::-1])


def gaussian_elimination(a, b):
    n = len(b)
    m = np.hstack([a.astype(float), b.reshape(-1, 1)])
    for k in range(n):
        pivot = k + np.argmax(np.abs(m[k:, k]))
        if m[pivot, k] == 0:
            raise ValueError("singular matrix")
        m[[k, pivot]] = m[[pivot, k]]
        for i in range(k + 1, n):
            m[i, k:] -= m[i, k] / m[k, k] * m[k, k:]
    x = np.zeros(n)
    for i in reversed(range(n)):
        x[i] = (m[i, -1] - m[i, i + 1 : n] @ x[i + 1 :]) / m[i, i]
    return x


def game_of_life(board, generations=4):
    population = []
    for _ in range(generations):
        padded = np.zeros((board.shape[0] + 2, board.shape[1] + 2), dtype=np.uint8)
        padded[1:-1, 1:-1] = board
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if (i, j) != (0, 0)]
        neighbours = sum(np.roll(padded, shift, axis=(0, 1)) for shift in shifts)[1:-1, 1:-1]
        new = np.zeros_like(board)
        new[(board == 1) & np.isin(neighbours, [2, 3])] = 1
        new[(board == 0) & (neighbours == 3)] = 1
        board = new
        population.append(np.count_nonzero(board))
    return board, np.array(population)


def mandelbrot(centre, width, limit=8):
    cy, cx = np.mgrid[-1:1:7j, -1:1:9j] * width
    cx += centre[0]
    cy += centre[1]
    x, y = np.zeros(cx.shape), np.zeros(cx.shape)
    counts = np.zeros(cx.shape, dtype=np.int32)
    alive = np.ones(cx.shape, dtype=bool)
    for i in range(limit):
        x[alive], y[alive] = x[alive] ** 2 - y[alive] ** 2 + cx[alive], 2 * x[alive] * y[alive] + cy[alive]
        alive &= x**2 + y**2 <= 4
        counts[alive] = i + 1
        if not alive.any():
            break
    return counts


def em_step(data, weights, means, variances):
    n, k = len(data), len(weights)
    resp = np.empty((n, k))
    for j in range(k):
        resp[:, j] = (
            weights[j] * np.exp(-0.5 * (data - means[j]) ** 2 / variances[j]) / np.sqrt(2 * np.pi * variances[j])
        )
    likelihood = np.log(resp.sum(axis=1)).sum()
    resp /= resp.sum(axis=1, keepdims=True)
    totals = resp.sum(axis=0)
    means = resp.T @ data / totals
    variances = np.array([np.average((data - means[j]) ** 2, weights=resp[:, j]) for j in range(k)])
    return {"likelihood": likelihood, "weights": totals / n, "means": means, "variances": variances}


def floyd_warshall(edges, lengths, n=5):
    distance = np.full((n, n), np.inf)
    np.fill_diagonal(distance, 0)
    for (i, j), length in zip(edges, lengths, strict=True):
        distance[i, j] = distance[j, i] = length
    for k in range(n):
        np.minimum(distance, distance[:, k, np.newaxis] + distance[k], out=distance)
    return distance, distance[np.triu_indices(n, 1)].mean()


def edit_distance(first, second):
    table = np.zeros((len(first) + 1, len(second) + 1), dtype=int)
    table[:, 0] = np.arange(len(first) + 1)
    table[0] = range(len(second) + 1)
    for i, a in enumerate(first, 1):
        for j, b in enumerate(second, 1):
            cost = 0 if a == b else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


def lotka_volterra(rates, start):
    def slope(t, state):
        prey, predators = state
        a, b, c, d = rates
        return np.array([a * prey - b * prey * predators + 0.1 * math.cos(t), c * prey * predators - d * predators])

    times = np.arange(0, 1, 0.125)
    path = np.zeros((times.size, 2))
    path[0] = start
    for i, t in enumerate(times[:-1]):
        h, y = times[i + 1] - t, path[i]
        k1 = slope(t, y)
        k2 = slope(t + h / 2, y + h / 2 * k1)
        k3 = slope(t + h / 2, y + h / 2 * k2)
        k4 = slope(t + h, y + h * k3)
        path[i + 1] = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return path


def train_network(inputs, labels, rate):
    inputs = np.asarray(inputs, dtype=np.float64)
    rng = np.random.default_rng(1)
    w1, w2 = rng.normal(size=(inputs.shape[1], 4)) * 0.5, rng.normal(size=(4, 3)) * 0.5
    b1 = np.zeros(4)
    order, losses = np.arange(len(inputs)), []
    for _ in range(2):
        rng.shuffle(order)
        for batch in np.array_split(order, 2):
            x, y = inputs[batch], labels[batch]
            hidden = np.maximum(0, x @ w1 + b1)
            p = np.exp(hidden @ w2)
            p /= np.sum(p, axis=1, keepdims=True)
            losses.append(-np.mean(np.log(p[range(len(y)), y])))
            error = (p - np.eye(3)[y]) / len(y)
            back = error @ w2.T
            back[hidden <= 0] = 0
            w2 -= rate * hidden.T @ error
            w1 -= rate * x.T @ back
            b1 -= rate * back.sum(axis=0)
    return np.mean(losses), w1
