"""Counting what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each executable that is compiled inside."""
    seen = []

    def listen(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
