"""What `save_drafter` stores beyond speculators' layout.

A network that the layout cannot express is stored as its constructor's arguments, with its weights
under their own names. One whose number of heads speculators would refuse is stored padded.
"""

import functools
from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from jaxspec.checkpoints.drafters.common import Known, Plan
from jaxspec.checkpoints.saving import config_from_json, config_to_json
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.weights import fill_weights, named_weights
from jaxspec.core.types import JsonObject
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.eagle import EagleNetwork, MtpNetwork

FORMAT_VERSION = 2
"""Version 1 had only speculators' layout, no padding, and no size but the `length`."""
OWN_TYPES = {
    "jaxspec-eagle": EagleNetwork,
    "jaxspec-block": BlockNetwork,
    "jaxspec-mtp": MtpNetwork,
}


def describe_network(network: DraftNetwork) -> JsonObject:
    """The config from which `plan_own` builds `network` again."""
    return {
        "model_type": next(kind for kind, cls in OWN_TYPES.items() if isinstance(network, cls)),
        "layers": config_to_json(network.config),
        "arguments": constructor_arguments(network),
        "draft_vocab_size": head_size(network),
    }


def plan_own(settings: ConfigReader, known: Known) -> Plan:
    """The network in a config from `describe_network`."""
    cls = OWN_TYPES[settings.choice("model_type", OWN_TYPES)]
    config = config_from_json(dict(settings.section("layers").stated))
    arguments = dict(settings.section("arguments").stated)
    if known.features is not None and "features" in arguments:
        arguments["features"] = known.features
    build = functools.partial(cls, known.profile, config, **arguments)
    return Plan(build, settings.size("draft_vocab_size"))


def constructor_arguments(network: DraftNetwork) -> JsonObject:
    """What `network` was built from, besides its profile and its config."""
    if isinstance(network, EagleNetwork):
        names = ("features", "norm_before_residual", "norm_output", "norm_before_head")
        derived = {
            "norm_before_fc": network.joint_norm is not None,
            "fc_norm": len(network.feature_norms) > 0,
        }
    elif isinstance(network, BlockNetwork):
        names = ("features", "block_size", "mask_token", "from_anchor", "causal", "markov_rank")
        names += ("confidence_inputs", "logit_scale")
        derived = {"draft_ids": head_size(network)}
    else:
        return {}
    return {name: getattr(network, name) for name in names} | derived


def head_size(network: DraftNetwork) -> int:
    """The number of ids that `network` can draft."""
    head = network.vocabulary.head
    return network.profile.vocab_size if head is None else head.shape[0]


def with_num_heads(network: EagleNetwork, num_heads: int, num_kv_heads: int) -> EagleNetwork:
    """`network` with attention heads of zeros added, which changes no output, or removed again."""
    old, weights = network.config, named_weights(network)
    config = replace(old, num_heads=num_heads, num_kv_heads=num_kv_heads)
    arguments = constructor_arguments(network)
    skeleton = jax.eval_shape(
        lambda: EagleNetwork(network.profile, config, **arguments, rngs=nnx.Rngs(0))
    )

    def resize(groups: np.ndarray, per_group: int) -> np.ndarray:
        """Pads or cuts `[key heads, heads in each one's group, ...]`."""
        kept = groups[:num_kv_heads, :per_group]
        resized = np.zeros((num_kv_heads, per_group, *groups.shape[2:]), groups.dtype)
        resized[: kept.shape[0], : kept.shape[1]] = kept
        return resized

    def read(name: str, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        group, shape = num_heads // num_kv_heads, (old.num_kv_heads, -1, old.head_dim)
        if ".attention.qkv." in name:
            heads = np.asarray(weights[name]).reshape(*shape, *leaf.shape[1:])
            parts = resize(heads[:, :-2], group), resize(heads[:, -2:], 2)
            return jax.device_put(np.concatenate(parts, axis=1).reshape(leaf.shape))
        if name.endswith(".attention.output.weight"):
            heads = np.asarray(weights[name]).T.reshape(*shape, old.width)
            return jax.device_put(resize(heads, group).reshape(-1, old.width).T)
        return weights[name]

    resized = fill_weights(skeleton, read)
    resized.vocabulary = network.vocabulary
    return resized
