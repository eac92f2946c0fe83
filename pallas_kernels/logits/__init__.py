"""The kernels that filter, draw from and verify rows of logits.

A row is cut into chunks of 128 tokens. `summary` reads it once, for each chunk's maximum and mass,
and the other kernels read again only the chunks that they need. A token's weight is its probability
before normalising, and a mass is a sum of weights. The `details` are the extra results that
log-probs need.
"""
