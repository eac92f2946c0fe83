"""Writes a drafting network: in speculators' layout, which vLLM reads, if that can hold it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxspec.checkpoints.architectures.common import FULL, SLIDING
from jaxspec.checkpoints.checkpoint import OWN_SECTION
from jaxspec.checkpoints.drafters.common import SPECULATORS_TYPE, Known, Plan
from jaxspec.checkpoints.drafters.eagle import NORMS
from jaxspec.checkpoints.drafters.loading import SPECULATORS_KINDS
from jaxspec.checkpoints.drafters.own_format import (
    FORMAT_VERSION,
    constructor_arguments,
    describe_network,
    head_size,
    with_num_heads,
)
from jaxspec.checkpoints.drafters.vocabulary import EMBEDDING_TENSOR, OFFSETS
from jaxspec.checkpoints.hf_layout import pieces_of, stored_tensor
from jaxspec.checkpoints.saving import MODEL_LAYOUT, check_replaceable
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import HEAD
from jaxspec.checkpoints.weights import cast, named_weights
from jaxspec.checkpoints.writing import write_checkpoint
from jaxspec.core.types import JsonObject
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.network.config import TransformerConfig

_SPECULATORS_VERSION = "0.9.0"  # The release whose layout this is.
_VOCABULARY = {"vocabulary.embedding": EMBEDDING_TENSOR, "vocabulary.head": HEAD}


class _NoPlaceError(ValueError):
    """speculators' layout cannot express some part of a network."""


def save_network(
    network: DraftNetwork, sizes: JsonObject, folder: Path, dtype: np.dtype, target_name: str | None
) -> None:
    """Writes `network`, and its drafter's `sizes`. A `target_name` needs speculators' layout."""
    own = {"format_version": FORMAT_VERSION, **sizes, "target": dataclasses.asdict(network.profile)}
    try:
        padded = _padded(network)
        stated = _speculators_config(padded, sizes["length"], dtype, target_name)
        weights = dict(_speculators_tensors(padded, _checked_plan(padded, stated)))
        if padded is not network:
            own["heads"] = {key: vars(network.config)[key] for key in ("num_heads", "num_kv_heads")}
    except _NoPlaceError as error:
        if target_name is not None:
            raise ValueError(
                f"target_name must be None, as speculators' layout has no place for {error}. "
                "Without it the drafter is saved for load_drafter alone"
            ) from None
        stated, weights = describe_network(network), named_weights(network)
    check_replaceable(folder, "save_drafter")
    weights.pop("vocabulary.columns", None)
    tensors = {_VOCABULARY.get(key, key): cast(key, each, dtype) for key, each in weights.items()}
    if (ids := network.vocabulary.ids) is not None:
        ids = np.asarray(ids, np.int64)
        tensors[OFFSETS] = ids - np.arange(len(ids))
        tensors["t2d"] = np.isin(np.arange(network.profile.vocab_size), ids)
    write_checkpoint(folder, MODEL_LAYOUT, tensors, lambda _: stated | {OWN_SECTION: own})


def _padded(network: DraftNetwork) -> EagleNetwork | BlockNetwork:
    """`network`, with a number of heads that divides its width where Llama's config needs that."""
    if not isinstance(network, EagleNetwork | BlockNetwork):
        raise _NoPlaceError(f"an {type(network).__name__}")
    config = network.config
    if config.qk_norm:  # Qwen3's config takes any number of heads.
        return network
    if isinstance(network, BlockNetwork):
        raise _NoPlaceError("a block drafter without qk_norm")
    if config.width % config.num_heads == 0:
        return network
    divisors = [size for size in range(1, config.width + 1) if config.width % size == 0]
    for heads in divisors:
        for kv_heads in divisors:
            has_room = heads // kv_heads >= config.num_heads // config.num_kv_heads
            if has_room and kv_heads >= config.num_kv_heads and heads % kv_heads == 0:
                return with_num_heads(network, heads, kv_heads)
    raise _NoPlaceError(f"{config.num_heads} heads in a width of {config.width}")


def _speculators_config(
    network: EagleNetwork | BlockNetwork, length: int, dtype: np.dtype, target_name: str | None
) -> JsonObject:
    inputs, arguments = [layer + 1 for layer in network.features], constructor_arguments(network)
    if inputs != sorted(set(inputs)):  # vLLM collects them as the target runs.
        raise _NoPlaceError(f"target layers that are not in ascending order, {network.features}")
    layers = _layer_config(network.config)
    if isinstance(network, EagleNetwork):
        kind, layers["num_aux_hidden_states"] = "Eagle3", len(inputs)  # Else vLLM assumes three.
        own = {"eagle_aux_hidden_state_layer_ids": inputs} | {key: arguments[key] for key in NORMS}
    else:
        kind = "DSpark" if network.markov_rank or network.confidence_inputs else "DFlash"
        own = {
            "aux_hidden_state_layer_ids": inputs,
            "block_size": network.block_size,
            "mask_token_id": network.mask_token,
            "sample_from_anchor": network.from_anchor,
            # vLLM applies this key to every layer, even to those without a window.
            "sliding_window_non_causal": network.causal is False,
        }
        if kind == "DSpark":
            own["markov_rank"] = network.markov_rank
            own["enable_confidence_head"] = network.confidence_inputs > 0
            own["confidence_head_with_markov"] = network.confidence_inputs > network.config.width
    return own | {
        "architectures": [f"{kind}DraftModel"],
        SPECULATORS_TYPE: kind.lower(),
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": kind.lower(),
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": length}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target_name, "architectures": []},
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": head_size(network),
        "dtype": dtype.name,
    }


def _layer_config(config: TransformerConfig) -> JsonObject:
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
        "hidden_act": "silu",  # vLLM has no default for it.
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.qkv_bias,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
    }
    if sizes := [window.size for window in config.windows if window]:
        stated["layer_types"] = [SLIDING if window else FULL for window in config.windows]
        stated["sliding_window"] = sizes[0]
        stated |= {"use_sliding_window": True} if config.qk_norm else {}
    return stated


def _checked_plan(network: DraftNetwork, stated: JsonObject) -> Plan:
    """How the config `stated` would be loaded. Raises unless that would give `network` again."""
    plan = SPECULATORS_KINDS[stated[SPECULATORS_TYPE]](
        ConfigReader(stated, []), Known(network.profile)
    )
    loaded = jax.eval_shape(lambda: plan.build(rngs=nnx.Rngs(0)))
    before, after = (
        vars(each.config) | {"window": each.config.windows} | constructor_arguments(each)
        for each in (network, loaded)
    )
    for name, value in before.items():
        if value != after[name] and name not in ("tied_head", "eos", "draft_ids"):
            raise _NoPlaceError(f"its {name}, {value!r:.80}")
    return plan


def _speculators_tensors(network: DraftNetwork, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
    """The weights under speculators' names, with the fused projections taken apart."""
    layers = plan.text_model
    assert layers is not None
    for name, weight in named_weights(network).items():
        if name.startswith("vocabulary."):
            yield name, np.asarray(weight)
        elif name.partition(".")[0] != "context":  # Loading copies that from the layers.
            for piece in pieces_of(layers, (), name, weight.shape):
                yield piece.tensor, stored_tensor([piece], [np.asarray(weight)])
