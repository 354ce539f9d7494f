"""The sequences of `block_multihead_attention`: which hold prompts, and which decode a token."""

from typing import NamedTuple

import numpy as np

from framework.base.devices import device_of
from framework.base.dtypes import INT64, Tensor
from framework.base.hooks import BadInputError
from framework.base.view import Slot, View
from framework.kernels.lowering.indices import has_only_pages, on_host, refuse_bad_pages
from framework.kernels.program import Builder


class Limits(NamedTuple):
    """What sequences must fit in. Those of keys count the pre-cache."""

    tokens: int
    slots: int  # of a row of the block table
    mask_rows: int
    mask_columns: int
    prompt_positions: int  # that have angles
    step_positions: int
    step_mask_columns: int | Slot


def _complaint(encoder: int, decoder: int, count: int, pre: int, limits: Limits) -> str | None:
    if min(encoder, decoder, count) < 0:
        return "no length may be negative"
    if not count or not (encoder or decoder):
        return None
    if decoder and count != 1:
        return "a sequence that decodes takes one token"
    if not decoder and count != encoder:
        return "a prompt's two lengths must be equal"
    keys = pre + decoder + count
    if keys > limits.slots:
        return f"its {keys} keys do not fit in the {limits.slots} slots of a row of block_tables"
    if decoder + count > (rows := limits.step_positions if decoder else limits.prompt_positions):
        return f"rope_emb has only {rows} positions"
    if decoder and keys > limits.step_mask_columns:  # type: ignore[operator]
        return f"it has {keys} keys, but tgt_mask has {limits.step_mask_columns} columns"
    if not decoder and (count > limits.mask_rows or keys > limits.mask_columns):
        return f"its scores are {count} by {keys}, which mask does not span"
    return None


def _refuse_bad_lengths(
    encoder: np.ndarray,
    decoder: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    pre: int,
    *sizes: int,
) -> None:
    limits, ends = Limits(*sizes), bounds.tolist()
    for b, lengths in enumerate(
        zip(encoder.tolist(), decoder.tolist(), counts.tolist(), strict=True)
    ):
        complaint = _complaint(*lengths, pre, limits)
        if (
            not complaint
            and not 0 <= ends[b] == ends[b + 1] - lengths[2] <= limits.tokens - lengths[2]
        ):
            complaint = f"cu_seqlens_q gives it rows {ends[b]} to {ends[b + 1]} of {limits.tokens}"
        if complaint:
            raise BadInputError(
                "sequence {} has seq_lens_encoder {}, seq_lens_decoder {} and seq_lens_this_time "
                "{}: {}".format(b, *lengths, complaint)
            )


def _refuse_bad_blocks(
    table: np.ndarray,
    encoder: np.ndarray,
    decoder: np.ndarray,
    counts: np.ndarray,
    pre: int,
    *pool: int,
) -> None:
    if not has_only_pages(table, pool[0]):
        is_busy = (counts > 0) & ((encoder > 0) | (decoder > 0))
        keys = (decoder.astype(INT64) + counts.astype(INT64) + pre) * is_busy
        refuse_bad_pages(table, keys, pool, name="block_tables")


def _rows(*arrays: Tensor) -> Tensor:
    return device_of(arrays[0]).xp.concatenate(arrays).reshape(len(arrays), len(arrays[0]))


def _prompts(encoder: Tensor, decoder: Tensor, counts: Tensor, starts: Tensor, pre: int) -> Tensor:
    counts, starts = counts.astype(INT64) * ((encoder > 0) & (decoder == 0)), starts.astype(INT64)
    pre_counts = (counts > 0) * pre
    key_starts = starts + device_of(starts).xp.arange(len(starts)) * pre
    return _rows(starts, counts, pre_counts, key_starts, counts + pre_counts)


def _steps(decoder: Tensor, counts: Tensor, starts: Tensor, pre: int, columns: int) -> Tensor:
    past, counts = decoder.astype(INT64), counts * (decoder != 0)
    keys, xp = (past + (pre + 1)) * (counts > 0), device_of(past).xp
    if xp is not np:  # where nothing has been checked, and a negative length gives NaN
        keys = xp.where((keys > columns) | (past < 0), -1, keys)
    return _rows(starts, counts, past, keys)


class Prompts(NamedTuple):
    """Each array has an entry for every sequence, and counts are 0 for the other sequences."""

    starts: View
    counts: View
    pre_counts: View
    key_starts: View  # if each sequence's keys were packed after room for its pre-cache
    key_counts: View
    longest: int


class Steps(NamedTuple):
    """Likewise."""

    starts: View
    counts: View
    past: View
    key_counts: View
    most_past: int


class Batch(NamedTuple):
    """The op's indices, each cut to the batch."""

    encoder: View
    decoder: View
    counts: View
    bounds: View
    pre: int  # the pre-cache's length
    limits: Limits

    def check(self, program: Builder, table: View, pool: View) -> None:
        if on_host(*self[:4]):
            program.check(_refuse_bad_lengths, *self[:5], *self.limits)
        if on_host(table, *self[:3]):
            program.check(_refuse_bad_blocks, table, *self[:3], self.pre, *pool.shape[:2])

    def _together(self, program: Builder, *arrays: View) -> list[View]:
        return [x if on_host(*self[:4]) else program.on_device(x) for x in arrays]

    def prompts(self, program: Builder, hint: View | None) -> Prompts | None:
        """None if there are known to be none."""
        longest = min(_bound(self.encoder, hint, self.limits.tokens), self.limits.mask_rows)
        if not longest or not self.counts.size:
            return None
        given = self._together(program, *self[:3], self.bounds[:-1])
        found = program.derive((5, self.counts.size), INT64, _prompts, *given, self.pre)
        found = program.on_device(found)
        return Prompts(found[0], found[1], found[2], found[3], found[4], longest)

    def steps(self, program: Builder, hint: View | None) -> Steps | None:
        """Likewise."""
        most_past = _bound(self.decoder, hint, self.limits.slots)
        if not most_past or not self.counts.size or not self.limits.tokens:
            return None
        given = self._together(program, self.decoder, self.counts, self.bounds[:-1])
        sizes = self.pre, self.limits.step_mask_columns
        found = program.derive((4, self.counts.size), INT64, _steps, *given, *sizes)
        found = program.on_device(found)
        return Steps(found[0], found[1], found[2], found[3], most_past)


def _bound(lengths: View, hint: View | None, most: int) -> int:
    """On some lengths. The caller's own maximum counts only if they are on a GPU."""
    ceiling = (lengths if hint is None or on_host(lengths) else hint).memory.ceiling
    return most if ceiling is None else min(ceiling, most)
