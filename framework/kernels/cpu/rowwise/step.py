"""The fused step and its gradients. A row is read once, and stays in scratch for the norm."""

from framework.kernels.cpu.host.records import Array, Reals, Vec
from framework.kernels.cpu.rowwise.records import BandSumJob, StepJob, StepWork
from framework.kernels.cpu.simd import build
from framework.kernels.cpu.simd.dropout import kept, row_keys
from framework.kernels.cpu.simd.elementary import exp
from framework.kernels.cpu.simd.language import Builder, Value, inline, native, primitive
from framework.kernels.cpu.simd.memory import (
    fetch_kind,
    ints_at,
    load,
    locate,
    put_kind,
    reals_at,
    store,
)
from framework.kernels.cpu.simd.rows import Row, get, open_row, row_of, write
from framework.kernels.cpu.simd.structs import given, viewer
from framework.kernels.cpu.simd.vectors import (
    absolute,
    doubles,
    fma,
    int32s,
    lane_numbers,
    lane_sum,
    minimum,
    real,
    sqrt,
    where,
)
from framework.kernels.lowering.normal import CENTRE, DENSITY_AT_ZERO, FARTHEST, tail_coefficients
from framework.kernels.lowering.step import GELU, RELU, SILU

Inputs = tuple[Row, Row, Row]  # of `x`, `gated` and the residual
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
    if activation == SILU:
        return x / (1 + exp(-x)), real(0)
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
    if given(job.gated):
        _read_parameter(work.gated_bias, job.gated_bias, job.bias_kind, size, 0.0)
    if job.epsilon >= 0:
        _read_parameter(work.scale, job.scale, job.scale_kind, size, 1.0)
        _read_parameter(work.shift, job.shift, job.shift_kind, size, 0.0)
    return work


@inline
def _row(matrix: Array, row: int) -> Row:
    """Empty if the matrix is absent."""
    if given(matrix):
        return open_row(row_of(matrix, row), matrix.strides[1], matrix.shape[1])
    return open_row(0, 0, 0)


@inline
def _inputs(job: StepJob, row: int) -> Inputs:
    return _row(job.x, row), _row(job.gated, row), _row(job.residual, row)


@inline
def _inside(x: Vec, remaining: int) -> Vec:
    return x if remaining >= build.LANES else where(lane_numbers() < remaining, x, 0)


@inline
def _dropout_key(job: StepJob, row: int) -> tuple[Vec, Vec]:
    if given(job.seed_offset):
        return row_keys(ints_at(job.seed_offset.data), job.flip, 0, 0, row)
    return int32s(0), int32s(0)


@inline
def _value(
    job: StepJob, biases: tuple[Reals, Reals], key: tuple[Vec, Vec], rows: Inputs, at: int
) -> tuple[Vec, Vec]:
    """A vector of `x` and the residual as the norm receives it, and its slope in `x`."""
    x, slope = _activate(job.activation, get(rows[0], at) + load(biases[0] + at))
    if given(job.gated):
        x *= get(rows[1], at) + load(biases[1] + at)
    x, slope = x * job.gain, slope * job.gain
    if given(job.seed_offset):
        keep = kept(key[0], key[1], int32s(lane_numbers()) + at, job.threshold)
        x, slope = where(keep, x, 0), where(keep, slope, 0)
    if given(job.residual):
        x = fma(get(rows[2], at), job.residual_gain, x)
    return x, slope


@inline
def _centre(values: Reals, sums: Vec, size: int, epsilon: float) -> Vec:
    """Take the mean away from a row with these sums, and give the inverse of its deviation."""
    mean, squares = real(lane_sum(sums) / size), real(0)
    for at in range(0, size, build.LANES):
        centred = _inside(load(values + at) - mean, size - at)
        store(values + at, centred)
        squares += centred * centred
    return real(1 / sqrt(lane_sum(squares) / size + epsilon))


@native
def forward(job: StepJob, task: int, scratch: int) -> None:
    work, size, has_norm = _open(job, scratch), job.x.shape[1], job.epsilon >= 0
    biases, scale, shift, values = (work.bias, work.gated_bias), work.scale, work.shift, work.values
    for row in range(task * job.band, min((task + 1) * job.band, job.x.shape[0])):
        key, out, sums = _dropout_key(job, row), _row(job.out, row), real(0)
        inputs = _inputs(job, row)
        for at in range(0, size, build.LANES):
            x = _value(job, biases, key, inputs, at)[0]
            if has_norm:
                store(values + at, x)
                sums += _inside(x, size - at)
            else:
                write(out, at, x)
        if has_norm:
            inverse = _centre(values, sums if job.centres else real(0), size, job.epsilon)
            for at in range(0, size, build.LANES):
                write(out, at, fma(load(values + at) * inverse, load(scale + at), load(shift + at)))


@inline
def _add(sums: Reals, x: Vec) -> None:
    store(sums, load(sums) + x)


@native
def backward(job: StepJob, task: int, scratch: int) -> None:
    work, size = _open(job, scratch), job.x.shape[1]
    biases, scale = (work.bias, work.gated_bias), work.scale
    values, slopes = work.values, work.slopes
    bias_sums = reals_at(locate(job.column_sums, task, 0, 0))
    scale_sums = reals_at(locate(job.column_sums, task, 1, 0))
    shift_sums = reals_at(locate(job.column_sums, task, 2, 0))
    for row in range(task * job.band, min((task + 1) * job.band, job.x.shape[0])):
        key, out_grad, sums = _dropout_key(job, row), _row(job.out, row), real(0)
        inputs = _inputs(job, row)
        x_grad, residual_grad = _row(job.x_grad, row), _row(job.residual_grad, row)
        for at in range(0, size, build.LANES):
            x, slope = _value(job, biases, key, inputs, at)
            sums += _inside(x, size - at)
            store(values + at, x)
            store(slopes + at, slope)
        inverse, mean_grad, mean_product = real(1), real(0), real(0)
        if job.epsilon >= 0:
            inverse = _centre(values, sums, size, job.epsilon)
            for at in range(0, size, build.LANES):
                grad, normalised = get(out_grad, at), load(values + at) * inverse
                store(values + at, normalised)
                _add(scale_sums + at, grad * normalised)
                _add(shift_sums + at, grad)
                grad *= load(scale + at)
                mean_grad, mean_product = mean_grad + grad, fma(grad, normalised, mean_product)
            mean_grad = real(lane_sum(mean_grad)) / size
            mean_product = real(lane_sum(mean_product)) / size
        for at in range(0, size, build.LANES):
            grad = get(out_grad, at)
            if job.epsilon >= 0:
                grad = grad * load(scale + at) - mean_grad
                grad = (grad - load(values + at) * mean_product) * inverse
            if given(job.residual_grad):
                write(residual_grad, at, grad)
            grad *= load(slopes + at)
            write(x_grad, at, grad)
            _add(bias_sums + at, grad)


@native
def sum_bands(job: BandSumJob, task: int, scratch: int) -> None:
    """One parameter's gradient, from each band's sums."""
    grad = (job.bias, job.scale, job.shift)[task]
    kind = (job.bias_kind, job.scale_kind, job.shift_kind)[task]
    for at in range(0, grad.shape[0] if given(grad) else 0, build.LANES):
        total = doubles(0)
        for band in range(job.column_sums.shape[0]):
            total += doubles(load(reals_at(locate(job.column_sums, band, task, at))))
        put_kind(kind, row_of(grad, at), real(total), grad.shape[0] - at)
