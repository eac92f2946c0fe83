"""Differentiable log-probs of given tokens."""
