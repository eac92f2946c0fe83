"""Prefill, the round, the loops over it, and beam search."""
