"""The operations on rows of logits: filtering, drawing and verifying."""
