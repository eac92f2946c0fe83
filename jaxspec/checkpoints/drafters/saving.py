"""Writes EAGLE-3, DFlash and DSpark in the layout of speculators, which vLLM reads."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxspec.checkpoints.architectures.architecture import LLAMA_TENSORS
from jaxspec.checkpoints.architectures.common import FULL, SLIDING
from jaxspec.checkpoints.drafters.common import FORMAT_VERSION, OURS, SPECULATORS, Target
from jaxspec.checkpoints.drafters.loading import SPECULATORS_KINDS
from jaxspec.checkpoints.drafters.vocabulary import EMBEDDING_TENSOR, OFFSETS
from jaxspec.checkpoints.saving import MODEL_LAYOUT, refuse_others
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.tensors import HEAD
from jaxspec.checkpoints.weights import cast, named_weights
from jaxspec.checkpoints.writing import write_checkpoint
from jaxspec.core.types import JsonObject
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.network.config import TransformerConfig

_SPECULATORS_VERSION = "0.9.0"  # Whose layout this is.
_NAME = re.compile(r"(layers\.\d+\.)?(.+?)(\.weight|\.bias)?")
_RENAMED = {
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "vocabulary.embedding": EMBEDDING_TENSOR,
    "vocabulary.head": HEAD,
}


def save_network(
    network: EagleNetwork | BlockNetwork,
    length: int,
    folder: Path,
    dtype: np.dtype,
    target_name: str | None,
) -> None:
    stated = _describe(network, length, dtype, target_name)
    names = _names_if_faithful(network, stated)
    check_replaceable(folder)
    tensors = {name: cast(name, each, dtype) for name, each in _their_tensors(network, names)}
    if (ids := network.vocabulary.ids) is not None:
        ids = np.asarray(ids, np.int64)
        tensors[OFFSETS] = ids - np.arange(len(ids))
        tensors["t2d"] = np.isin(np.arange(network.profile.vocab_size), ids)
    write_checkpoint(folder, MODEL_LAYOUT, tensors, lambda _: stated)


def check_replaceable(folder: Path) -> None:
    """Raises if saving into `folder` would destroy something that `save_drafter` did not write."""
    refuse_others(folder, "save_drafter", lambda stated: OURS in stated)


def _describe(
    network: EagleNetwork | BlockNetwork, length: int, dtype: np.dtype, target_name: str | None
) -> JsonObject:
    inputs, head = [layer + 1 for layer in network.features], network.vocabulary.head
    if isinstance(network, EagleNetwork):
        kind = "Eagle3"
        own = {
            "eagle_aux_hidden_state_layer_ids": inputs,
            "norm_before_fc": network.joint_norm is not None,
            "fc_norm": len(network.feature_norms) > 0,
            "norm_before_residual": network.norm_before_residual,
            "norm_output": network.norm_output,
        }
    else:
        kind = "DSpark" if network.markov_rank or network.confidence_inputs else "DFlash"
        own = {
            "aux_hidden_state_layer_ids": inputs,
            "block_size": network.block_size,
            "mask_token_id": network.mask_token,
            "sample_from_anchor": network.from_anchor,
            "sliding_window_non_causal": network.causal is False,
        }
        if kind == "DSpark":
            own["markov_rank"] = network.markov_rank
            own["enable_confidence_head"] = network.confidence_inputs > 0
            own["confidence_head_with_markov"] = network.confidence_inputs > network.config.width
    return own | {
        "architectures": [f"{kind}DraftModel"],
        SPECULATORS: kind.lower(),
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": kind.lower(),
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": length}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target_name, "architectures": []},
        },
        "transformer_layer_config": _describe_layers(network.config),
        "draft_vocab_size": network.profile.vocab_size if head is None else len(head[...]),
        "dtype": dtype.name,
        OURS: {
            "format_version": FORMAT_VERSION,
            "length": length,
            "target": dataclasses.asdict(network.profile),
        },
    }


def _describe_layers(config: TransformerConfig) -> JsonObject:
    stated = {
        "model_type": "qwen3" if config.qk_norm else "llama",
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.qkv_bias,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
    }
    if sizes := [window.size for window in config.windows if window]:
        stated["layer_types"] = [SLIDING if window else FULL for window in config.windows]
        stated["sliding_window"] = sizes[0]
        stated |= {"use_sliding_window": True} if config.qk_norm else {}
    return stated


def _names_if_faithful(network: EagleNetwork | BlockNetwork, stated: JsonObject) -> JsonObject:
    """Their modules' names by ours. Raises unless loading `stated` would give this network."""
    settings, target = Settings(stated, []), Target(network.profile, None, None)
    plan = SPECULATORS_KINDS[stated[SPECULATORS]](settings, target)
    loaded = jax.eval_shape(lambda: plan.build(rngs=nnx.Rngs(0)))
    ours, theirs = (
        vars(each.config) | {name: getattr(each, name, None) for name in ("logit_scale", "causal")}
        for each in (network, loaded)
    )
    for name, value in ours.items():
        if value != theirs[name] and name not in ("tied_head", "eos"):
            raise ValueError(
                f"drafter cannot be saved: speculators' layout has no place for its {name}, "
                f"{value!r:.80}"
            )
    return {**LLAMA_TENSORS, **plan.tensors, **_RENAMED}


def _their_tensors(
    network: EagleNetwork | BlockNetwork, names: JsonObject
) -> Iterator[tuple[str, np.ndarray]]:
    config = network.config
    for name, weight in named_weights(network).items():
        match = _NAME.fullmatch(name)
        assert match is not None
        (layer, module, kind), weight = match.groups(""), np.asarray(weight)
        if module == "attention.qkv":
            groups = weight.reshape(config.num_kv_heads, -1, config.head_dim, *weight.shape[1:])
            for letter, part in zip("qkv", np.split(groups, [-2, -1], axis=1), strict=True):
                yield f"{layer}self_attn.{letter}_proj{kind}", part.reshape(-1, *weight.shape[1:])
        elif module == "mlp.up":
            yield f"{layer}mlp.gate_proj{kind}", weight[0::2]
            yield f"{layer}mlp.up_proj{kind}", weight[1::2]
        elif module not in ("context", "vocabulary.columns"):  # Loading makes those from the rest.
            yield f"{layer}{names[module]}{kind}", weight
