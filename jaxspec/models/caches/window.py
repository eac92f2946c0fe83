"""An attention window with sink tokens, and the ring of slots that stores it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.export import exportable_constant
from jaxspec.core.types import IntLike

Length = TypeVar("Length", int, Array)
WindowSizes: TypeAlias = IntLike | Sequence[IntLike | None] | None
"""How many tokens a query sees: one number, or one for each layer. None means all."""


@exportable_constant
@dataclass(frozen=True)
class Window:
    """A query sees `size` tokens: its sequence's first `sinks`, and the latest up to itself."""

    size: int
    sinks: int = 0

    @property
    def recent(self) -> int:
        """How many of the latest tokens a query sees, itself included."""
        return self.size - self.sinks

    def reaches(self, query: Array, key: Array) -> Array:
        """Whether the window at position `query` holds the position `key`, which is no later."""
        return (key < self.sinks) | (key > query - self.recent)

    def slot(self, position: Array) -> Array:
        """The slot that stores `position`. Sinks keep theirs; the other slots form a ring."""
        in_ring = self.sinks + (position - self.sinks) % self.recent
        return jnp.where(position < self.sinks, position, in_ring)

    def position(self, slot: Array, length: Array) -> Array:
        """The position that a filled `slot` holds once `length` tokens are committed."""
        laps = (length - 1 - slot) // self.recent
        return jnp.where(slot < self.sinks, slot, slot + laps * self.recent)

    def passed_pages(self, length: Length, page_size: int) -> tuple[int, Length]:
        """The start and the stop of the range of pages that a row of `length` no longer needs.

        It changes only when a page fills, and is empty while the stop is not above the start.
        """
        return -(-self.sinks // page_size), length // page_size + -self.recent // page_size


def as_windows(window: WindowSizes, sinks: IntLike, num_layers: int) -> tuple[Window | None, ...]:
    """Each layer's window, from None, one size, or a size or None for each layer."""
    sizes = list(window) if isinstance(window, Sequence) else [window] * num_layers
    if len(sizes) != num_layers:
        raise ValueError(
            f"window must be one size or one for each of the {num_layers} layers; got {window!r}"
        )
    sizes = [None if size is None else static_int("window", size, 1, 2**30) for size in sizes]
    sinks = static_int("sinks", sinks, 0)
    smallest = min(filter(None, sizes), default=None)
    if sinks and (smallest is None or sinks >= smallest):
        raise ValueError(
            f"sinks must be fewer than window, which counts them; got {sinks} and {smallest}"
        )
    return tuple(None if size is None else Window(size, sinks) for size in sizes)
