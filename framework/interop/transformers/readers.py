"""Which models read their mask as bool, the form that their default attention gives it."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel


def _descendants(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _negates_its_mask(layer: Any) -> bool:
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    return (
        "Attention" in layer.__name__
        and code is not None
        and "attention_mask" in code.co_varnames
        and "logical_not" in code.co_names
    )


@functools.cache
def _has_negating_layer(config_type: type) -> bool:
    modules = {
        sys.modules.get(model.__module__)
        for model in _descendants(PreTrainedModel)
        if model.config_class in config_type.__mro__ and model._supports_sdpa
    }
    members = [member for module in modules if module for member in vars(module).values()]
    layers = (x for x in members if inspect.isclass(x) and issubclass(x, torch.nn.Module))
    return any(map(_negates_its_mask, layers))


@torch.compiler.assume_constant_result
def reads_bool(config_type: type) -> bool:
    """Whether an attention layer takes `logical_not` of its mask.

    That would turn an additive mask inside out. Such a model is wrong under eager attention too.
    """
    return _has_negating_layer(config_type)
