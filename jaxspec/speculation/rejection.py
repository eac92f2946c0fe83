"""Moved to `verifiers`."""

from jaxspec.speculation.verifiers import verify_rejection as verify_rejection
