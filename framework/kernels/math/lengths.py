"""`blha_get_max_len`, which is too small for a kernel."""

from framework.base.devices import device_of
from framework.base.dtypes import Tensor


def longest(
    seq_lens_encoder: Tensor, seq_lens_decoder: Tensor, batch_size: Tensor, *outputs: Tensor
) -> None:
    xp = device_of(seq_lens_encoder).xp
    for lengths, most in zip((seq_lens_encoder, seq_lens_decoder), outputs, strict=True):
        lengths = xp.asarray(lengths[: len(batch_size)])
        most[...] = xp.maximum(lengths.max(), 0) if lengths.size else 0
