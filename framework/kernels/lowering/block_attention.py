"""`block_multihead_attention`: prompts attend to themselves, and later tokens to the cache."""

from typing import NamedTuple

from framework.base.devices import CPU
from framework.base.dtypes import INT64
from framework.base.hooks import BadInputError
from framework.base.numbers import ceil_div
from framework.base.view import View
from framework.infermeta.checks import MAX_LENGTH
from framework.infermeta.decoding import working_dtype
from framework.kernels.lowering import decoding
from framework.kernels.lowering.block_batch import Batch, Limits, Prompts, Steps
from framework.kernels.lowering.byte_caches import Scales
from framework.kernels.lowering.cached_attention import CachedAttention, Stages, split_heads
from framework.kernels.lowering.decoding import Output, by_head, columns_of, corner, per_sequence
from framework.kernels.lowering.problem import Problem, Rows
from framework.kernels.lowering.rotation import Angles, Part, Rotation, Rounding
from framework.kernels.program import Builder

Pair = tuple[View, View]  # keys and values


def _stored(sources: Pair, caches: Pair, gains: tuple[View | None, ...]) -> tuple[Part, ...]:
    triples = zip(sources, caches, gains, strict=True)
    return tuple(Part(source, cache, is_cache=True, gain=gain) for source, cache, gain in triples)


class BlockAttention(NamedTuple):
    prepared: Part  # from the op's input to `[1, T, H + 2 Hk, D]` with its scale and bias applied
    caches: Pair  # [pages, page size, Hk, D]
    scales: tuple[Scales, ...]  # none, unless the caches have 8 bits
    rounding: Rounding | None
    table: View
    pre_caches: Pair | None  # [B, P, Hk, D]
    angles: Angles | None
    prompts: Prompts | None
    mask: View | None
    steps: Steps | None
    step_mask: View | None
    output: Output

    @property
    def _pre(self) -> int:
        return 0 if self.pre_caches is None else self.pre_caches[0].shape[1]

    def _gains(self, program: Builder) -> tuple[View | None, ...]:
        return tuple(scales.gain(program) for scales in self.scales) or (None, None)

    def _after_pre_caches(self, stages: Stages, fresh: Pair, prompts: Prompts) -> Pair:
        """A packed copy, which is written as a cache of one page."""
        program, (_, tokens, *head), batch = stages.program, fresh[0].shape, prompts.counts.size
        assert self.pre_caches is not None
        joined = program.empty((2, 1, tokens + batch * self._pre, *head), fresh[0].dtype)
        pair, table = (joined[0], joined[1]), program.zeros((batch, 1), INT64)
        for sources, rows, first in (
            (self.pre_caches, Rows(prompts.pre_counts, self._pre), 0),
            (fresh, Rows(prompts.counts, prompts.longest, prompts.starts), self._pre),
        ):
            parts = _stored(sources, pair, (None, None))
            stages.rotate(Rotation(parts, None, prompts.key_starts, rows, table, first))
        return pair

    def _prefill(self, stages: Stages, prompts: Prompts) -> None:
        program, out = stages.program, self.output.context
        query, key, value = split_heads(self.prepared.target, self.caches[0].shape[2])
        queries = Rows(prompts.counts, prompts.longest, prompts.starts)
        longest = min(prompts.longest + self._pre, self.mask.shape[3] if self.mask else MAX_LENGTH)
        keys, seen = Rows(prompts.key_counts, longest, prompts.key_starts), (key, value)
        if self.angles is not None:
            in_place = Part(query, query), Part(key, key)
            stages.rotate(Rotation(in_place, self.angles._replace(base=None), rows=queries))
        if self.pre_caches is not None:
            seen = self._after_pre_caches(stages, seen, prompts)
        if self.rounding is not None:
            for scales, rows in zip(self.scales, seen, strict=True):
                scales.measure(program, rows[0], keys, self.rounding.high)
        parts = _stored(seen, self.caches, self._gains(program))
        stages.rotate(Rotation(parts, rows=keys, block_table=self.table, rounding=self.rounding))
        if out.size:
            problem = Problem(query, *seen, out, query.shape[3] ** -0.5, queries=queries, keys=keys)
            problem.mask = corner(self.mask, keys.lengths.size, queries.longest, longest)
            problem.right = 0 if self.mask is None and self.pre_caches is None else None
            stages.attend(problem)

    def _decode(self, stages: Stages, steps: Steps) -> None:
        program, mask, pool = stages.program, self.step_mask, self.caches[0]
        longest = min(steps.most_past + self._pre + 1, self.table.shape[1] * pool.shape[1])
        longest = longest if mask is None else min(longest, mask.shape[3])
        table = self.table[:, : ceil_div(longest, pool.shape[1] or 1)]
        if program.device is CPU:  # or both kernels would convert it
            table = program.dense(table, INT64)
        row_scales = (x.of_rows(program, pool, table, steps.key_counts) for x in self.scales)
        attention = CachedAttention(
            self.prepared.target,
            *self.caches,
            out=self.output.context,
            keys=Rows(steps.key_counts, longest),
            past=steps.past,
            queries=Rows(steps.counts, 1, steps.starts),
            angles=self.angles,
            mask=corner(mask, steps.counts.size, 1, longest),
            block_table=table,
            first_slot=self._pre,
            gains=self._gains(program),
            rounding=self.rounding,
            row_scales=tuple(row_scales) or (None, None),
        )
        attention.run(stages)

    def run(self, stages: Stages) -> None:
        if self.prepared.scale is not None or self.prepared.bias is not None:
            stages.rotate(Rotation((self.prepared,)))
        if self.prompts is not None:
            self._prefill(stages, self.prompts)
        if self.steps is not None:
            self._decode(stages, self.steps)
        self.output.finish(stages)


