"""Kernels in array code, for NumPy and CuPy. Each fills the outputs that follow its arguments."""

from framework.dtypes import ACCUMULATOR


def _widened(*arrays):
    return (array.astype(ACCUMULATOR[array.dtype]) for array in arrays)


def forward(query, key, value, scale, out):
    q, k, v = _widened(query, key, value)
    out[...] = (q @ (k.swapaxes(1, 2) @ v) * scale).astype(out.dtype)


def backward(query, key, value, out_grad, scale, query_grad, key_grad, value_grad):
    q, k, v, grad = _widened(query, key, value, out_grad)
    summary, summary_grad = k.swapaxes(1, 2) @ v * scale, q.swapaxes(1, 2) @ grad * scale
    query_grad[...] = (grad @ summary.swapaxes(1, 2)).astype(query.dtype)
    key_grad[...] = (v @ summary_grad.swapaxes(1, 2)).astype(key.dtype)
    value_grad[...] = (k @ summary_grad).astype(value.dtype)
