"""The four floating-point types, the type that each accumulates in, and a cache's 8-bit types.

`ml_dtypes` takes longer to import than all the rest of a first call. So `BFLOAT16`, `FLOAT8` and
`FLOATS` load it on first use, and modules that every call needs do without them.
"""

import importlib
from typing import Any, TypeAlias

import numpy as np

# NumPy, CuPy, PyTorch and Paddle arrays have no common base class to name here.
Tensor: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT8: DType  # float8_e4m3fn
INT8: DType = np.dtype(np.int8)
INT64: DType = np.dtype(np.int64)
BYTE: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)
FLOATS: tuple[DType, ...]


def as_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype in ("bfloat16", "float8_e4m3fn"):
        importlib.import_module("ml_dtypes")
    return np.dtype(dtype)


def __getattr__(name: str) -> Any:
    if name == "BFLOAT16":
        return as_dtype("bfloat16")
    if name == "FLOAT8":
        return as_dtype("float8_e4m3fn")
    if name == "FLOATS":
        return FLOAT16, as_dtype("bfloat16"), FLOAT32, FLOAT64
    raise AttributeError(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16" and dtype == as_dtype("bfloat16")


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT16, FLOAT64) or is_bfloat16(dtype)


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__ == "float8_e4m3fn" and dtype == as_dtype("float8_e4m3fn")


def is_eight_bit(dtype: DType) -> bool:
    return dtype == INT8 or is_float8(dtype)


def is_narrow(dtype: DType) -> bool:
    """Whether a cache of this dtype may serve a query of any float dtype."""
    return dtype == FLOAT16 or is_bfloat16(dtype) or is_eight_bit(dtype)


class ByDType(dict[DType, Any]):
    """A table with one more entry, for bfloat16."""

    def __init__(self, others: dict[DType, Any], bfloat16: Any) -> None:
        super().__init__(others)
        self._bfloat16 = bfloat16

    def __missing__(self, dtype: DType) -> Any:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return self.setdefault(dtype, self._bfloat16)


ACCUMULATOR = ByDType({FLOAT16: FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64}, bfloat16=FLOAT32)
