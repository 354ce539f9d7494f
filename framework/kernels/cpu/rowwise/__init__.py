"""CPU ops that go row by row: the fused step, merges and cache writes."""
