"""Checks for your own code: that it follows jaxspec's protocols, and is exact."""

from jaxspec.testing.exactness import check_exactness
from jaxspec.testing.model import check_model

__all__ = ["check_exactness", "check_model"]
