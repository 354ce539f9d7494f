"""NVRTC compiles the kernels with no GPU, and the main variants keep to their registers."""

import itertools
import re

import numpy as np
import pytest

import framework
from framework.base import registry
from framework.base.dtypes import BFLOAT16, BOOL, FLOAT8, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8
from framework.kernels.cuda.attention.portable import exact_deltas
from framework.kernels.cuda.attention.shared import exact_sum, masks
from framework.kernels.cuda.attention.shared.tiling import (
    FORWARD,
    KEY_VALUE_GRAD,
    KEY_WEIGHTS,
    QUERY_GRAD,
)
from framework.kernels.cuda.attention.shared.variants import Variant
from framework.kernels.cuda.host import seed
from framework.kernels.cuda.host.runtime import Unit, compile_unit, typed_unit
from framework.kernels.cuda.rowwise import paged, rotation  # noqa: F401  (it declares records)
from tests.codegen.test_tables_and_names import WAVES
from tests.kernels.cuda.test_hooks import DOCUMENTS, EVERY_PRIMITIVE, RELATIVE_BIAS

KERNELS = (FORWARD, QUERY_GRAD, KEY_VALUE_GRAD)
KIBIBYTES = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227}
SHARED_LIMITS = {architecture: size << 10 for architecture, size in KIBIBYTES.items()}
SOFTCAP_AND_ALIBI = registry.lookup("attention").variant.hooks[0][1]
WAVES_AND_LISTS = framework.define(WAVES).mine.op.variant.hooks[0][1]


def flash(kernel, dtype, width, **options):
    defers = kernel == FORWARD and not {"mask", "hook"} & set(options)
    return Variant(kernel, dtype, True, (width, width), defers_scale=defers, **options)


def tiled(kernel, dtype, width, **options):
    return flash(kernel, dtype, width, **options)._replace(tensor_cores=False)


def label(value):
    if not isinstance(value, Variant):
        return getattr(value, "file", None)
    options = [name for name, x in value._asdict().items() if x is not None and x is not False]
    words = (value.kernel, value.dtype, value.widths[0], *options[3:], value.few_rows or "")
    return "-".join(str(word) for word in words if word not in ("", "widths", "defers_scale"))


MAIN = [
    *(flash(k, d, w) for k in KERNELS for d, w in ((FLOAT16, 64), (BFLOAT16, 128), (FLOAT16, 256))),
    *(flash(kernel, BFLOAT16, 128, mask=BOOL) for kernel in KERNELS),
    *(flash(kernel, FLOAT16, 64, dropout=True) for kernel in KERNELS),
    *(tiled(kernel, FLOAT32, width) for kernel in KERNELS for width in (64, 128)),
    flash(FORWARD, BFLOAT16, 128, few_rows=16),
    flash(FORWARD, BFLOAT16, 128, few_rows=16, pages=np.dtype(np.int32)),
]
PAGED = {"pages": np.dtype(np.int32)}
QUANTISED = {**PAGED, "key_scales": True, "value_scales": True}
SERVING = [
    ("sm_80", flash(FORWARD, FLOAT16, 128, stored=(INT8, INT8), **QUANTISED)),
    ("sm_80", flash(FORWARD, BFLOAT16, 128, stored=(FLOAT8, INT8), few_rows=16, **QUANTISED)),
    ("sm_86", flash(FORWARD, FLOAT16, 64, stored=(INT8, FLOAT8), **QUANTISED)),
    ("sm_89", flash(FORWARD, FLOAT16, 256, stored=(FLOAT8, FLOAT8), few_rows=16, **QUANTISED)),
    ("sm_90a", flash(FORWARD, BFLOAT16, 128, stored=(FLOAT8, FLOAT8), **QUANTISED)),
    ("sm_90a", flash(FORWARD, BFLOAT16, 576, few_rows=16, **PAGED)._replace(widths=(576, 512))),
    ("sm_90a", flash(FORWARD, BFLOAT16, 576, **PAGED)._replace(widths=(576, 512))),
    ("sm_75", tiled(FORWARD, FLOAT16, 128, stored=(FLOAT8, INT8), few_rows=8, **QUANTISED)),
    ("sm_75", tiled(FORWARD, FLOAT32, 128, stored=(BFLOAT16, BFLOAT16), **PAGED)),
    ("sm_90a", flash(KEY_WEIGHTS, BFLOAT16, 128)),
    ("sm_80", flash(KEY_WEIGHTS, FLOAT16, 128, stored=(INT8, FLOAT16), key_scales=True, **PAGED)),
    ("sm_75", tiled(KEY_WEIGHTS, FLOAT32, 64, mask=BOOL, hook=SOFTCAP_AND_ALIBI)),
]
FLOATS_ON_TENSOR_CORES = [
    *(("sm_90a", flash(k, d, w)) for k in KERNELS for d in (FLOAT32, FLOAT64) for w in (64, 128)),
    *(("sm_80", flash(kernel, FLOAT32, 64)) for kernel in KERNELS),
]
OTHERS = [
    ("sm_90a", flash(FORWARD, FLOAT16, 96, hook=EVERY_PRIMITIVE, few_rows=16)),
    ("sm_80", flash(FORWARD, FLOAT16, 64, hook=WAVES_AND_LISTS, few_rows=16)),
    ("sm_90a", flash(FORWARD, FLOAT16, 192, hook=DOCUMENTS, mask=FLOAT64)),
    ("sm_90a", tiled(QUERY_GRAD, FLOAT64, None, hook=RELATIVE_BIAS, hook_grads=True)),
    ("sm_80", flash(KEY_VALUE_GRAD, FLOAT16, 64, mask=FLOAT16, mask_grad=True)),
    ("sm_86", flash(KEY_VALUE_GRAD, BFLOAT16, 256, hook=SOFTCAP_AND_ALIBI, hook_grads=True)),
    ("sm_75", tiled(FORWARD, BFLOAT16, 32, few_rows=8)),
    ("sm_75", tiled(KEY_VALUE_GRAD, FLOAT16, None)),
]
SMALL = [
    *(module.KERNEL.unit for module in (seed, exact_sum)),
    paged.kernel_for(BFLOAT16, INT8, FLOAT8).unit,
    paged.kernel_for(FLOAT64, FLOAT64, FLOAT16).unit,
    typed_unit("list_tiles.cu", FLOAT16),
    typed_unit("merge.cu", BFLOAT16),
    typed_unit("rotation.cu", BFLOAT16),
    typed_unit("query_records.cu", FLOAT16),
    masks.cells_unit(FLOAT64, FLOAT32),
    typed_unit("faint_cells.cu", FLOAT16),
    typed_unit("faint_cells.cu", FLOAT64),
]


