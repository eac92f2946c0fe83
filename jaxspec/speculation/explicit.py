"""Moved to `trees`."""

from jaxspec.speculation.trees import ExplicitDrafts as ExplicitDrafts
