"""Moved to `verifiers`."""

from jaxspec.speculation.verifiers import verify_block as verify_block
