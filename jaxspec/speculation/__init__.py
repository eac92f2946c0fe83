"""Verifiers, which decide how much of a draft to keep, and tools for draft trees."""
