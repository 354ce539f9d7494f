"""The peers' attention, each in its own best layout. Inputs arrive as `[B, H, S, D]`."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.arrays import Setting, to_host
from benchmarks.timing import Contender

sdpa = torch.nn.functional.scaled_dot_product_attention
CUDA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "PyTorch flash": SDPBackend.FLASH_ATTENTION,
    "PyTorch efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def length_first(array: Any) -> np.ndarray:
    return to_host(array).swapaxes(1, 2)


def on_backend(contender: Contender, backend: SDPBackend, deterministic: bool) -> Contender:
    def call() -> Any:
        torch.use_deterministic_algorithms(deterministic)
        try:
            with sdpa_kernel(backend):
                return contender.call()
        finally:
            torch.use_deterministic_algorithms(False)

    return contender._replace(call=call)


def flex(
    setting: Setting,
    inputs: list[np.ndarray],
    grad: np.ndarray,
    keep: Callable[..., Any] | None = None,
    score: Callable[..., Any] | None = None,
) -> Contender:
    """Compiled FlexAttention. Its block mask is built ahead, except on a GPU."""
    torch.compiler.reset()
    (batch, heads, queries, _), (_, key_heads, keys, _) = inputs[0].shape, inputs[1].shape
    compiled = torch.compile(flex_attention, dynamic=False)
    builder = torch.compile(create_block_mask) if setting.device == "cuda" else create_block_mask

    def blocks() -> Any:
        return keep and builder(keep, batch, None, queries, keys, device=setting.device)

    ahead = blocks() if setting.device == "cpu" else None

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        block_mask = blocks() if ahead is None else ahead
        return compiled(*qkv, score, block_mask, enable_gqa=heads != key_heads)

    return setting.torch_contender(attend, inputs, grad, length_first)


def onnx_session(
    op: str,
    domain: str,
    feeds: dict[str, np.ndarray],
    slots: list[str],
    outputs: dict[str, np.ndarray],
    attributes: dict[str, int],
    spins: bool,
) -> Any:
    """For a model of one node. `outputs` give only names and dtypes."""
    from onnx import helper

    def declared(name: str, array: np.ndarray, shape: Any) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    graph = helper.make_graph(
        [helper.make_node(op, slots, list(outputs), domain=domain, **attributes)],
        op,
        [declared(name, array, array.shape) for name, array in feeds.items()],
        [declared(name, array, None) for name, array in outputs.items()],
    )
    return session_of(graph, spins)


def session_of(graph: Any, spins: bool) -> Any:
    import onnxruntime
    from onnx import helper

    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if not spins:  # on after a run, for longer than the pause between contenders
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def _onnx_node(
    op: str, domain: str, feeds: dict[str, np.ndarray], slots: list[str], **attributes: int
) -> Callable[[], np.ndarray]:
    sessions, outputs = [], {"out": feeds["q"]}

    def call() -> np.ndarray:
        try:
            if not sessions:
                sessions.append(onnx_session(op, domain, feeds, slots, outputs, attributes, False))
            return sessions[0].run(None, feeds)[0]
        except Exception as error:  # its errors share no base class
            raise NotImplementedError from error

    return call


def onnx_runtime(
    inputs: list[np.ndarray], mask: np.ndarray | None, causal: bool
) -> dict[str, Contender]:
    q, k, v = inputs
    if not importlib.util.find_spec("onnxruntime") or q.dtype.name not in ("float32", "float16"):
        return {}
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    feeds = {"q": q, "k": k, "v": v}
    if mask is not None:
        feeds["mask"] = np.ascontiguousarray(
            np.broadcast_to(mask, (*mask.shape[:2], queries, keys))
        )
    standard = _onnx_node("Attention", "", feeds, list(feeds), is_causal=int(causal))
    peers = {"ONNX Runtime Attention": Contender(standard, lambda out: [out.swapaxes(1, 2)])}
    if heads != k.shape[1]:
        return peers

    flat = {"q": q, "k": k, "v": v} if queries == 1 else {}
    for name, x in zip("qkv", inputs, strict=True):
        if name == "q" or not flat.get(name, np.empty(0)).size:
            flat[name] = np.ascontiguousarray(x.swapaxes(1, 2)).reshape(batch, x.shape[2], -1)
    slots = list("qkv")
    if mask is not None:
        mask = feeds["mask"]
        flat["bias"] = np.where(mask, 0, -np.inf).astype(q.dtype) if mask.dtype == bool else mask
        slots += ["", "", "bias"]
    fused = _onnx_node(
        "MultiHeadAttention",
        "com.microsoft",
        flat,
        slots,
        num_heads=heads,
        unidirectional=int(causal),
    )
    shape = (batch, queries, heads, -1)
    return peers | {"ONNX Runtime MHA": Contender(fused, lambda out: [out.reshape(shape)])}


def paddle_math(
    inputs: list[np.ndarray], mask: np.ndarray | None, causal: bool
) -> dict[str, Contender]:
    if not importlib.util.find_spec("paddle") or inputs[0].itemsize == 2:
        return {}
    import paddle

    tensors = [paddle.to_tensor(np.ascontiguousarray(x.swapaxes(1, 2))) for x in inputs]
    mask = None if mask is None else paddle.to_tensor(mask)
    attend = paddle.nn.functional.scaled_dot_product_attention
    return {
        "Paddle": Contender(
            lambda: attend(*tensors, mask, is_causal=causal), lambda out: [out.numpy()]
        )
    }
