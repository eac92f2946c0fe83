"""DFlash and DSpark, as z-lab, speculators and DeepSpec store them."""

import functools
from dataclasses import replace

import numpy as np

from jaxspec.checkpoints.architectures.architecture import Wanted, qkv_rows
from jaxspec.checkpoints.drafters.common import (
    SPECULATORS,
    Plan,
    Target,
    read_features,
    read_layers,
    spread_inputs,
)
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.settings import Settings, first_stated
from jaxspec.core.types import JsonValue
from jaxspec.models.drafting.block import BlockNetwork

_OUTPUTS, _INPUTS = "target_layer_ids", "aux_hidden_state_layer_ids"


def plan_z_lab(settings: Settings, target: Target) -> Plan:
    extra = settings.section("dflash_config")
    if extra.get("projector_type") is not None:
        raise extra.refusal("projector_type", "null, as SpecForge's other heads are not read")

    def place(key: str) -> Settings:
        return first_stated((extra, key), (settings, key))[0]

    def spread(depth: int) -> list[int]:
        count = settings.size("num_hidden_layers")
        steps = (1 + i * (depth - 4) / (count - 1) for i in range(count))
        return [depth // 2] if count == 1 else [*map(round, steps)]

    def number(key: str) -> float | None:
        return place(key).number(key) if place(key).get(key) else None

    features = read_features(_OUTPUTS, place(_OUTPUTS).get(_OUTPUTS), target, spread, inputs=False)
    options = {
        "block_size": place("block_size").size("block_size", 16),
        "mask_token": _mask_token(place("mask_token_id")),
        "causal": None if settings.get("is_causal") is None else settings.flag("is_causal"),
        "logit_scale": number("output_multiplier") or 1.0,
    }
    scale, cap = number("input_embedding_scale") or 1.0, number("final_logit_softcapping")
    settings.drop("is_causal")
    extra.report_unread()
    layers = read_layers(settings, target)
    layers = layers._replace(config=replace(layers.config, embedding_scale=scale, logit_cap=cap))
    return _plan(layers, target, features, target.profile.vocab_size, options)


def plan_deepspec(settings: Settings, target: Target) -> Plan:
    features = read_features(_OUTPUTS, settings.get(_OUTPUTS), target, None, inputs=False)
    options = {
        "block_size": settings.size("block_size"),
        "mask_token": _mask_token(settings),
        "from_anchor": True,  # Even its DFlash, whose config does not say so.
        "causal": False,
        **_heads(settings, is_dspark=False),
    }
    layers = read_layers(settings, target)
    return _plan(layers, target, features, target.profile.vocab_size, options)


def plan_speculators(settings: Settings, target: Target) -> Plan:
    is_dspark = settings.get(SPECULATORS) == "dspark"
    features = read_features(_INPUTS, settings.get(_INPUTS), target, spread_inputs, inputs=True)
    options = {
        "block_size": settings.size("block_size", 8),
        "mask_token": _mask_token(settings),
        "from_anchor": settings.flag("sample_from_anchor", is_dspark),
        "causal": False if settings.flag("sliding_window_non_causal") else None,
        **_heads(settings, is_dspark=is_dspark),
    }
    draft_ids = settings.size("draft_vocab_size", 32_000)
    return _plan(read_layers(settings, target), target, features, draft_ids, options)


def _mask_token(settings: Settings) -> int:
    if type(token := settings.get("mask_token_id")) is not int:
        raise settings.refusal("mask_token_id", "an id")
    return token


def _heads(settings: Settings, *, is_dspark: bool) -> dict[str, JsonValue]:
    """The sizes of the Markov and confidence heads, which speculators' DSpark has by default."""
    if rank := settings.count("markov_rank", 256 if is_dspark else 0):
        settings.choice("markov_head_type", ["vanilla"], "vanilla")
    settings.get("markov_head_type")
    is_nested = SPECULATORS in settings.stated
    layers = settings.section("transformer_layer_config") if is_nested else settings
    inputs = layers.size("hidden_size") + rank * settings.flag("confidence_head_with_markov", True)
    has_confidence = settings.flag("enable_confidence_head", is_dspark)
    return {"markov_rank": rank, "confidence_inputs": inputs * has_confidence}


def _context(wanted: Wanted) -> np.ndarray:
    layers, rows = range(wanted.config.num_layers), qkv_rows(wanted)[1]
    modules = (f"layers.{layer}.self_attn.{kind}_proj" for layer in layers for kind in "kv")
    return np.concatenate([wanted.rows(module, rows) for module in modules])


def _plan(
    layers: TextModel,
    target: Target,
    features: tuple[int, ...],
    draft_ids: int,
    options: dict[str, JsonValue],
) -> Plan:
    arguments = target.profile, layers.config, features
    tensors = {
        "projection": "fc",
        "context_norm": "hidden_norm",
        "context": _context,
        "markov_embedding": "markov_head.markov_w1.weight",
        "markov_head": "markov_head.markov_w2",
        "confidence_head": "confidence_head.proj",
    }
    build = functools.partial(BlockNetwork, *arguments, draft_ids=draft_ids, **options)
    return Plan(layers, build, tensors, draft_ids)
