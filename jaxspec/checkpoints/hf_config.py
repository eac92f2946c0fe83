"""Translates a transformers `config.json` into a `TransformerConfig`, accounting for every key."""

import dataclasses
import re
from typing import NamedTuple

from jaxspec.checkpoints.architectures import ARCHITECTURES, MULTIMODAL
from jaxspec.checkpoints.architectures.architecture import Architecture
from jaxspec.checkpoints.hf_rope import with_rope
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.checks import static_int
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.models.network.config import TransformerConfig

_TIED = "tie_word_embeddings"
# Switches that would change the logits, and the one value of each that is implemented.
_FIXED = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "rope_interleaved": False,
}
# Patterns of the keys that leave the logits as they are, whatever they hold.
_HARMLESS = {
    "where the file came from": r"""
        _?name_or_path _commit_hash transformers_version transformers\.js_config unsloth_\w+
        is_llama_config tokenizer_class _torchspec_version
    """,
    "how PyTorch computes": r"""
        (torch_)?dtype use_bfloat16 use_cache torchscript pretraining_tp chunk_size_feed_forward
        reorder_and_upcast_attn _?(attn|experts)_implementation\w* _flash_attn_2_enabled
        is_decoder return_dict output_(attentions|hidden_states|past|router_logits)
        cache_implementation
    """,
    "training": r"""
        initializer_range \w*dropout \w+_pdrop gradient_checkpointing tf_legacy_loss loss_type
        router_aux_loss_coef n_ctx max_sequence_length predict_special_tokens tie_encoder_decoder
    """,
    "the heads of other tasks": r"""
        summary_\w+ _?num_labels id2label label2id problem_type finetuning_task
        task_specific_params prefix
    """,
    "images, sound and draft heads": r"""
        (vision|audio)_config (image|video|audio|vision_start|vision_end|[be]o[ia])_token_(id|index)
        mm_tokens_per_image vision_soft_tokens_per_image mtp_\w+
    """,
    "the tokenizer's ids": r"(bos|pad|sep|unk|cls|mask|decoder_start)_token_id",
    "defaults for decoding": r"""
        (max|min)_(length|new_tokens) do_sample temperature top_k (top|min|typical)_p
        (epsilon|eta)_cutoff (repetition|encoder_repetition|length|diversity)_penalty
        exponential_decay_length_penalty (encoder_)?no_repeat_ngram_size bad_words_ids
        (begin_)?suppress_tokens forced_(bos|eos)_token_id remove_invalid_values early_stopping
        num_(beams|beam_groups|return_sequences) output_scores return_dict_in_generate
    """,
}
_HARMLESS_KEY = re.compile("|".join(" ".join(_HARMLESS.values()).split()))


class TextModel(NamedTuple):
    """A checkpoint's language model, and the part of `config.json` that describes it."""

    config: TransformerConfig
    architecture: Architecture
    settings: ConfigReader


def from_transformers(
    settings: ConfigReader, generation: JsonObject, context_length: int | None = None
) -> TextModel:
    """The model that `config.json` and `generation_config.json` describe.

    Args:
        settings: The content of `config.json`.
        generation: The content of `generation_config.json`.
        context_length: The length that the user asked for, which decides long-rope's factors.
    """
    kind, text = settings.choice("model_type", sorted(ARCHITECTURES | MULTIMODAL)), settings
    if kind in MULTIMODAL:
        text = settings.section("text_config")
        kind = text.choice("model_type", [MULTIMODAL[kind]], MULTIMODAL[kind])
    architecture = ARCHITECTURES[kind]
    text.defaults = architecture.defaults
    config = architecture.read(text)
    for section in (settings, text):
        _refuse_unsupported(section)
    tied = text.flag(_TIED)
    eos = [each.get("eos_token_id") for each in (settings, text, generation)]
    config = dataclasses.replace(
        with_rope(config, text, architecture, context_length),
        eos=_eos(eos, config.vocab_size),
        tied_head=settings.flag(_TIED, tied),
    )
    for section in (settings, text):
        _report_other_keys(section, config, architecture.classes)
    return TextModel(config, architecture, text)


def _eos(statements: list[JsonValue], vocab_size: int) -> list[int]:
    """The ids that any file states, less those that the model could never emit."""
    ids = []
    for stated in statements:
        if stated is not None:
            ids += stated if isinstance(stated, list) else [stated]
    return [token for token in ids if 0 <= static_int("eos_token_id", token, -1) < vocab_size]


def _refuse_unsupported(settings: ConfigReader) -> None:
    """Raises if a key asks for a function that is not implemented."""
    if settings.unread.get("per_layer_config"):
        raise settings.refusal("per_layer_config", "empty, as all layers share one shape")
    for key, implemented in _FIXED.items():
        if settings.flag(key, implemented) != implemented:
            raise settings.refusal(key, str(implemented).lower())


def _report_other_keys(settings: ConfigReader, config: TransformerConfig, family: str) -> None:
    """Warns of each key that was not read, unless it is harmless or agrees with `config`.

    Args:
        settings: What `config` was read from.
        config: The model's config.
        family: A pattern of how the names of transformers' classes for this model begin.
    """
    for key in filter(_HARMLESS_KEY.fullmatch, settings.stated):
        settings.get(key)
    implied = {
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "head_dim": config.head_dim,
        "num_key_value_heads": config.num_kv_heads,
        "layer_types": ["full_attention"] * config.num_layers,
        "use_sliding_window": config.window is not None,
        "use_mrope": False,
        "n_special": 0,
        "pruned_heads": {},
        "per_layer_config": {},
        "hidden_size": config.width,
        "vocab_size": config.vocab_size,
    }
    for key, value in implied.items():
        settings.accept(key, value)

    classes = settings.get("architectures") or []
    ours = re.compile(
        f"({family})(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)", re.IGNORECASE
    )
    if not (isinstance(classes, list) and all(ours.fullmatch(str(name)) for name in classes)):
        settings.warnings.append(
            f"its config states {settings.describe('architectures')}, but it is loaded as a "
            f"plain causal language model with {settings.describe('model_type')}"
        )
    if any("Tokenizer" not in auto_class for auto_class in settings.section("auto_map").stated):
        settings.warnings.append(
            f"its config names code of its own in {settings.describe('auto_map')}, which is never "
            f"run; the output is wrong if that code departs from {settings.describe('model_type')}"
        )
    settings.report_unread()
