"""`masked_multihead_attention`: one new token for each sequence of a dense cache."""

from typing import NamedTuple

import numpy as np

from framework.base.devices import CPU, device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.hooks import BadInputError
from framework.base.view import Slot, View
from framework.kernels.lowering import decoding
from framework.kernels.lowering.beams import following, refuse_bad_beams
from framework.kernels.lowering.cached_attention import CachedAttention, Stages
from framework.kernels.lowering.decoding import Output, by_head, columns_of, corner
from framework.kernels.lowering.indices import extremes, on_host
from framework.kernels.lowering.problem import Rows
from framework.kernels.lowering.rotation import Angles
from framework.kernels.program import Builder, store


def _refuse_far_slots(lengths: np.ndarray | None, slots: int, columns: int) -> None:
    if lengths is None and not 0 < columns <= slots:
        raise BadInputError(
            f"src_mask must have a column for each cached token and the new one, so from 1 to "
            f"{slots}, the length of cache_kv; got {columns}"
        )
    if (
        lengths is not None
        and lengths.size
        and (most := extremes(lengths)[1]) >= min(slots, columns)
    ):
        limit = "the length of cache_kv" if slots <= columns else "the columns of src_mask"
        raise BadInputError(
            f"sequence_lengths must be below {min(slots, columns)} ({limit}), got {most}"
        )


def _refuse_bad_beams(offsets: np.ndarray, lengths: np.ndarray | None, columns: int) -> None:
    refuse_bad_beams(offsets, columns - 1 if lengths is None else lengths, "beam_cache_offset")


def _keys_before_and_after(lengths: Tensor, columns: int) -> Tensor:
    """A sequence that is skipped ends up with none."""
    xp = device_of(lengths).xp
    counts = xp.empty((2, len(lengths)), INT64)
    counts[0] = lengths
    xp.maximum(counts[0] + 1, 0, out=counts[1])
    if xp is not np:  # where nothing has been checked, and a negative count gives NaN
        counts[1] = xp.where(counts[1] > columns, -1, counts[1])
    return counts


class MaskedStep(NamedTuple):
    attention: CachedAttention
    cache: View  # [2, B, slots, Hk, D]
    beam_offsets: View | None
    output: Output

    def run(self, stages: Stages) -> None:
        query = self.attention.write(stages)
        if not self.attention.out.size:
            return
        attention = following(stages.program, self.attention, self.cache, self.beam_offsets)
        stages.attend(attention.problem(query))
        self.output.finish(stages)


def _slots_in_use(
    program: Builder, lengths: View | None, mask: View | None, cache: View, beams: View | None
) -> tuple[int | Slot | View, Rows]:
    """Checks the indices, and gives each sequence's keys before the step and after it."""
    (batch, slots), columns = cache.shape[1:3], columns_of(mask)
    longest = slots if mask is None else min(slots, mask.shape[3])
    ceiling = None if lengths is None else lengths.memory.ceiling
    if on_host(lengths):
        if ceiling is None or ceiling >= longest or isinstance(columns, Slot):
            program.check(_refuse_far_slots, lengths, slots, columns)
        if beams is not None and beams.device is CPU:
            program.check(_refuse_bad_beams, beams, lengths, columns)
    if lengths is None:
        program.call(store, counts := program.empty((batch,), INT64), columns)
        past = columns.shifted(-1) if isinstance(columns, Slot) else columns - 1
        return past, Rows(counts, longest)
    counts = program.derive((2, batch), INT64, _keys_before_and_after, lengths, columns)
    counts = program.on_device(counts)
    return counts[0], Rows(counts[1], longest if ceiling is None else min(longest, ceiling + 1))


def step(
    program: Builder,
    x: View,
    cache_kv: View,
    bias: View | None,
    src_mask: View | None,
    sequence_lengths: View | None,
    rotary_tensor: View | None,
    beam_cache_offset: View | None,
    qkv_out_scale: View | None,
    out_shift: View | None,
    out_smooth: View | None,
    rotary_emb_dims: int,
    use_neox_rotary_style: bool,
    out_scale: float,
    quant_round_type: int,
    quant_max_bound: float,
    quant_min_bound: float,
    out: View,
    cache_kv_out: View,
    beam_cache_offset_out: View | None,
) -> MaskedStep:
    batch, (key_heads, _, size) = x.shape[0], cache_kv.shape[2:]
    program.keep_apart(x, cache_kv)
    cache = cache_kv[:, :batch].swapaxes(2, 3)
    lengths = sequence_lengths and decoding.per_sequence(sequence_lengths, batch)
    past, keys = _slots_in_use(program, lengths, src_mask, cache, beam_cache_offset)
    if beam_cache_offset is not None and beam_cache_offset_out is not None:
        program.copy(beam_cache_offset_out, beam_cache_offset)
    angles = None
    if rotary_emb_dims and rotary_tensor is not None:
        tables = rotary_tensor.reshape(2, rotary_tensor.shape[1], 1, size)
        distance = size // (2 * rotary_emb_dims) if use_neox_rotary_style else 1
        angles = Angles(size, distance, tables[0], tables[1], from_zero=True)
    out = decoding.packed_heads(out, 0, size)[:, None]
    quantising = quant_round_type, quant_max_bound, quant_min_bound
    output = Output.of(program, out, cache.dtype, out_shift, out_smooth, out_scale, quantising)
    attention = CachedAttention(
        qkv=decoding.packed_heads(x, key_heads, size)[:, None],
        key_cache=cache[0],
        value_cache=cache[1],
        out=output.context,
        keys=keys,
        past=past,
        bias=by_head(program, bias, size),
        angles=angles,
        mask=corner(src_mask, batch, 1, keys.longest),
        qkv_scale=by_head(program, qkv_out_scale, size),
    )
    return MaskedStep(attention, cache, beam_cache_offset_out, output)
