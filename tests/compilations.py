"""Counts what XLA is asked to compile."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each function compiled, or fetched from the disk's cache."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
