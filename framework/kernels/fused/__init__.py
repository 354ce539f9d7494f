"""The fused transformer blocks, written once over the tools that each backend supplies."""
