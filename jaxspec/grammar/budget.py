"""Bounds the work of building one constraint.

Each automaton has a limit of its own, but a short schema can combine its keywords into very many.
"""

import contextlib
import gc
from collections.abc import Iterator
from contextvars import ContextVar

from jaxspec.grammar.regex import TooLargeError

MAX_WORK = 2**26
"""In steps, each about as costly as finding one move of an automaton. What is cached is free."""

_spent: ContextVar[int | None] = ContextVar("spent", default=None)


@contextlib.contextmanager
def building(name: str) -> Iterator[None]:
    """Bounds the work and the recursion in building the constraint of the argument `name`."""
    # A build makes millions of small objects that stay alive. Searching them for garbage again and
    # again would take a third of its time.
    token, collects = _spent.set(0), gc.isenabled()
    if collects:
        gc.disable()
    try:
        yield
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
    finally:
        _spent.reset(token)
        if collects:
            gc.enable()


def spend(steps: int) -> None:
    """Counts work towards the constraint that is being built. Raises once it is too much."""
    if (spent := _spent.get()) is not None:
        _spent.set(spent + steps)
        if spent + steps > MAX_WORK:
            raise TooLargeError(f"{MAX_WORK} steps to build")
