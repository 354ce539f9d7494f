"""Attention across the processes of a `torch.distributed` group."""

from framework.distributed.groups import register_ring
from framework.distributed.ring import ring_attention
from framework.distributed.sharding import gather_sequence, shard_sequence

__all__ = ["gather_sequence", "register_ring", "ring_attention", "shard_sequence"]
