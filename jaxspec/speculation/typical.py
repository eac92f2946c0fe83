"""Moved to `verifiers`."""

from jaxspec.speculation.verifiers import verify_typical as verify_typical
