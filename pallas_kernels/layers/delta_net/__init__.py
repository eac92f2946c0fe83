"""A Gated DeltaNet layer between its two products: the convolution, the recurrence and the norm.

The arrays have a row for each key head of each node, `[B * N * H, ...]`. A key head has `G` value
heads, whose columns lie side by side.
"""
