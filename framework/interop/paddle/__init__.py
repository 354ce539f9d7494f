"""Paddle tensors and static graphs, and Paddle as a host of `accelerate`."""
