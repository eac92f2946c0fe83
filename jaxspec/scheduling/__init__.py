"""Requests, slots and pages: the host-side layer that keeps a batch full."""
