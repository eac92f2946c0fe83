"""The one pass over whole sequences, which `model(tokens)`, `score` and the trainers share.

Nothing of it is committed, and each row is known to be a single sequence. So it needs no room in
a key-value cache, and recurrent layers run a chunk at a time.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import DeltaChain, Model, ModelOutput, causal_block
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.models.adapters.black_box import BlackBox
from jaxspec.models.caches.kv_cache import KVCache


def whole_pass(model: Model, tokens: AnyArray, layers: tuple[int, ...] = ()) -> ModelOutput:
    """The hidden states after each of `[B, T]` tokens, and those of `layers`. Differentiable."""
    if isinstance(model, BlackBox) and not layers:  # A wrapper's `forward` has no gradient.
        return ModelOutput(model._full_pass(jnp.asarray(tokens)), None)
    block = DeltaChain(**vars(causal_block(tokens)))
    return model.forward(_cache_without_slots(model, tokens.shape), block, layers=layers)


def real_logits(model: Model, hidden: Array) -> Array:
    """The float32 logits of the model's ids, without the columns that pad its head."""
    return model.head(hidden)[..., : model.vocab_size].astype(jnp.float32)


@functools.partial(jit, static_argnames="shape", inline=True)
def _cache_without_slots(model: Model, shape: tuple[int, ...]) -> PyTree:
    """The model's empty cache, with no slots in any `KVCache`.

    Attention to empty slots would be wasted, and has no reverse derivative. Under `jit`, the slots
    are never allocated.
    """

    def is_kv_cache(node: object) -> bool:
        return isinstance(node, KVCache)

    def without_slots(node: PyTree) -> PyTree:
        if not is_kv_cache(node):
            return node
        keys, values = jax.tree.map(lambda leaf: leaf[:, :, :0], (node.keys, node.values))
        return replace(node, keys=keys, values=values)

    return jax.tree.map(without_slots, model.init_cache(*shape), is_leaf=is_kv_cache)
