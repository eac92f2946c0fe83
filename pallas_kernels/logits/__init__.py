"""The kernels that filter, draw from and verify rows of logits."""
