"""A Gated DeltaNet layer between its two products: the convolution, the recurrence and the norm.

A key head has `G` value heads, and a block takes one of those. The arrays are matrices with a row
for each key head of each node, `[B * N * H, ...]`, or for each value head, `[B * N * H * G, ...]`.
"""
