"""The inputs and results of attention, which its kernel and its XLA implementation share."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jaxtyping import Array

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.model import Block
from jaxspec.ops.layers.int8_heads import Stored
from jaxspec.ops.layers.parts import Normalisation, Rotation


class WindowRule(Protocol):
    """What attention asks of a layer's `Window`."""

    @property
    def size(self) -> int: ...

    @property
    def sinks(self) -> int: ...

    def reaches(self, query: Array, key: Array) -> Array: ...

    def position(self, slot: Array, length: Array) -> Array: ...


class Nodes(NamedTuple):
    """Keys and values `[B, N, H, D]`, and under a window their positions."""

    keys: Array
    values: Array
    positions: Array | None


@pytree
@dataclass(frozen=True)
class HeadSettings:
    """The settings and weights of a layer's attention, which are the same for all rows.

    Attributes:
        scale: Multiplies the scores.
        query_norm: Of each head, before the rotation.
        key_norm: Likewise.
        logit_cap: Scaled scores become `logit_cap * tanh(score / logit_cap)`.
        sink_logits: `[num_heads]`: a score for each head that takes weight and has no value.
        int8: Whether the nodes' keys and values are rounded as an int8 cache would round them.
    """

    scale: float = field(metadata={"static": True})
    query_norm: Normalisation | None = None
    key_norm: Normalisation | None = None
    logit_cap: float | None = field(default=None, metadata={"static": True})
    sink_logits: Array | None = None
    int8: bool = field(default=False, metadata={"static": True})


@pytree
@dataclass(frozen=True)
class Pages:
    """Where each row's slots lie in a pool.

    Attributes:
        table: `[B, W]`: each row's pages in order, then -1.
        size: The slots of a page.
    """

    table: Array
    size: int = field(metadata={"static": True})


@pytree
@dataclass(frozen=True)
class PackedPages(Pages):
    """For a block whose every row is the next whole page of some sequence.

    One pass can then run several pages of a sequence, though none is in the pool yet: in the table,
    the pool's number of pages plus `b` stands for the keys and values that row `b` is making.
    """


class AttentionInputs(NamedTuple):
    """The inputs that have the batch first. With `pages`, the cache is a pool for all rows."""

    groups: Array  # `[B, N, H, G + 2, D]`: each group's queries, then its key and its value.
    rotation: Rotation | None
    for_sinks: Rotation | Array | None  # The query against sink tokens, or how to rotate it.
    pending: Nodes | None
    keys: Stored  # The cache's, `[B, H, slots, D]`.
    values: Stored
    lengths: Array
    block: Block
    pages: Pages | None = None


class Attended(NamedTuple):
    """The output `[B, N, H * G, D]`, and the nodes' keys and values as a cache would give them."""

    output: Array
    keys: Array
    values: Array
