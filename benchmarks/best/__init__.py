"""Races against the fastest CPU kernels, each of which runs in a process of its own."""
