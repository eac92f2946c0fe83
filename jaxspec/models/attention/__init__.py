"""Attention of a block of tree nodes to the cache, to pending nodes and to one another."""

from jaxspec.models.attention.tree import tree_attention

__all__ = ["tree_attention"]