@pytest.fixture(scope="module")
def nvrtc():
    return pytest.importorskip("cupy").cuda.nvrtc


def unplanned_bytes(unit, log):
    """What each thread keeps in local memory besides its reserves: spills, and indexed arrays."""
    frame, spilled = (
        max(int(count) for count in re.findall(rf"(\d+) bytes {kind}", log))
        for kind in ("stack frame", "spill")
    )
    constants, reserves = dict(unit.constants), 0
    if "kWarpRows" in constants:
        has_keys = "forward" not in unit.file
        has_values = "query_grad" not in unit.file
        # Forward also keeps a maximum and a total for each row, in each of up to 8 lanes.
        columns = has_keys * constants["kKeySlab"] + has_values * constants["kValueSlab"] + 16
        columns = 16 if "key_weights" in unit.file else columns
        reserves = constants["kWarpRows"] * columns * constants["Real"].itemsize // 32
    return max(spilled, frame - reserves)


def local_bytes(nvrtc, unit, architecture):
    if isinstance(unit, Variant):
        unit = unit.unit(unit.tiling(SHARED_LIMITS[architecture]))
    cubin, log = compile_unit(nvrtc, unit, architecture, "--ptxas-options=-v")
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log, log
    return unplanned_bytes(unit, log)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("unit", MAIN + SMALL, ids=label)
def test_main_variants_do_not_spill(nvrtc, unit, architecture):
    assert local_bytes(nvrtc, unit, architecture) == 0


@pytest.mark.parametrize(("architecture", "variant"), FLOATS_ON_TENSOR_CORES, ids=label)
def test_floats_on_tensor_cores_do_not_spill(nvrtc, architecture, variant):
    assert local_bytes(nvrtc, variant, architecture) == 0


@pytest.mark.parametrize(("architecture", "variant"), SERVING, ids=label)
def test_serving_variants_do_not_spill(nvrtc, architecture, variant):
    assert local_bytes(nvrtc, variant, architecture) == 0


@pytest.mark.parametrize(("architecture", "variant"), OTHERS, ids=label)
def test_other_variants_spill_little(nvrtc, architecture, variant):
    assert local_bytes(nvrtc, variant, architecture) <= 256


@pytest.mark.parametrize("options", [{}, {"hook": SOFTCAP_AND_ALIBI, "dropout": True}], ids=len)
def test_the_exact_deltas_do_not_spill(nvrtc, options):
    variant = flash(QUERY_GRAD, BFLOAT16, 128, **options)
    unit = exact_deltas.like(variant.portable(variant.tiling(SHARED_LIMITS["sm_90a"]))).unit
    assert local_bytes(nvrtc, unit, "sm_90a") == 0


def test_a_spill_is_noticed(nvrtc):
    variant = flash(FORWARD, FLOAT16, 128)
    too_wide = variant.tiling(SHARED_LIMITS["sm_90a"])._replace(columns=128)
    assert local_bytes(nvrtc, variant.unit(too_wide), "sm_90a") > 0


def test_a_compile_error_names_its_cause(nvrtc):
    unit = Unit("broken.cu", generated=(("broken.cu", "int x = missing;"),))
    with pytest.raises(RuntimeError, match=r"(?s)broken\.cu.*missing"):
        compile_unit(nvrtc, unit, "sm_80")


@pytest.mark.parametrize("architecture", SHARED_LIMITS)
def test_every_tiling_fits_in_shared_memory(architecture):
    limit, kernels = SHARED_LIMITS[architecture], (*KERNELS, KEY_WEIGHTS)
    makers = [(tiled, dtype, width) for dtype in FLOATS for width in (32, 64, 128, None)]
    if architecture != "sm_75":
        makers += [(flash, FLOAT16, width) for width in (32, 64, 96, 128, 192, 256, 384, 512, None)]
        makers += [(flash, d, width) for d in (FLOAT32, FLOAT64) for width in (32, 64, 128, None)]
    for kernel, (make, dtype, width), dropout in itertools.product(kernels, makers, (False, True)):
        variant = make(kernel, dtype, width, dropout=dropout)
        assert variant.tiling(limit).shared_bytes(kernel, dtype, variant.tensor_cores) <= limit
