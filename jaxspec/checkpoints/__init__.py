"""Reads and writes models, heads and drafting networks as files."""
