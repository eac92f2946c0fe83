"""Translates a transformers `config.json` into a `TransformerConfig`."""

import dataclasses
from typing import NamedTuple

from jaxspec.checkpoints.architectures import ARCHITECTURES, MULTIMODAL
from jaxspec.checkpoints.architectures.record import Architecture
from jaxspec.checkpoints.hf_keys import refuse_unsupported, report_the_rest
from jaxspec.checkpoints.hf_rope import with_rope
from jaxspec.checkpoints.settings import Settings
from jaxspec.core.checks import static_int
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.models.network.config import TransformerConfig

_TIED = "tie_word_embeddings"


class TextModel(NamedTuple):
    """A checkpoint's language model, and the part of `config.json` that describes it."""

    config: TransformerConfig
    architecture: Architecture
    settings: Settings


def from_transformers(
    settings: Settings, generation: JsonObject, context_length: int | None = None
) -> TextModel:
    """The model that `config.json` and `generation_config.json` describe.

    Args:
        settings: The first file.
        generation: The second.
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
        refuse_unsupported(section)
    tied = text.flag(_TIED)
    eos = [each.get("eos_token_id") for each in (settings, text, generation)]
    config = dataclasses.replace(
        with_rope(config, text, architecture, context_length),
        eos=_eos(eos, config.vocab_size),
        tied_head=settings.flag(_TIED, tied),
    )
    for section in (settings, text):
        report_the_rest(section, config, architecture.classes)
    return TextModel(config, architecture, text)


def _eos(statements: list[JsonValue], vocab_size: int) -> list[int]:
    """The ids that any file states, less those that the model could never emit."""
    ids = []
    for stated in statements:
        if stated is not None:
            ids += stated if isinstance(stated, list) else [stated]
    return [token for token in ids if 0 <= static_int("eos_token_id", token, -1) < vocab_size]
