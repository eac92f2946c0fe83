"""Moved to `trees`."""

from jaxspec.speculation.trees import MergedTree as MergedTree
from jaxspec.speculation.trees import merge_paths as merge_paths
from jaxspec.speculation.trees import merge_prefixes as merge_prefixes
