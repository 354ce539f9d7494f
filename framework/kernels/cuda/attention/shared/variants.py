"""What the tile kernels are specialised on. Lengths are never part of it."""

from typing import NamedTuple

from framework.base.devices import Device
from framework.base.dtypes import ACCUMULATOR, BOOL, INT64, DType
from framework.base.hooks import Hook
from framework.kernels.cuda.attention.shared import hooks, tiling
from framework.kernels.cuda.attention.shared.tiling import Tiling
from framework.kernels.cuda.host.runtime import Kernel, Unit, limits
from framework.kernels.lowering.problem import Problem


class Variant(NamedTuple):
    kernel: str
    dtype: DType
    tensor_cores: bool
    widths: tuple[int | None, int | None]
    mask: DType | None = None
    pages: DType | None = None
    dropout: bool = False
    hook: Hook | None = None
    few_rows: int | None = None
    defers_scale: bool = False
    mask_grad: bool = False
    hook_grads: bool = False
    stored: tuple[DType, DType] | None = None  # the key's and the value's, unless both are `dtype`
    key_scales: bool = False
    value_scales: bool = False
    valueless: bool = False  # only the softmax is wanted

    @property
    def has_extras(self) -> bool:
        """Whether something besides plain attention needs registers."""
        flags = self.dropout, self.key_scales, self.value_scales
        return any(flags) or any(x is not None for x in (self.mask, self.pages, self.hook))

    def tiling(self, shared_limit: int) -> Tiling:
        return tiling.choose(*self[:4], self.has_extras, self.few_rows, shared_limit)

    def portable(self, tiles: Tiling) -> Kernel:
        shared_bytes = tiles.shared_bytes(self.kernel, self.dtype, self.tensor_cores)
        return Kernel(self.unit(tiles), self.kernel, 32 * tiles.warps, shared_bytes)

    def unit(self, tiles: Tiling) -> Unit:
        stored_key, stored_value = self.stored or (self.dtype, self.dtype)
        constants: dict[str, DType | int] = {
            "Element": self.dtype,
            "StoredKey": stored_key,
            "StoredValue": stored_value,
            "Real": ACCUMULATOR[self.dtype],
            "Mask": BOOL if self.mask is None else self.mask,
            "Page": INT64 if self.pages is None else self.pages,
            "kMasked": self.mask is not None,
            "kPaged": self.pages is not None,
            "kKeyScales": self.key_scales,
            "kValueScales": self.value_scales,
            "kValueless": self.valueless,
            "kDropout": self.dropout,
            "kDefersScale": self.defers_scale,
            "kMaskGrad": self.mask_grad,
            "kHookGrads": self.hook_grads,
            "kTensorCores": self.tensor_cores,
            "kWarps": tiles.warps,
            "kWarpRows": tiles.warp_rows,
            "kColumns": tiles.columns,
            "kKeyWidth": tiles.key_width,
            "kValueWidth": tiles.value_width,
            "kKeySlab": tiles.key_width // tiles.cuts,
            "kValueSlab": tiles.value_width // tiles.cuts,
            "kStreamed": tiles.streamed,
            "kSharedBytes": tiles.shared_bytes(self.kernel, self.dtype, self.tensor_cores),
        }
        generated = (("hook_programs.cuh", hooks.header(self.hook)),)
        return Unit(f"{self.kernel}.cu", tuple(constants.items()), generated)


def variant_of(
    kernel: str, problem: Problem, tensor_cores: bool, **options: bool | int | None
) -> Variant:
    mask, table, hook = problem.mask, problem.block_table, problem.hook
    dtype, on_half_cores = problem.query.dtype, tensor_cores and problem.query.itemsize == 2
    key_width, value_width = (
        tiling.width_for(kernel, x.shape[3], on_half_cores) for x in (problem.key, problem.value)
    )
    valueless = kernel in (tiling.FORWARD, tiling.KEY_WEIGHTS) and not problem.value.shape[3]
    stored = problem.key.dtype, dtype if valueless else problem.value.dtype
    return Variant(
        kernel,
        dtype,
        tensor_cores,
        (key_width, value_width),
        None if mask is None else mask.dtype,
        None if table is None else table.dtype,
        problem.dropout is not None,
        None if hook is None else hook.code,
        stored=None if stored == (dtype, dtype) else stored,
        key_scales=problem.key_scale is not None,
        value_scales=problem.value_scale is not None,
        valueless=valueless,
        **options,  # type: ignore[arg-type]
    )


def kernel_of(device: Device, variant: Variant) -> tuple[Kernel, Tiling]:
    tiles = variant.tiling(limits(device).shared_bytes)
    return variant.portable(tiles), tiles
