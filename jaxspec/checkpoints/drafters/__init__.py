"""Reads the drafters that others publish."""
