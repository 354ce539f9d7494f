"""Attention over a CSR pattern on the CPU."""
