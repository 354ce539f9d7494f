"""The way of a call: its arguments, its backend, its program, and its gradients."""
