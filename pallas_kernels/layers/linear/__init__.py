"""A matrix product. `kernel` launches a `pipeline` for each tile, or for many rows `persistent`."""
