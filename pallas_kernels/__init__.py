"""Mosaic GPU kernels for sampling and verification: arrays in, arrays out. Not a public API."""
