"""Wrappers that make a model of a user's own functions."""
