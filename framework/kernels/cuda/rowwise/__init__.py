"""GPU ops that go row by row: the fused step and cache writes."""
