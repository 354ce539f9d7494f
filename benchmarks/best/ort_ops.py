"""ONNX Runtime's three attention operators, with inputs and outputs bound to arrays."""

import functools

import numpy as np

from benchmarks.best.problem import Prepared, Problem, aligned, require
from benchmarks.peers import onnx_session

Arrays = dict[str, np.ndarray]


def _bound(op: str, domain: str, inputs: Arrays, outputs: Arrays, **attributes: int):
    require(inputs["query"].dtype == np.float32)
    session = onnx_session(op, domain, inputs, list(inputs), outputs, attributes, spins=True)
    binding = session.io_binding()
    for name, array in (inputs | outputs).items():
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    # The binding holds only addresses.
    return lambda arrays=(inputs, outputs): session.run_with_iobinding(binding)


def _flat(array: np.ndarray) -> np.ndarray:
    """`[batch, length, heads x size]`."""
    return aligned(array.reshape(*array.shape[:2], -1))


def attention(problem: Problem) -> Prepared:
    require(not problem.window)
    inputs = dict(zip(("query", "key", "value"), problem.heads_first(), strict=True))
    out = aligned(inputs["query"])
    call = _bound("Attention", "", inputs, {"out": out}, is_causal=int(problem.causal))
    return Prepared(call, lambda _: problem.from_heads_first(out))


_contributed = functools.partial(_bound, domain="com.microsoft")


def multi_head(problem: Problem) -> Prepared:
    require(not problem.causal)
    query, key, value = problem.heads_first(groups=False)
    batch, heads, rows, size = query.shape
    inputs = {"query": _flat(query.swapaxes(1, 2)), "key": key, "value": value}
    out = aligned(inputs["query"])
    call = _contributed("MultiHeadAttention", inputs=inputs, outputs={"out": out}, num_heads=heads)
    by_head = out.reshape(batch, rows, heads, size).swapaxes(1, 2)
    return Prepared(call, lambda _: problem.from_heads_first(by_head))


def group_query(problem: Problem) -> Prepared:
    """Each call also stores its queries' keys and values in the cache."""
    batch, queries, keys, heads, key_heads, _ = problem.sizes
    query, key, value = (_flat(x[:, -queries:]) for x in problem[:3])
    out, key_cache, value_cache = aligned(query), *problem.heads_first()[1:]
    inputs = {"query": query, "key": key, "value": value}
    inputs |= {"past_key": key_cache, "past_value": value_cache}
    inputs |= {"last": aligned([keys - 1] * batch, np.int32), "total": aligned([keys], np.int32)}
    call = _contributed(
        "GroupQueryAttention",
        inputs=inputs,
        outputs={"out": out, "present_key": key_cache, "present_value": value_cache},
        num_heads=heads,
        kv_num_heads=key_heads,
        causal=int(problem.causal or problem.is_decode),
        local_window_size=problem.window or -1,
    )
    return Prepared(call, lambda _: out)
