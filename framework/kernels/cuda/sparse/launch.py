"""Attention over a CSR pattern on the GPU."""

import functools
import math

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import ACCUMULATOR, BOOL, INT64, Tensor
from framework.kernels.cuda.host import warps
from framework.kernels.cuda.host.arguments import Temporaries, Words, floats, indices, real, strided
from framework.kernels.lowering.sparse import SparseProblem

_PANEL = 128  # PanelSum::kFeatures


def _tasks(tensor: Tensor, features: int = 0) -> int:
    """One for each panel of each of the tensor's rows."""
    return math.prod(tensor.shape[:3]) * -(-max(tensor.shape[3], features, 1) // _PANEL)


def _keep_mask(mask: Tensor | None) -> Words:
    is_bool = mask is not None and mask.dtype == BOOL
    return (*indices(mask if is_bool else None, 2), *floats(None if is_bool else mask, 2))


def _tensors(problem: SparseProblem) -> Words:
    """A `SparseTensors`."""
    tensors = problem.query, problem.key, problem.value, problem.out
    return tuple(word for tensor in tensors for word in strided(tensor, 4))


def _parameters(problem: SparseProblem, temporaries: Temporaries) -> Words:
    """A `SparseParams`."""
    (batch, heads, rows, size), (_, key_heads, keys, value_size) = (
        problem.query.shape,
        problem.value.shape,
    )
    return (
        *_tensors(problem),
        *indices(temporaries.on_device(problem.offsets), 3),
        *indices(temporaries.on_device(problem.columns), 3),
        *(*_keep_mask(problem.key_mask), *_keep_mask(problem.pair_mask)),
        0 if problem.state is None else problem.state.data.ptr,
        *(batch, heads, heads // key_heads, rows, keys, problem.columns.shape[2], size, value_size),
        real(problem.scale, ACCUMULATOR[problem.query.dtype]),
    )


def forward(problem: SparseProblem) -> None:
    temporaries = Temporaries(device_of(problem.query))
    unit, words = warps.unit("sparse.cu", problem.query.dtype), _parameters(problem, temporaries)
    warps.launch(temporaries.device, unit, "sparse_forward", _tasks(problem.out), words)


def backward(problem: SparseProblem, grads: SparseProblem) -> None:
    query, temporaries = problem.query, Temporaries(device_of(problem.query))
    patterns = problem.patterns
    deltas = temporaries.empty(query.shape[:3], ACCUMULATOR[query.dtype])
    cells = temporaries.empty((math.prod(patterns) * problem.columns.shape[2],), INT64)
    words = (*_parameters(problem, temporaries), *_tensors(grads), deltas.data.ptr, cells.data.ptr)
    unit = warps.unit("sparse.cu", query.dtype)
    launch = functools.partial(warps.launch, temporaries.device, unit, words=(*words, *patterns))
    cells.fill(np.iinfo(np.int64).max)
    launch("sparse_list_cells", math.prod(patterns) * query.shape[2])
    cells.sort()
    launch("sparse_query_grad", _tasks(query))
    launch("sparse_key_grad", _tasks(problem.value, query.shape[3]))
