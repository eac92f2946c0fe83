"""Reads the parts of a config that the published drafters share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from jaxspec.checkpoints.architectures.architecture import Source
from jaxspec.checkpoints.architectures.common import windows
from jaxspec.checkpoints.hf_config import TextModel, from_transformers
from jaxspec.checkpoints.settings import Settings
from jaxspec.core.types import JsonValue
from jaxspec.models.drafting.draft_network import EMBEDDING, DraftNetwork, as_features
from jaxspec.models.drafting.target_profile import TargetProfile

SPECULATORS = "speculators_model_type"
OURS = "jaxspec"
"""The section that `save_drafter` adds to speculators' config."""
FORMAT_VERSION = 1

_LAYER_KINDS = ("llama", "mistral", "qwen2", "qwen3")
# How it was made and trained. The class that `architectures` names has already been chosen.
_HARMLESS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"),
    *("speculators_config", "speculators_version", "has_no_defaults_at_init"),
    *("target_model_name_or_path", "target_model_type", "draft_num_hidden_layers"),
    *("ttt_length", "step_loss_decay", "num_anchors"),
    OURS,  # `load_network` reads it.
    "tie_word_embeddings",  # Its tensors tell whether it has a head.
)


@dataclass(frozen=True)
class Target:
    """What a drafter's config is held to.

    Attributes:
        depth: Its number of layers, if it tells.
        features: Those that the user names, in place of the config's.
    """

    profile: TargetProfile
    depth: int | None
    features: tuple[int, ...] | None


@dataclass(frozen=True)
class Plan:
    """How to build a network, and where its weights are.

    Attributes:
        layers: Its layers, as a model of transformers.
        build: Makes it with random weights, given `rngs` and `dtype`.
        tensors: Where the modules that such a model lacks find their weights.
        draft_ids: The size of its head.
        has_targets_embedding: Whether an embedding that it stores is a copy of its target's.
    """

    layers: TextModel
    build: Callable[..., DraftNetwork]
    tensors: Mapping[str, Source]
    draft_ids: int
    has_targets_embedding: bool = True


def class_names(settings: Settings) -> str:
    """Those under `architectures`, in lower case."""
    return str(settings.stated.get("architectures")).lower()


def read_layers(settings: Settings, target: Target) -> TextModel:
    """The drafter's layers, once its own keys have been read. They must fit the target."""
    own = (
        settings.section("transformer_layer_config") if SPECULATORS in settings.stated else settings
    )
    if own is settings and "llama" in class_names(settings):
        # SpecForge builds Llama's layer from a copy of the target's config, of whatever family.
        own.stated = {**own.stated, "model_type": "llama"}
        own.drop("max_window_layers", "decoder_sparse_step")
        if own.get("use_sliding_window") is False:
            own.drop("sliding_window")
    kind = own.choice("model_type", _LAYER_KINDS)
    # speculators gives windows to Llama's layers too.
    window = windows(own, lambda _: False) if kind == "llama" and own is not settings else None
    width = settings.size("target_hidden_size", own.size("hidden_size"))
    _require("hidden size", width, target.profile.hidden_width)
    _require("vocabulary size", own.size("vocab_size"), target.profile.vocab_size)
    if settings.get("num_target_layers") is not None and target.depth is not None:
        _require("number of layers", settings.size("num_target_layers"), target.depth)
    for section in (settings, own):
        section.drop(*_HARMLESS)
    layers = from_transformers(own, {})
    settings.report_unread()
    config = replace(layers.config, tied_head=False, window=window or layers.config.window)
    return layers._replace(config=config)


def read_features(
    name: str,
    ids: JsonValue,
    target: Target,
    usual: Callable[[int], list[int]] | None,
    *,
    inputs: bool,
) -> tuple[int, ...]:
    """The target's layers whose outputs a drafter reads.

    Args:
        name: The key that states them.
        ids: Its value.
        usual: Gives the ids, if none are stated, from the target's depth.
        inputs: Whether the ids are those of the layers that take the features in.
    """
    if target.features is not None:
        name, ids, inputs = "target_layers", target.features, False
    elif ids is None:
        if usual is None or target.depth is None:
            raise ValueError(f"it has no {name}; pass target_layers")
        ids = usual(target.depth)
    features = as_features(name, ids, first=0 if inputs else EMBEDDING)
    if target.depth is not None and max(features) >= target.depth:
        raise ValueError(f"{name} must be within the target's {target.depth} layers; got {ids}")
    return features


def spread_inputs(depth: int) -> list[int]:
    """EAGLE-3's choice of layers, which speculators makes for every method."""
    return [2, depth // 2, depth - 3]


def _require(size: str, stated: int, found: int) -> None:
    if stated != found:
        raise ValueError(
            f"it was made for another target, whose {size} is {stated}; this one's is {found}"
        )