def _angles(
    tables: View | None, batch: int, size: int, halves: bool, theta: float
) -> Angles | None:
    """As in Paddle, only neighbours can decode by `theta` once the tables end."""
    if tables is None:
        return None
    cos, sin = tables[0, :batch, :, 0], tables[1, :batch, :, 0]
    return Angles(size, size // 2, cos, sin) if halves else Angles(size, 1, cos, sin, theta)


def _scales(
    program: Builder, batch: int, is_dynamic: bool, **given: View | None
) -> tuple[Scales, ...]:
    """`given` has the quant scales of keys and of values, and then their dequant scales."""
    views = [view[:batch] if is_dynamic else view for view in given.values() if view is not None]
    for name, view in given.items():
        if is_dynamic and view is not None:
            if view.device != program.device:
                raise BadInputError(f"{name} is written, so it must be on {program.device}")
            program.will_fill(view)
    return tuple(Scales(*pair) for pair in zip(views[:2], views[2:], strict=True))


def block(
    program: Builder,
    qkv: View,
    key_cache: View,
    value_cache: View,
    seq_lens_encoder: View,
    seq_lens_decoder: View,
    seq_lens_this_time: View,
    cu_seqlens_q: View,
    block_tables: View,
    pre_key_cache: View | None,
    pre_value_cache: View | None,
    cache_k_quant_scales: View | None,
    cache_v_quant_scales: View | None,
    cache_k_dequant_scales: View | None,
    cache_v_dequant_scales: View | None,
    qkv_out_scale: View | None,
    qkv_bias: View | None,
    out_shift: View | None,
    out_smooth: View | None,
    max_enc_len_this_time: View | None,
    max_dec_len_this_time: View | None,
    rope_emb: View | None,
    mask: View | None,
    tgt_mask: View | None,
    use_neox_style: bool,
    use_dynamic_cachekv_quant: bool,
    quant_round_type: int,
    quant_max_bound: float,
    quant_min_bound: float,
    out_scale: float,
    compute_dtype: str,
    rope_theta: float,
    out: View,
    *written: View,
) -> BlockAttention:
    (_, key_heads, page_size, size), count = key_cache.shape, seq_lens_this_time.shape[0]
    caches, table = (key_cache.swapaxes(1, 2), value_cache.swapaxes(1, 2)), block_tables[:count]
    pre_caches = None
    if pre_key_cache is not None and pre_value_cache is not None:
        pre_caches = pre_key_cache[:count].swapaxes(1, 2), pre_value_cache[:count].swapaxes(1, 2)
    positions = MAX_LENGTH if rope_emb is None else rope_emb.shape[2]
    limits = Limits(
        tokens=qkv.shape[0],
        slots=table.shape[1] * page_size,
        mask_rows=MAX_LENGTH if mask is None or mask.shape[2] == 1 else mask.shape[2],
        mask_columns=MAX_LENGTH if mask is None else mask.shape[3],
        prompt_positions=positions,
        step_positions=positions if use_neox_style else MAX_LENGTH,
        step_mask_columns=columns_of(tgt_mask),
    )
    batch = Batch(
        encoder=per_sequence(seq_lens_encoder, count),
        decoder=per_sequence(seq_lens_decoder, count),
        counts=per_sequence(seq_lens_this_time, count),
        bounds=per_sequence(cu_seqlens_q, count + 1),
        pre=0 if pre_caches is None else pre_caches[0].shape[1],
        limits=limits,
    )
    batch.check(program, table, caches[0])

    dtype = working_dtype(qkv.dtype, key_cache.dtype, compute_dtype)
    heads = decoding.packed_heads(qkv, key_heads, size)[None]
    target = heads if heads.dtype == dtype else program.empty(heads.shape, dtype)
    bias, scale = by_head(program, qkv_bias, size), by_head(program, qkv_out_scale, size)
    scales = _scales(
        *(program, count, use_dynamic_cachekv_quant),
        cache_k_quant_scales=cache_k_quant_scales,
        cache_v_quant_scales=cache_v_quant_scales,
        cache_k_dequant_scales=cache_k_dequant_scales,
        cache_v_dequant_scales=cache_v_dequant_scales,
    )
    out = decoding.packed_heads(out, 0, size)[None]
    quantising = quant_round_type, quant_max_bound, quant_min_bound
    return BlockAttention(
        prepared=Part(heads, target, bias, scale=scale),
        caches=caches,
        scales=scales,
        rounding=decoding.rounding(*quantising) if scales else None,
        table=table,
        pre_caches=pre_caches,
        angles=_angles(rope_emb, count, size, use_neox_style, rope_theta),
        prompts=batch.prompts(program, max_enc_len_this_time),
        mask=mask,
        steps=batch.steps(program, max_dec_len_this_time),
        step_mask=tgt_mask,
        output=Output.of(program, out, dtype, out_shift, out_smooth, out_scale, quantising),
    )
