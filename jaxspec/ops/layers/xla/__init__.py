"""A layer's operations in plain JAX, for any device."""
