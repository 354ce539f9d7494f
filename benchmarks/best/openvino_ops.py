"""OpenVINO's plain and paged attention, each as a model of one node."""

import functools
from typing import Any

import numpy as np
import openvino as ov

import framework
from benchmarks.best.problem import Prepared, Problem, aligned, require

_PAGE = 32  # tokens: its CPU plugin's size
_TYPES = {"float32": ov.Type.f32, "bfloat16": ov.Type.bf16, "int32": ov.Type.i32}


class _Model:
    def __init__(self, node: Any, parameters: list[Any], dtype: np.dtype) -> None:
        self._dtype, self._arrays, precision = dtype, {}, _TYPES[dtype.name]
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": framework.get_num_threads(),
            "INFERENCE_PRECISION_HINT": precision,
            # By default it would quantise the cache.
            "KEY_CACHE_PRECISION": precision,
            "VALUE_CACHE_PRECISION": precision,
        }
        self.compiled = ov.compile_model(ov.Model([node.output(0)], parameters), "CPU", settings)
        self._request = self.compiled.create_infer_request()
        self.run = functools.partial(self._request.infer, share_outputs=True)

    def give(self, port: int, array: np.ndarray) -> None:
        self._arrays[port] = array = aligned(array)
        tensor = ov.Tensor(array.view(np.uint8), ov.Shape(array.shape), _TYPES[array.dtype.name])
        self._request.set_input_tensor(port, tensor)

    def read(self, results: Any) -> np.ndarray:
        return results[0].view(self._dtype)


def plain(problem: Problem) -> Prepared:
    require(not problem.window)
    arrays = problem.heads_first(groups=False)
    parameters = [ov.opset13.parameter(x.shape, _TYPES[x.dtype.name]) for x in arrays]
    node = ov.opset13.scaled_dot_product_attention(*parameters, causal=problem.causal)
    model = _Model(node, parameters, problem.query.dtype)
    for port, array in enumerate(arrays):
        model.give(port, array)
    return Prepared(model.run, lambda results: problem.from_heads_first(model.read(results)))


def _constant(kind: Any, value: float | None = None) -> Any:
    """A number, or an empty tensor for a feature that is not used."""
    shape, values = ([0], []) if value is None else ([], [value])
    return ov.op.Constant(kind, ov.Shape(shape), values)


def _paged_model(problem: Problem) -> _Model:
    """Its ports: query, key, value; two caches; four arrays that place the sequences."""
    (_, _, keys, heads, key_heads, size), dtype = problem.sizes, problem.query.dtype

    def parameter(kind: Any, *shape: int) -> Any:
        return ov.op.Parameter(kind, ov.PartialShape(list(shape)))

    parameters = [parameter(_TYPES[dtype.name], -1, n * size) for n in (heads, *[key_heads] * 2)]
    for name in ("key_cache.0", "value_cache.0"):  # by which the plugin finds them
        parameters.append(cache := parameter(ov.Type.dynamic, -1, -1, -1, -1))
        cache.set_friendly_name(name)
        cache.output(0).set_names({name})
    parameters += [parameter(ov.Type.i32, -1) for _ in range(4)]

    real, whole = (functools.partial(_constant, kind) for kind in (ov.Type.f32, ov.Type.i32))
    constants = [
        *(real(problem.scale), whole(problem.window), real(), whole(keys)),  # third: ALiBi
        *(whole(), whole(), whole(), real()),  # score aggregation, and rotation of the cache
        *(real(), whole(64), whole(8), real()),  # sparse prefill, and sinks
        *(whole(0), whole(), whole(), whole()),  # eviction
        *(whole(), _constant(ov.Type.u8), whole()),  # token types, and a bias between queries
    ]
    node = ov.op._PagedAttentionExtension([each.output(0) for each in parameters + constants])
    for name, number in (("num_{}_heads", key_heads), ("{}_head_size", size)):
        for side in "kv":
            node.rt_info[name.format(side)] = number
    return _Model(node, parameters, dtype)


def paged(problem: Problem) -> Prepared:
    """Each call also stores its queries' keys and values in the cache."""
    require(problem.causal or problem.is_decode)
    (batch, queries, keys, *_), model = problem.sizes, _paged_model(problem)
    pages = batch * -(-keys // _PAGE)
    for port in (3, 4):
        page = [axis.get_length() for axis in list(model.compiled.input(port).partial_shape)[1:]]
        model.give(port, np.zeros((pages, *page), problem.key.dtype))

    def append(arrays: tuple[np.ndarray, ...], lengths: np.ndarray, past: int) -> None:
        """Sequences of new tokens, which share out the pages evenly and in order."""
        for port, array in enumerate(arrays):
            model.give(port, array.reshape(lengths.sum(), -1))
        placing = (
            *(np.full_like(lengths, past), np.cumsum([0, *lengths])),
            *(np.arange(pages), np.arange(0, pages + 1, pages // lengths.size)),
        )
        for port, array in enumerate(placing, 5):
            model.give(port, array.astype(np.int32))

    if problem.is_decode:
        # Only the op can fill its cache. With each page as a sequence, that takes linear time.
        filled = np.tile(np.diff([*range(0, keys, _PAGE), keys]), batch)
        append((problem.query.repeat(keys, axis=1), problem.key, problem.value), filled, 0)
        model.run()
    append(tuple(x[:, -queries:] for x in problem[:3]), np.full(batch, queries), keys - queries)
    return Prepared(model.run, model.read)
