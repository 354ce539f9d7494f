"""Each op as a problem record, which every backend understands."""
