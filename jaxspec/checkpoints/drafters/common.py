"""Reads the parts of a config that the published drafters share."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

from jaxspec.checkpoints.architectures.architecture import TensorRule
from jaxspec.checkpoints.architectures.common import windows
from jaxspec.checkpoints.checkpoint import OWN_SECTION
from jaxspec.checkpoints.hf_config import TextModel, from_transformers
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonValue
from jaxspec.models.drafting.draft_network import EMBEDDING, DraftNetwork, as_features
from jaxspec.models.drafting.target_profile import TargetProfile

SPECULATORS_TYPE = "speculators_model_type"
"""The key that marks a config of speculators."""

_LAYER_KINDS = ("llama", "mistral", "qwen2", "qwen3")
# Keys about how a drafter was made and trained. `architectures` has been read by then.
_HARMLESS = (
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version"),
    *("speculators_config", "speculators_version", "has_no_defaults_at_init"),
    *("target_model_name_or_path", "target_model_type", "draft_num_hidden_layers"),
    *("ttt_length", "step_loss_decay", "num_anchors"),
    OWN_SECTION,  # `load_network` reads this.
    "tie_word_embeddings",  # The tensors tell whether there is a head.
    "num_aux_hidden_states",  # For vLLM. The list of the target's layers tells the same.
)


@dataclass(frozen=True)
class Known:
    """What is known about a drafter and its target, besides the drafter's config.

    Attributes:
        profile: The target's profile.
        depth: The target's number of layers, if it is a `Transformer`.
        embedding_scale: What such a target multiplies its embeddings by.
        features: The layers that the user names, in place of the config's.
        tensors: The names of the drafter's stored tensors.
    """

    profile: TargetProfile
    depth: int | None = None
    embedding_scale: float = 1.0
    features: tuple[int, ...] | None = None
    tensors: Container[str] = ()


@dataclass(frozen=True)
class Plan:
    """How to build a network, and where its weights are stored.

    Attributes:
        build: Makes the network with random weights, given `rngs` and `dtype`.
        draft_ids: The size of its head.
        layers: Its layers, as a model of transformers; None if its tensors have our names.
        tensors: The rules for the modules that such a model lacks.
        has_targets_embedding: Whether an embedding that it stores is a copy of its target's.
    """

    build: Callable[..., DraftNetwork]
    draft_ids: int
    layers: TextModel | None = None
    tensors: Mapping[str, TensorRule] = field(default_factory=dict)
    has_targets_embedding: bool = True

    @property
    def text_model(self) -> TextModel | None:
        """`layers`, with the rules for all of the network's modules."""
        if self.layers is None:
            return None
        usual = self.layers.architecture
        return self.layers._replace(
            architecture=replace(usual, tensors={**usual.tensors, **self.tensors})
        )


def class_names(settings: ConfigReader) -> str:
    """The class names under `architectures`, in lower case."""
    return str(settings.stated.get("architectures")).lower()


def layer_settings(settings: ConfigReader) -> ConfigReader:
    """The part of a config that describes the layers. speculators gives that a section."""
    is_nested = SPECULATORS_TYPE in settings.stated
    return settings.section("transformer_layer_config") if is_nested else settings


def read_layers(settings: ConfigReader, known: Known) -> TextModel:
    """The drafter's layers, which must fit the target. Call this after reading its other keys."""
    own = layer_settings(settings)
    if own is settings and "llama" in class_names(settings):
        # SpecForge builds Llama's layer from a copy of the target's config, of whatever family.
        own.override(model_type="llama")
        own.drop("max_window_layers", "decoder_sparse_step")
        if own.get("use_sliding_window") is False:
            own.drop("sliding_window")
    kind = own.choice("model_type", _LAYER_KINDS)
    # speculators gives windows to Llama's layers too.
    window = windows(own, lambda _: False) if kind == "llama" and own is not settings else None
    width = settings.size("target_hidden_size", own.size("hidden_size"))
    _require("hidden size", width, known.profile.hidden_width)
    _require("vocabulary size", own.size("vocab_size"), known.profile.vocab_size)
    if settings.get("num_target_layers") is not None and known.depth is not None:
        _require("number of layers", settings.size("num_target_layers"), known.depth)
    own.accept("position_embedding_type", "rope")
    for section in (settings, own):
        section.drop(*_HARMLESS)
    layers = from_transformers(own, {})
    settings.report_unread()
    config = replace(layers.config, tied_head=False, window=window or layers.config.window)
    return layers._replace(config=config)


def read_features(
    name: str,
    ids: JsonValue,
    known: Known,
    usual: Callable[[int], list[int]] | None,
    *,
    inputs: bool,
) -> tuple[int, ...]:
    """The target's layers whose outputs a drafter reads.

    Args:
        name: The key that states them.
        ids: Its value.
        usual: Gives the ids, if none are stated, from the target's depth.
        inputs: Whether id `i` means the input of layer `i`, and not its output.
    """
    if known.features is not None:
        name, ids, inputs = "target_layers", known.features, False
    elif ids is None:
        if usual is None or known.depth is None:
            raise ValueError(f"it has no {name}; pass target_layers")
        ids = usual(known.depth)
    features = as_features(name, ids, first=0 if inputs else EMBEDDING)
    if known.depth is not None and max(features) >= known.depth:
        raise ValueError(f"{name} must be within the target's {known.depth} layers; got {ids}")
    return features


def spread_inputs(depth: int) -> list[int]:
    """The layers whose inputs EAGLE-3 reads by default, as does every method in speculators."""
    return [2, depth // 2, depth - 3]


def _require(size: str, stated: int, found: int) -> None:
    if stated != found:
        raise ValueError(
            f"it was made for another target, whose {size} is {stated}; this one's is {found}"
        )
