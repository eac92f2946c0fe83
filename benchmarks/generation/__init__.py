"""Whole generation: `large_model` and `byte_level` need a GPU, and `cpu` does not."""
