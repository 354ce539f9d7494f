"""The fused step and its gradients. A row is read once, and stays in scratch for the norm."""

from framework.kernels.cpu.native import build
from framework.kernels.cpu.native.dropout import kept, row_keys
from framework.kernels.cpu.native.elementary import exp
from framework.kernels.cpu.native.language import Builder, Value, inline, native, primitive
from framework.kernels.cpu.native.memory import (
    fetch,
    fetch_kind,
    ints_at,
    load,
    locate,
    put,
    put_kind,
    reals_at,
    store,
)
from framework.kernels.cpu.native.rows import row_of
from framework.kernels.cpu.native.simd import (
    absolute,
    fma,
    int32s,
    lane_numbers,
    lane_sum,
    minimum,
    real,
    sqrt,
    where,
)
from framework.kernels.cpu.native.structs import given, viewer
from framework.kernels.cpu.records import Array, Reals, Vec
from framework.kernels.cpu.row_records import BandSumJob, StepJob, StepWork
from framework.kernels.fused.normal import CENTRE, DENSITY_AT_ZERO, FARTHEST, tail_coefficients
from framework.kernels.fused.step import GELU, RELU

_as_work = viewer(StepWork)


@primitive
def _tail_polynomial(builder: Builder, u: Value) -> Value:
    total, *rest = (u.type([c] * build.LANES) for c in tail_coefficients(build.REAL_BYTES))
    for coefficient in rest:
        total = fma.source(builder, total, u, coefficient)
    return total


@inline
def _activate(activation: int, x: Vec) -> tuple[Vec, Vec]:
    """The activation's value and its slope."""
    if activation == RELU:
        return where(x < 0, 0, x), where(x > 0, real(1), 0)
    if activation != GELU:
        return x, real(1)
    distance, bell = minimum(FARTHEST, absolute(x)), exp(x * x * -0.5)
    tail = bell * _tail_polynomial((distance - CENTRE) / (distance + CENTRE))
    below = where(x < 0, tail, 1 - tail)
    return x * below, fma(x * bell, DENSITY_AT_ZERO, below)


@native
def _read_parameter(target: Reals, array: Array, kind: int, size: int, absent: float) -> None:
    for at in range(0, size, build.LANES):
        x = real(absent)
        if given(array):
            x = fetch_kind(kind, row_of(array, at), array.strides[0], size - at)
        store(target + at, x)


@native
def _open(job: StepJob, scratch: int) -> StepWork:
    work, size = _as_work(scratch), job.x.shape[1]
    work.matrix_bytes = ((size + build.LANES - 1) & -build.LANES) * build.REAL_BYTES
    _read_parameter(work.bias, job.bias, job.bias_kind, size, 0.0)
    if job.epsilon >= 0:
        _read_parameter(work.scale, job.scale, job.scale_kind, size, 1.0)
        _read_parameter(work.shift, job.shift, job.shift_kind, size, 0.0)
    return work


@inline
def _fetch(matrix: Array, row: int, at: int) -> Vec:
    stride = matrix.strides[1]
    return fetch(row_of(matrix, row) + at * stride, stride, matrix.shape[1] - at)


@inline
def _put(matrix: Array, row: int, at: int, x: Vec) -> None:
    put(row_of(matrix, row) + at * build.STORED_BYTES, x, matrix.shape[1] - at)


@inline
def _inside(x: Vec, remaining: int) -> Vec:
    return x if remaining >= build.LANES else where(lane_numbers() < remaining, x, 0)


@inline
def _dropout_key(job: StepJob, row: int) -> tuple[Vec, Vec]:
    if given(job.seed_offset):
        return row_keys(ints_at(job.seed_offset.data), job.flip, 0, 0, row)
    return int32s(0), int32s(0)


@inline
def _value(job: StepJob, bias: Reals, key: tuple[Vec, Vec], row: int, at: int) -> tuple[Vec, Vec]:
    """A vector of the row as the norm receives it, and its slope with respect to `x`."""
    x, slope = _activate(job.activation, _fetch(job.x, row, at) + load(bias + at))
    x, slope = x * job.gain, slope * job.gain
    if given(job.seed_offset):
        keep = kept(key[0], key[1], int32s(lane_numbers()) + at, job.threshold)
        x, slope = where(keep, x, 0), where(keep, slope, 0)
    if given(job.residual):
        x += _fetch(job.residual, row, at)
    return x, slope


