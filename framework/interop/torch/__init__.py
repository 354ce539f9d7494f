"""PyTorch tensors: views, autograd and `torch.compile`."""

# First, because its import loads this package's modules, and none of them may be half loaded then.
import torch  # noqa: F401
