"""A target and a draft so small that a check can afford many thousands of sequences."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block, ModelOutput

_VOCAB, _WIDTH, _CHECKSUMS = 8, 16, 61


@pytree
@dataclass(frozen=True)
class ChecksumModel:
    """Its hidden state depends on the last token, and on a checksum of every token and position.

    So a lookup can guess it fairly well, and yet a wrong node in the cache changes what follows.
    """

    by_token: Array
    by_checksum: Array
    output: Array

    vocab_size = _VOCAB
    context_length = None
    eos = ()

    def init_cache(self, batch_size: int, capacity: int) -> Array:
        return jnp.zeros(batch_size, jnp.int32)

    def forward(
        self,
        cache: Array,
        block: Block,
        pending: Array | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        own = (block.positions + 1) * (block.tokens + 1) % _CHECKSUMS
        terms = own if pending is None else jnp.hstack([pending, own])
        checksums = cache[:, None] + jnp.sum(block.mask * terms[:, None], axis=-1)
        hidden = self.embed(block.tokens) + self.by_checksum[checksums % _CHECKSUMS]
        return ModelOutput(hidden, own, (hidden,) * len(layers))

    def commit(self, cache: Array, pending: Array, nodes: Array, count: Array) -> Array:
        committed = jnp.arange(nodes.shape[1]) < count[:, None]
        return cache + jnp.sum(gather(pending, nodes) * committed, axis=1, dtype=cache.dtype)

    def embed(self, tokens: Array) -> Array:
        return self.by_token[tokens]

    def head(self, hidden: Array) -> Array:
        return hidden @ self.output


def tiny_pair() -> tuple[ChecksumModel, ChecksumModel]:
    """A target, and a draft that is wrong often enough for redraws to matter."""
    random = np.random.default_rng(0)

    def weights(*shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(random.normal(0, scale, shape).astype(np.float32))

    target = ChecksumModel(
        by_token=weights(_VOCAB, _WIDTH),
        by_checksum=weights(_CHECKSUMS, _WIDTH),
        output=weights(_WIDTH, _VOCAB, scale=_WIDTH**-0.5),
    )
    return target, replace(target, by_checksum=weights(_CHECKSUMS, _WIDTH))
