"""The functions of toy_ops.yaml."""

from framework import MetaTensor
from framework.base.devices import device_of
from framework.infermeta import checks


def layers_meta(x, weights, biases):
    if biases is not None and len(biases) != len(weights):
        raise ValueError("give one bias for each weight")
    checks.one_float_dtype(x=x, **{f"weights[{n}]": each for n, each in enumerate(weights)})
    sizes = [x, *(MetaTensor((x.shape[0], each.shape[1]), x.dtype) for each in weights)]
    return sizes[-1], sizes[1:], sizes[:-1]


def layers(x, weights, biases, gain, out, hidden, inputs):
    for n, weight in enumerate(weights):
        if inputs is not None:
            inputs[n][...] = x
        bias = 0 if biases is None or biases[n] is None else biases[n]
        x = hidden[n][...] = device_of(x).xp.tanh(x @ weight + bias)
    out[...] = gain * x


def layers_grad(weights, gain, hidden, inputs, out_grad, hidden_grad, x_grad, *grads):
    (weights_grad, biases_grad), grad = grads, gain * out_grad
    for n in reversed(range(len(weights))):
        grad = (grad + hidden_grad[n]) * (1 - hidden[n] * hidden[n])
        if weights_grad is not None:
            weights_grad[n][...] = inputs[n].T @ grad
        if biases_grad is not None and biases_grad[n] is not None:
            biases_grad[n][...] = grad.sum(axis=0)
        grad = grad @ weights[n].T
    x_grad[...] = grad


def running_sums_meta(xs, extra):
    return [xs[0]] * (len(xs) + extra)


def rows(xs, sums):
    return [x.T for x in xs], [each.T for each in sums]


def running_sums(xs, sums):
    for n, each in enumerate(sums):
        each[...] = sum(xs[: n + 1])


def running_sums_grad(xs, sums, xs_grad, sums_grad):
    for n, grad in enumerate(xs_grad):
        grad += sum(sums_grad[n:])


def remember_meta(x, caches):
    return x, caches, caches


def remember(x, caches, out, caches_out, before):
    out[...] = 2 * x
    for cache, copy in zip(caches_out or (), before or (), strict=True):
        copy[...] = cache
        cache += x


def moments_meta(x):
    row = MetaTensor(x.shape[:1], x.dtype)
    return MetaTensor(row.shape, "int64"), row, row, x, row


def moments(x, largest, total, cubes, signs, squares):
    largest[...], signs[...] = x.argmax(axis=1), x > 0
    total[...], squares[...] = x.sum(axis=1), (x * x).sum(axis=1)
    if cubes is not None:
        cubes[...] = (x * x * x).sum(axis=1)


def moments_grad(x, total_grad, cubes_grad, squares_grad, x_grad):
    x_grad[...] = total_grad[:, None] + 2 * x * squares_grad[:, None]
    if cubes_grad is not None:
        x_grad += 3 * x * x * cubes_grad[:, None]


def halves_meta(x):
    return [MetaTensor((x.shape[0] and x.shape[0] // 2, x.shape[1]), x.dtype)] * 2


def pairs(x, left, right):
    return (((x[::2], left), (x[1::2], right)),)


def halves(pairs):
    for source, target in pairs:
        target[...] = source


def halves_grad(pairs, grads):
    for source_grad, target_grad in grads:
        source_grad[...] = target_grad
