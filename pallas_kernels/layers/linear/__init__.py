"""The kernels of a matrix product: `kernel` for any rows, and `persistent` for many."""
