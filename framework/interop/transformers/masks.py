"""The mask that transformers builds once for each forward pass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils as rules
from transformers.utils.import_utils import is_tracing

from framework.interop.transformers.lazy_mask import Band, LazyMask, additive
from framework.interop.transformers.readers import reads_bool

# Each of these returns a closure, which is recognised by its code.
_ALL_OF = rules.and_masks().__code__
_LOOKS_BACK = rules.sliding_window_overlay(1).__code__
_LOOKS_AROUND = rules.sliding_window_bidirectional_overlay(1).__code__


def _tightest(sides: list[int | None]) -> int | None:
    return min((side for side in sides if side is not None), default=None)


def _band_of(rule: Callable[..., Any]) -> Band | None:
    """The band that a mask function describes, or None if it is any other pattern."""
    if rule is rules.causal_mask_function:
        return Band(right=0)
    if rule is rules.bidirectional_mask_function:
        return Band()
    if torch.compiler.is_compiling() or not inspect.isfunction(rule):
        return None  # the compiler cannot look into a closure
    if rule.__code__ not in (_ALL_OF, _LOOKS_BACK, _LOOKS_AROUND):
        return None
    (captured,) = (cell.cell_contents for cell in rule.__closure__ or ())
    if rule.__code__ is _ALL_OF:
        bands = [band for band in map(_band_of, captured) if band is not None]
        left, right = _tightest([x.left for x in bands]), _tightest([x.right for x in bands])
        return Band(left, right) if len(bands) == len(captured) else None
    if not isinstance(captured, int) or captured < 1:
        return None
    return Band(left=captured - 1) if rule.__code__ is _LOOKS_BACK else Band(captured, captured)


def _may_look_at(tensor: torch.Tensor | None) -> bool:
    """Whether Python may branch on data. A tracer would record only the branch that is taken."""
    if is_tracing(tensor):
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,  # a tensor, from a static cache
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = rules.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> torch.Tensor | None:
    """A mask that reads as eager attention's, but is not built unless the model looks into it."""
    shape, may_look = (batch_size, 1, q_length, kv_length), _may_look_at(attention_mask)
    is_bool = reads_bool(type(options.get("config")))
    # `torch.jit.trace` would keep a band's offset, and what a LazyMask builds, as constants. And
    # one query's mask is small already, while a plain tensor suits a compiled decoding step.
    is_plain = is_bool or torch.jit.is_tracing() or q_length == 1
    band = None if is_plain else _band_of(mask_function)
    if band is None or (not may_look and isinstance(q_offset, torch.Tensor)):
        may_skip = not torch.jit.is_tracing() and (may_look or attention_mask is None)
        # With several queries, None would leave causality to a flag that some layers lack.
        options["allow_is_causal_skip"] = (
            may_skip and q_length == 1 and options.get("allow_is_causal_skip")
        )
        options["allow_is_bidirectional_skip"] = may_skip and options.get(
            "allow_is_bidirectional_skip"
        )
        pattern = rules.sdpa_mask(
            *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
            device=device,
            **options,
        )
        if pattern is None or is_bool:
            return pattern
        return additive(pattern, dtype) if is_plain else LazyMask(pattern, Band(), shape, dtype)

    keep = rules.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keep is not None:
        keep = keep[:, None, None, kv_offset : kv_offset + kv_length].to(device, torch.bool)
    if keep is None or (may_look and keep.all()):
        if band == Band() and options.get("allow_is_bidirectional_skip"):
            return None
        keep = torch.ones((), dtype=torch.bool, device=device)
    offset = (int(q_offset) if isinstance(q_offset, torch.Tensor) else q_offset) - kv_offset
    is_newest = band == Band() or offset == kv_length - q_length
    return LazyMask(keep, Band(band.left, band.right, None if is_newest else offset), shape, dtype)
