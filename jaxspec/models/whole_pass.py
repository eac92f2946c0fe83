"""The one pass over whole sequences, which `model(tokens)`, `score` and the trainers share.

Nothing of it is committed, and each row is known to be a single sequence. So it needs no room in
a key-value cache, and recurrent layers run a chunk at a time. A `Transformer` also packs its rows
and recomputes its layers, so that a gradient's memory is linear in the tokens.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary_alike
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import DeltaChain, Model, ModelOutput, causal_block
from jaxspec.core.packing import Groups, Packing, num_streams
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.models.adapters.black_box import BlackBox
from jaxspec.models.caches.kv_cache import KVCache

_FEW_TOKENS, _FEW_SCORES, _FEW_PRODUCTS = 512, 2**20, 2**33


def whole_pass(
    model: Model,
    tokens: AnyArray,
    layers: tuple[int, ...] = (),
    *,
    lengths: Array | None = None,
    groups: Groups | None = None,
) -> ModelOutput:
    """The hidden states after each of `[B, T]` tokens, and those of `layers`. Differentiable.

    Args:
        lengths: Where each row's padding begins. The states there may be anything.
        groups: Bounds the memory for rows that share prefixes. Rows that break it come out NaN.
    """
    if isinstance(model, BlackBox) and not layers:  # A wrapper's `forward` has no gradient.
        return ModelOutput(model._full_pass(jnp.asarray(tokens)), None)
    if _can_pack(model) and not _is_small(model, tokens):
        groups = groups or Groups(1, tokens.shape[1])
        return _packed_pass(model, jnp.asarray(tokens), lengths, groups, layers)
    block = DeltaChain(**vars(causal_block(tokens)))
    return model.forward(_cache_without_slots(model, tokens.shape), block, layers=layers)


def _can_pack(model: Model) -> bool:
    """Whether its `forward` is `Transformer`'s own, which a packed pass may stand in for."""
    owner = next((cls for cls in type(model).__mro__ if "forward" in vars(cls)), object)
    return owner.__module__.startswith("jaxspec.") and "_run_layers" in vars(owner)


def _is_small(model: Model, tokens: AnyArray) -> bool:
    """Whether a plain pass needs little memory and time anyway. It compiles three times as fast."""
    products = tokens.size * sum(jnp.size(weight) for weight in jax.tree.leaves(model))
    is_light = products <= _FEW_PRODUCTS and tokens.size * tokens.shape[1] <= _FEW_SCORES
    return is_light or tokens.size <= _FEW_TOKENS


@jit_on_mesh(["tokens"], static_argnames=("groups", "layers"))
def _packed_pass(
    model: PyTree, tokens: Array, lengths: Array | None, groups: Groups, layers: tuple[int, ...]
) -> ModelOutput:
    batch_size, width = tokens.shape
    lengths = jnp.full(batch_size, width) if lengths is None else jnp.minimum(lengths, width)
    streams = num_streams(batch_size // groups.size, (model, tokens))
    packing = Packing.of(tokens, lengths, groups, streams)
    # Inside shard_map, each weight's gradient is then summed over devices once, outside all loops.
    model, cache, packing = vary_alike((model, _cache_without_slots(model, tokens.shape), packing))
    output = jax.tree.map(packing.unpack, model._run_layers(cache, packing, None, layers))
    fits = packing.lengths.ravel() == lengths
    return jax.tree.map(lambda states: jnp.where(fits[:, None, None], states, jnp.nan), output)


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
