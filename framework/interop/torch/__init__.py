"""PyTorch tensors: views, autograd and `torch.compile`."""
