"""Train one attention layer through `vjp` to recall the value that was paired with a key."""

import numpy as np

import framework

SYMBOLS, PAIRS, HEADS, HEAD_SIZE, BATCH = 16, 8, 2, 16, 64
WIDTH = HEADS * HEAD_SIZE


def batch_of_examples(rng):
    """One-hot (key, value) pairs, the keys in another order as questions, and their values."""
    keys = rng.random((BATCH, SYMBOLS)).argsort(axis=1)[:, :PAIRS]
    values = rng.integers(SYMBOLS, size=(BATCH, PAIRS))
    one_hot = np.eye(SYMBOLS, dtype=np.float32)
    pairs = np.concatenate([one_hot[keys], one_hot[values]], axis=2)
    return {"query": one_hot[keys[:, ::-1]], "key": pairs, "value": pairs}, one_hot[values[:, ::-1]]


def loss_and_gradients(weights, inputs, answers):
    heads = {n: (x @ weights[n]).reshape(BATCH, PAIRS, HEADS, HEAD_SIZE) for n, x in inputs.items()}
    out, pullback = framework.vjp(framework.scaled_dot_product_attention, **heads, dropout_p=0.05)
    logits = out.reshape(BATCH, PAIRS, WIDTH) @ weights["readout"]
    logits -= logits.max(axis=2, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))
    loss = -(answers * log_probabilities).sum() / (BATCH * PAIRS)

    def outer(x, grad):
        return x.reshape(BATCH * PAIRS, -1).T @ grad.reshape(BATCH * PAIRS, -1)

    logits_grad = (np.exp(log_probabilities) - answers) / (BATCH * PAIRS)
    head_grads = pullback((logits_grad @ weights["readout"].T).reshape(out.shape))
    gradients = {name: outer(inputs[name], grad) for name, grad in head_grads.items()}
    return float(loss), gradients | {"readout": outer(out, logits_grad)}


def train(steps=300, learning_rate=2.0):
    rng = np.random.default_rng(0)
    framework.seed(0)
    rows = {"query": SYMBOLS, "key": 2 * SYMBOLS, "value": 2 * SYMBOLS}
    shapes = {name: (count, WIDTH) for name, count in rows.items()} | {"readout": (WIDTH, SYMBOLS)}
    weights = {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for _ in range(steps):
        loss, gradients = loss_and_gradients(weights, *batch_of_examples(rng))
        for name, gradient in gradients.items():
            weights[name] -= learning_rate * gradient
        yield loss


if __name__ == "__main__":
    for step, loss in enumerate(train(), 1):
        if step == 1 or step % 50 == 0:
            print(f"step {step:3}: loss {loss:.3f}")
