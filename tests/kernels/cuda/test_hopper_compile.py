"""NVRTC compiles the Hopper kernels with no spill, and leaves their products asynchronous."""

import re

import pytest

from framework.base import registry
from framework.base.dtypes import BFLOAT16, BOOL, FLOAT16
from framework.kernels.cuda.attention.hopper import launch as hopper
from framework.kernels.cuda.attention.hopper import tiling as hopper_tiling
from framework.kernels.cuda.attention.hopper.tiling import Shape
from framework.kernels.cuda.attention.shared.tiling import FORWARD
from framework.kernels.cuda.host.runtime import compile_unit
from tests.kernels.cuda.test_compile import (
    KERNELS,
    SHARED_LIMITS,
    SOFTCAP_AND_ALIBI,
    flash,
    label,
    unplanned_bytes,
)
from tests.kernels.cuda.test_hopper_emulator import chain_unit

FLASHMASK = dict(registry.lookup("flashmask_attention").variant.hooks)["ranges",]
MAIN = [
    *(flash(k, d, w) for k in KERNELS for d, w in ((FLOAT16, 64), (BFLOAT16, 128), (FLOAT16, 256))),
    *(flash(kernel, BFLOAT16, width, mask=BOOL) for kernel in KERNELS for width in (64, 128)),
    *(flash(kernel, FLOAT16, 64, dropout=True) for kernel in KERNELS),
    flash(FORWARD, BFLOAT16, 512),
    flash(FORWARD, BFLOAT16, 128, hook=SOFTCAP_AND_ALIBI),
    flash(FORWARD, BFLOAT16, 128, hook=FLASHMASK),
]


def report(unit):
    """Bytes of local memory, ptxas's remarks on wgmma and setmaxnreg, and registers at entry."""
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    _, log = compile_unit(nvrtc, unit, "sm_90a", "--ptxas-options=-v")
    remarks = [line for line in log.splitlines() if re.search(r"C75\d\d|warning", line)]
    return unplanned_bytes(unit, log), remarks, int(re.search(r"Used (\d+) registers", log)[1])


@pytest.mark.parametrize("variant", MAIN, ids=label)
def test_no_spills_and_no_serialised_products(variant):
    """With fewer registers at entry, setmaxnreg would wait for ever for the rest."""
    kernel, shape, _ = hopper.specialise(variant)
    assert report(kernel.unit) == (0, [], 65536 // shape.threads // 8 * 8)


def test_a_spill_is_noticed():
    kernel, _, _ = hopper.specialise(flash(FORWARD, FLOAT16, 128), Shape(2, 128, 2, 136))
    assert report(kernel.unit)[0] > 0


def test_serialised_products_are_noticed():
    assert report(chain_unit("kNone"))[1] == []
    assert "serialized" in " ".join(report(chain_unit("Bug(p.bug)"))[1])


def test_every_shape_fits_in_shared_memory():
    for kernel, by_width in hopper_tiling.SHAPES.items():
        for width, shapes in by_width.items():
            for shape in shapes:
                assert shape.shared_bytes(kernel, width, width) <= SHARED_LIMITS["sm_90a"]
