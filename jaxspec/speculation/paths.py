"""Moved to `trees`."""

from jaxspec.speculation.trees import compact_cache as compact_cache
from jaxspec.speculation.trees import leaf_paths as leaf_paths
