"""Paddle's fused transformer layers."""

from framework.nn.layer import Layer
from framework.nn.transformer import FusedFeedForward, FusedMultiHeadAttention

__all__ = ["FusedFeedForward", "FusedMultiHeadAttention", "Layer"]
