"""Moved to `verifiers`."""

from jaxspec.speculation.verifiers import verify_match as verify_match