@inline
def _centre(values: Reals, size: int, epsilon: float) -> Vec:
    """Take the mean away from a row, and give the inverse of its deviation."""
    sums, squares = real(0), real(0)
    for at in range(0, size, build.LANES):
        sums += _inside(load(values + at), size - at)
    mean = real(lane_sum(sums)) / size
    for at in range(0, size, build.LANES):
        centred = _inside(load(values + at) - mean, size - at)
        store(values + at, centred)
        squares = fma(centred, centred, squares)
    return 1 / sqrt(real(lane_sum(squares)) / size + epsilon)


@native
def forward(job: StepJob, task: int, scratch: int) -> None:
    work, size = _open(job, scratch), job.x.shape[1]
    bias, scale, shift, values = work.bias, work.scale, work.shift, work.values
    for row in range(task * job.band, min((task + 1) * job.band, job.x.shape[0])):
        key = _dropout_key(job, row)
        for at in range(0, size, build.LANES):
            x = _value(job, bias, key, row, at)[0]
            if job.epsilon >= 0:
                store(values + at, x)
            else:
                _put(job.out, row, at, x)
        if job.epsilon >= 0:
            inverse = _centre(values, size, job.epsilon)
            for at in range(0, size, build.LANES):
                normalised = load(values + at) * inverse
                _put(job.out, row, at, fma(normalised, load(scale + at), load(shift + at)))


@inline
def _add(sums: Reals, x: Vec) -> None:
    store(sums, load(sums) + x)


@native
def backward(job: StepJob, task: int, scratch: int) -> None:
    work, size = _open(job, scratch), job.x.shape[1]
    bias, scale, values, slopes = work.bias, work.scale, work.values, work.slopes
    bias_sums = reals_at(locate(job.column_sums, task, 0, 0))
    scale_sums = reals_at(locate(job.column_sums, task, 1, 0))
    shift_sums = reals_at(locate(job.column_sums, task, 2, 0))
    for row in range(task * job.band, min((task + 1) * job.band, job.x.shape[0])):
        key = _dropout_key(job, row)
        for at in range(0, size, build.LANES):
            x, slope = _value(job, bias, key, row, at)
            store(values + at, x)
            store(slopes + at, slope)
        inverse, mean_grad, mean_product = real(1), real(0), real(0)
        if job.epsilon >= 0:
            inverse = _centre(values, size, job.epsilon)
            for at in range(0, size, build.LANES):
                grad, normalised = _fetch(job.out, row, at), load(values + at) * inverse
                store(values + at, normalised)
                _add(scale_sums + at, grad * normalised)
                _add(shift_sums + at, grad)
                grad *= load(scale + at)
                mean_grad, mean_product = mean_grad + grad, fma(grad, normalised, mean_product)
            mean_grad = real(lane_sum(mean_grad)) / size
            mean_product = real(lane_sum(mean_product)) / size
        for at in range(0, size, build.LANES):
            grad = _fetch(job.out, row, at)
            if job.epsilon >= 0:
                grad = grad * load(scale + at) - mean_grad
                grad = (grad - load(values + at) * mean_product) * inverse
            if given(job.residual_grad):
                _put(job.residual_grad, row, at, grad)
            grad *= load(slopes + at)
            _put(job.x_grad, row, at, grad)
            _add(bias_sums + at, grad)


@native
def sum_bands(job: BandSumJob, task: int, scratch: int) -> None:
    """One parameter's gradient, from each band's sums."""
    grad = (job.bias, job.scale, job.shift)[task]
    kind = (job.bias_kind, job.scale_kind, job.shift_kind)[task]
    for at in range(0, grad.shape[0] if given(grad) else 0, build.LANES):
        total = real(0)
        for band in range(job.column_sums.shape[0]):
            total += load(reals_at(locate(job.column_sums, band, task, at)))
        put_kind(kind, row_of(grad, at), total, grad.shape[0] - at)
