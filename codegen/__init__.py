"""Turns an op spec into a Python API, a kernel registry and a reference page."""
