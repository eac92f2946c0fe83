"""Adds low-rank adapters (LoRA) to a `Transformer`, under the names that PEFT has for them."""

import functools
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxspec.core.checks import is_traced, positive, static_int
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.keys import key_words
from jaxspec.core.types import AnyArray, FloatLike, IntLike, KeyLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import MAX_WIDTH, AttentionConfig, ExpertsConfig
from jaxspec.models.network.lora import Factors, LoRA, RowLayout, adapters_of, projections_of
from jaxspec.models.network.transformer import Transformer


def add_lora(
    key: KeyLike,
    model: Transformer,
    rank: IntLike = 16,
    *,
    alpha: FloatLike | None = None,
    targets: Collection[str] | None = None,
) -> Transformer:
    """A model that shares the weights of `model`, and has low-rank adapters beside them.

    The adapters are float32 `nnx.LoRAParam`s, and are never merged. They start as PEFT's do, with
    a random `a` and a `b` of zeros, so at first the function is the same, up to rounding.

    Args:
        key: For the random factors.
        model: A `Transformer` without adapters. It is left as it is.
        rank: The rank of each adapter.
        alpha: An adapter adds `alpha / rank * b @ a` to its weight. By default, `rank`.
        targets: The projections to adapt in every layer; by default, all of these that it has.
            Attention has `"q_proj"`, `"k_proj"`, `"v_proj"` and `"o_proj"`. MLPs and experts
            have `"gate_proj"`, `"up_proj"` and `"down_proj"`. Recurrent layers have
            `"in_proj_qkv"`, `"in_proj_z"`, `"in_proj_b"`, `"in_proj_a"` and `"out_proj"`.
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    if adapters_of(model):
        raise ValueError("model must have no adapters yet; model.without_lora() leaves them out")
    if (words := key_words(key)).ndim > 1:
        raise ValueError(f"key must be one key; got shape {words.shape[:-1]}")
    rank = static_int("rank", rank, 1, MAX_WIDTH)
    scale = 1.0 if alpha is None else positive("alpha", alpha) / rank
    projections = projections_of(model)
    layouts = {name: layout for name, layout in _layouts(model.config) if name in projections}
    targets = _check_targets(targets, {name for each in layouts.values() for name, _ in each})

    adapters = {}
    for index, (path, layout) in enumerate(layouts.items()):
        *experts, outputs, inputs = projections[path].weight.shape
        groups, parts = outputs // sum(size for _, size in layout), {}
        for place, (name, size) in enumerate(layout):
            if name in targets:
                a = _random_factor(words, index, place, (*experts, rank, inputs))
                b = jnp.zeros((*experts, groups * size, rank), jnp.float32)
                parts[name] = Factors(a, b, scale)
        if parts:
            adapters[path] = LoRA(parts, layout)
    return with_adapters(model, adapters)


def with_adapters(model: Transformer, adapters: Mapping[str, LoRA]) -> Transformer:
    """A model that shares these weights, with each adapter on the devices of its projection."""
    model = jax.tree.map(lambda weight: weight, model)
    projections = projections_of(model)
    for path, lora in adapters.items():
        weight = jax.tree.leaves(projections[path].weight)[0]
        for factors in lora.parts.values():
            for factor, rank_axis in ((factors.a, -2), (factors.b, -1)):
                factor.set_raw_value(_beside(weight, factor.get_raw_value(), rank_axis))
        projections[path].lora = nnx.data(lora)
    return model


def _layouts(config: TransformerConfig) -> Iterator[tuple[str, RowLayout]]:
    """Each weight that a layer may have, and the projections that its rows belong to."""
    gate_and_up, down = (("gate_proj", 1), ("up_proj", 1)), (("down_proj", 1),)
    up = gate_and_up if config.gated_mlp else gate_and_up[1:]
    for layer in range(config.num_layers):
        mixer = config.mixer(layer)
        if isinstance(mixer, AttentionConfig):
            queries = (("q_proj", config.num_heads // mixer.num_kv_heads * mixer.head_dim),)
            keys = ("k_proj", mixer.head_dim), ("v_proj", mixer.head_dim)
            layouts: dict[str, RowLayout] = {
                "attention.qkv": queries + keys if mixer.keys_from is None else queries,
                "attention.gate": queries,  # Checkpoints store the gate as a half of `q_proj`.
                "attention.output": (("o_proj", 1),),
            }
        else:
            group = mixer.group_size
            sizes = {"qkv": mixer.channels, "z": group * mixer.value_dim, "b": group, "a": group}
            layouts = {
                "delta_net.inputs": tuple((f"in_proj_{x}", size) for x, size in sizes.items()),
                "delta_net.output": (("out_proj", 1),),
            }
        if isinstance(config.mlp(layer), ExpertsConfig):
            layouts |= {"experts.up": gate_and_up, "experts.down": down}
            layouts |= {"experts.shared.up": up, "experts.shared.down": down}
        else:
            layouts |= {"mlp.up": up, "mlp.down": down}
        yield from ((f"layers.{layer}.{name}", layout) for name, layout in layouts.items())


def _check_targets(targets: Collection[str] | None, present: set[str]) -> Collection[str]:
    if targets is None:
        return present
    if isinstance(targets, str) or not isinstance(targets, Collection):
        raise TypeError(f"targets must be a list of names, or None; got {targets!r}")
    if not len(targets) or not present.issuperset(targets):
        raise ValueError(
            f"targets must be some of this model's projections, {sorted(present)}; got {targets!r}"
        )
    return targets


@functools.partial(jit, static_argnames="shape")
def _random_factor(words: Array, index: IntLike, place: IntLike, shape: tuple[int, ...]) -> Array:
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    key, bound = jax.random.fold_in(jax.random.fold_in(key, index), place), shape[-1] ** -0.5
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def _beside(weight: AnyArray, factor: AnyArray, rank_axis: int) -> AnyArray:
    """`factor` on the devices of `weight`, and cut as that is along every axis but the rank's."""
    if is_traced((weight, factor)) or not (isinstance(weight, jax.Array) and weight.committed):
        return jnp.asarray(factor)
    sharding = weight.sharding
    if isinstance(sharding, NamedSharding):
        shard, spec = sharding.shard_shape(weight.shape), [None] * weight.ndim
        for axis, names in enumerate(sharding.spec):
            is_divisible = factor.shape[axis] % (weight.shape[axis] // shard[axis]) == 0
            spec[axis] = names if is_divisible else None
        spec[rank_axis] = None
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*spec))
    return jax.device_put(factor, sharding)
