"""Moved to `trees`."""

from jaxspec.speculation.trees import format_tree as format_tree
