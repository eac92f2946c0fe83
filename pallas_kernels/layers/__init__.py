"""A transformer's kernels. A position's results have the same bits in any call that computes it."""
