"""The four floating-point types, and the type that each one accumulates in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

# NumPy, CuPy, PyTorch and Paddle arrays have no common base class to name here.
Tensor: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT64: DType = np.dtype(np.int64)
BYTE: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

ACCUMULATOR = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64}
FLOATS = tuple(ACCUMULATOR)
