"""An op made of other ops. Its kernels get views with no data, and run once for each layout."""

import operator

from framework import MetaTensor, attention, infer_meta, merge_attention
from framework.infermeta import checks


def infer(query, prefix_key, prefix_value, key, value):
    out, lse = infer_meta(attention, query, key, value, return_lse=True)
    other = infer_meta(attention, query, prefix_key, prefix_value)
    checks.agree("head size", value=out.shape[3], prefix_value=other.shape[3])
    state = MetaTensor((*lse.shape, 2), lse.dtype)
    return out, lse, [out] * 2, [lse] * 2, [state] * 2


def _halves(query, prefix_key, prefix_value, key, value, outs, lses, states):
    """The two calls of `attention`. Their outputs are given where backward will need them."""
    for half, (keys, values) in enumerate([(prefix_key, prefix_value), (key, value)]):
        call = {"query": query, "key": keys, "value": values, "causal": half == 1}
        if outs is not None:
            call |= {"out": outs[half], "lse": lses[half], "softmax_state": states[half]}
        yield call | {"return_lse": True}


def forward(
    program, query, prefix_key, prefix_value, key, value, out, lse, outs, lses, states, backend
):
    calls = _halves(query, prefix_key, prefix_value, key, value, outs, lses, states)
    (out_a, lse_a), (out_b, lse_b) = (program.op(attention, backend, **call) for call in calls)
    halves = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    program.op(merge_attention, backend, **halves, out=out, lse=lse)


def backward(program, query, prefix_key, prefix_value, key, value, lse, *rest, backend):
    outs, lses, states, out_grad, lse_grad, query_grad, *key_grads = rest
    halves = {"out_a": outs[0], "lse_a": lses[0], "out_b": outs[1], "lse_b": lses[1]}
    merged = program.op_backward(
        merge_attention, backend, **halves, lse=lse, out_grad=out_grad, lse_grad=lse_grad
    )
    first, second = _halves(query, prefix_key, prefix_value, key, value, outs, lses, states)
    first |= {"out_grad": merged["out_a"], "lse_grad": merged["lse_a"], "query_grad": query_grad}
    second |= {"out_grad": merged["out_b"], "lse_grad": merged["lse_b"]}
    program.op_backward(attention, backend, **first, key_grad=key_grads[0], value_grad=key_grads[1])
    more = program.op_backward(
        attention, backend, **second, key_grad=key_grads[2], value_grad=key_grads[3]
    )
    program.call(operator.iadd, query_grad, more["query"])
