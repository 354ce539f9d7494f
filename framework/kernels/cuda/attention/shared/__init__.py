"""What the portable and the Hopper kernels share."""
