"""Exact sampling and speculative decoding for JAX. What is not exported here is private."""
