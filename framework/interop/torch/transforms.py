"""What PyTorch's tracers and function transforms need of a call."""

from typing import Any

import torch
from torch._C import _functorch
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from framework.base.registry import Op
from framework.interop.torch.library import STATE_LIMIT


def refuse_func_grad(op: Op, tensor: Any) -> None:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad:
            raise RuntimeError(
                f"{op.name}: torch.func's grad, vjp and jacrev are not supported; "
                "use torch.autograd.grad, Tensor.backward or framework.vjp"
            )
        tensor = _functorch.get_unwrapped(tensor)


def repeatable_state(device: torch.device) -> torch.Tensor:
    """A `(seed, offset)` that comes out the same if a compiler draws it again to save memory.

    The compiler restores the generator only for draws that are marked as a checkpoint marks them.
    """
    before = traceback.current_meta
    try:
        traceback.current_meta = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE} | before
        # Inductor would swap the plain overload for a draw of its own, and lose the mark.
        return torch.ops.aten.randint.generator(STATE_LIMIT, [2], generator=None, device=device)
    finally:
        traceback.current_meta = before
