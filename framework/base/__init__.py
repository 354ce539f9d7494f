"""Dtypes, devices, views and the registry's records. Everything else builds on these."""
