"""Turns an entry's samples into arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from framework.base.dtypes import BOOL, DType, Tensor, as_dtype
from framework.base.registry import HOST_TYPES, TENSOR_LIST, TENSOR_TYPES, Arg, Op

_RECIPE_KEYS = ("shape", "values", "dtype", "scale", "hidden", "high", "sorted")
_DEFAULT_DTYPES = {"IntArray": np.int32, "FloatArray": np.float32}


def _tensor(arg: Arg, recipe: Any, dtype: DType, rng: np.random.Generator) -> Tensor:
    if not isinstance(recipe, Mapping):
        recipe = {"values" if arg.type in HOST_TYPES else "shape": recipe}
    if not set(recipe) <= set(_RECIPE_KEYS) or not {"shape", "values"} & set(recipe):
        raise ValueError(
            f"the sample for {arg.name} needs shape or values, and takes {_RECIPE_KEYS}"
        )
    dtype = as_dtype(recipe.get("dtype", _DEFAULT_DTYPES.get(arg.type, dtype)))
    if "values" in recipe:
        return np.array(recipe["values"], dtype)
    shape = tuple(recipe["shape"])
    if dtype == BOOL:
        return np.asarray(rng.random(shape) >= recipe.get("hidden", 0.3))
    if dtype.kind in "iu":
        drawn = rng.integers(0, recipe.get("high", 2), shape, dtype)
        return np.sort(drawn, axis=recipe["sorted"]) if "sorted" in recipe else drawn
    values = rng.standard_normal(shape) * float(recipe.get("scale", 1))
    return np.where(rng.random(shape) < recipe.get("hidden", 0), -np.inf, values).astype(dtype)


def build(op: Op, sample: Mapping[str, Any], dtype: DType, seed: int = 0) -> dict[str, Any]:
    """Keyword arguments, with NumPy arrays. A float tensor has `dtype` by default."""
    rng = np.random.default_rng(seed)
    kwargs = {}
    for arg in op.args:
        if arg.name not in sample:
            continue
        value = sample[arg.name]
        if arg.type in TENSOR_TYPES and value is not None and not isinstance(value, int | float):
            value = _tensor(arg, value, dtype, rng)
        elif arg.type == TENSOR_LIST and isinstance(value, list):
            if not all(isinstance(each, list | Mapping | None) for each in value):
                raise ValueError(f"the sample for {arg.name} needs a shape for each of its tensors")
            value = [None if each is None else _tensor(arg, each, dtype, rng) for each in value]
        elif arg.type == "float" and isinstance(value, str):
            value = float(value)  # YAML 1.1 reads 1e-5 as text
        kwargs[arg.name] = value
    return kwargs
