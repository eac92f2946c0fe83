"""Helpers for pytrees, meshes and `jit` that know nothing of decoding."""
