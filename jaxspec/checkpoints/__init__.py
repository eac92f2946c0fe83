"""Reads and writes models and heads as files."""
