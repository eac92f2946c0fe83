"""Reads the configs of DFlash and DSpark, as z-lab, speculators and DeepSpec store them."""

import functools
from dataclasses import replace

import numpy as np

from jaxspec.checkpoints.architectures.architecture import WeightRequest, qkv_rows
from jaxspec.checkpoints.architectures.common import SLIDING, depth
from jaxspec.checkpoints.drafters.common import (
    SPECULATORS_TYPE,
    Known,
    Plan,
    layer_settings,
    read_features,
    read_layers,
    spread_inputs,
)
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.settings import ConfigReader, first_stated
from jaxspec.core.types import JsonValue
from jaxspec.models.drafting.block import BlockNetwork

_OUTPUTS, _INPUTS = "target_layer_ids", "aux_hidden_state_layer_ids"


def plan_z_lab(settings: ConfigReader, known: Known) -> Plan:
    """DFlash in z-lab's layout, which SpecForge and ModelOpt write too."""
    extra = settings.section("dflash_config")
    if extra.get("projector_type") is not None:
        raise extra.refusal("projector_type", "null, as SpecForge's other heads are not read")

    def place(key: str) -> ConfigReader:
        return first_stated((extra, key), (settings, key))[0]

    def spread(target_depth: int) -> list[int]:
        count = depth(settings)
        steps = (1 + i * (target_depth - 4) / (count - 1) for i in range(count))
        return [target_depth // 2] if count == 1 else [*map(round, steps)]

    def number(key: str) -> float | None:
        return place(key).number(key) if place(key).get(key) else None

    features = read_features(_OUTPUTS, place(_OUTPUTS).get(_OUTPUTS), known, spread, inputs=False)
    section, key = first_stated((settings, "is_causal"), (extra, "causal"))
    causal = None if section.get(key) is None else section.flag(key)
    settings.drop("is_causal")
    is_forced = _settle_windows(settings, extra)
    options = {
        "block_size": place("block_size").size("block_size", 16),
        "mask_token": _mask_token(place("mask_token_id")),
        "from_anchor": extra.flag("sample_from_anchor"),
        "causal": bool(causal) if is_forced else causal,
        "logit_scale": number("output_multiplier") or 1.0,
    }
    # Unlike those of speculators, these drafters are trained on the target's scaled embeddings.
    scale = known.embedding_scale * (number("input_embedding_scale") or 1.0)
    cap = number("final_logit_softcapping")
    extra.accept("use_aux_hidden_state", True)
    extra.report_unread()
    layers = read_layers(settings, known)
    layers = layers._replace(config=replace(layers.config, embedding_scale=scale, logit_cap=cap))
    return _plan(layers, known, features, known.profile.vocab_size, options)


def _settle_windows(settings: ConfigReader, extra: ConfigReader) -> bool:
    """Restates the windows of `dflash_config` in transformers' keys, as vLLM reads them.

    Returns whether `use_swa` put a window on every layer. Such layers are not causal by default.
    """
    kinds = settings.stated.get("layer_types")
    slides = isinstance(kinds, list) and SLIDING in kinds
    is_forced = extra.flag("use_swa") and not slides
    size = extra.get("swa_window_size") or settings.stated.get("sliding_window")
    if is_forced:
        settings.override(layer_types=[SLIDING] * depth(settings))
    if is_forced or slides:
        settings.override(sliding_window=size, use_sliding_window=True)
    return is_forced


def plan_deepspec(settings: ConfigReader, known: Known) -> Plan:
    """DFlash or DSpark in DeepSpec's layout."""
    features = read_features(_OUTPUTS, settings.get(_OUTPUTS), known, None, inputs=False)
    options = {
        "block_size": settings.size("block_size"),
        "mask_token": _mask_token(settings),
        "from_anchor": True,  # Even its DFlash, whose config does not say so.
        "causal": False,
        **_heads(settings, is_dspark=False),
    }
    layers = read_layers(settings, known)
    return _plan(layers, known, features, known.profile.vocab_size, options)


def plan_speculators(settings: ConfigReader, known: Known) -> Plan:
    """DFlash or DSpark in speculators' layout."""
    is_dspark = settings.get(SPECULATORS_TYPE) == "dspark"
    features = read_features(_INPUTS, settings.get(_INPUTS), known, spread_inputs, inputs=True)
    options = {
        "block_size": settings.size("block_size", 8),
        "mask_token": _mask_token(settings),
        "from_anchor": settings.flag("sample_from_anchor", is_dspark),
        "causal": False if settings.flag("sliding_window_non_causal") else None,
        **_heads(settings, is_dspark=is_dspark),
    }
    draft_ids = settings.size("draft_vocab_size", 32_000)
    layers = read_layers(settings, known)
    # speculators builds Qwen3's layers even from a config of Llama's.
    if "layers.0.self_attn.q_norm.weight" in known.tensors:
        layers = layers._replace(config=replace(layers.config, qk_norm=True))
    return _plan(layers, known, features, draft_ids, options)


def _mask_token(settings: ConfigReader) -> int:
    if type(token := settings.get("mask_token_id")) is not int:
        raise settings.refusal("mask_token_id", "an id")
    return token


def _heads(settings: ConfigReader, *, is_dspark: bool) -> dict[str, JsonValue]:
    """The sizes of the Markov and confidence heads, which speculators' DSpark has by default."""
    if rank := settings.count("markov_rank", 256 if is_dspark else 0):
        settings.choice("markov_head_type", ["vanilla"], "vanilla")
    settings.get("markov_head_type")
    width = layer_settings(settings).size("hidden_size")
    inputs = width + rank * settings.flag("confidence_head_with_markov", True)
    has_confidence = settings.flag("enable_confidence_head", is_dspark)
    return {"markov_rank": rank, "confidence_inputs": inputs * has_confidence}


def _context(request: WeightRequest) -> np.ndarray:
    """The key and value projections of all layers, stacked."""
    layers, rows = range(request.config.num_layers), qkv_rows(request)[1]
    modules = (f"layers.{layer}.self_attn.{kind}_proj" for layer in layers for kind in "kv")
    return np.concatenate([request.rows(module, rows) for module in modules])


def _plan(
    layers: TextModel,
    known: Known,
    features: tuple[int, ...],
    draft_ids: int,
    options: dict[str, JsonValue],
) -> Plan:
    arguments = known.profile, layers.config, features
    tensors = {
        "projection": "fc",
        "context_norm": "hidden_norm",
        "context": _context,
        "markov_embedding": "markov_head.markov_w1.weight",
        "markov_head": "markov_head.markov_w2",
        "confidence_head": "confidence_head.proj",
    }
    build = functools.partial(BlockNetwork, *arguments, draft_ids=draft_ids, **options)
    return Plan(build, draft_ids, layers, tensors)
