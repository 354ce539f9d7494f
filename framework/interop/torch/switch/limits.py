"""Which of PyTorch's calls are worth taking."""

import torch

# A call's work is batch x heads x queries x keys x head size. Below these, our Python costs more
# than our kernels save.
LEAST_FLASH_WORK = 2**19
LEAST_FLASH_BACKWARD_WORK = 2**19
LEAST_COMPOSITE_WORK = 2**20
LEAST_MODULE_WORK = 2**11
# Decoding: PyTorch is slow in half types, and otherwise as fast as the processor's caches.
LEAST_HALF_DECODING_WORK = 2**15
LEAST_DECODING_KEY_BYTES = 10 << 20

_FEATURES = torch.cpu.get_capabilities()
# PyTorch has matrix instructions for these, which our kernels do not use.
_ON_AMX = {
    dtype
    for dtype, feature in ((torch.bfloat16, "amx_bf16"), (torch.float16, "amx_fp16"))
    if _FEATURES.get(feature)
}
DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64} - _ON_AMX

SMALL = "too small to gain"
TURNED_OFF = "PyTorch's fused kernel is turned off"
IRREGULAR = "arguments that only PyTorch takes, or that it refuses"


def forward_gains(query: torch.Tensor, key: torch.Tensor) -> bool:
    (_, heads, rows, _), (_, key_heads, keys, _) = query.shape, key.shape
    if rows == 1 and query.itemsize == 2:
        return query.numel() * keys >= LEAST_HALF_DECODING_WORK
    if query.numel() * keys < LEAST_FLASH_WORK:
        return False
    is_decoding = rows * heads <= 2 * key_heads and query.itemsize > 2
    return not is_decoding or key.nbytes >= LEAST_DECODING_KEY_BYTES


def backward_gains(query: torch.Tensor, key: torch.Tensor) -> bool:
    return query.numel() * key.shape[2] >= LEAST_FLASH_BACKWARD_WORK


def dtype_reason(dtype: torch.dtype) -> str:
    return f"{dtype} on a processor with AMX" if dtype in _ON_AMX else IRREGULAR
