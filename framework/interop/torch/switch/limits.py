"""Which of PyTorch's calls are worth taking."""

import torch

# A call's work is batch x heads x queries x keys x head size. Below these, our Python costs more
# than our kernels save.
LEAST_FLASH_WORK = 2**19
LEAST_FLASH_BACKWARD_WORK = 2**19
LEAST_COMPOSITE_WORK = 2**20
LEAST_MODULE_WORK = 2**11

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


def dtype_reason(dtype: torch.dtype) -> str:
    return f"{dtype} on a processor with AMX" if dtype in _ON_AMX else IRREGULAR
