from framework.kernels.math.attention import backward, forward

__all__ = ["backward", "forward"]
