"""EAGLE-3 and 3.1, as their authors, speculators and DeepSpec store them."""

import functools
from dataclasses import replace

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
from jaxspec.core.model import Model
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.drafting.mtp import MtpNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.transformer import Transformer

_INPUTS, _OUTPUTS = "eagle_aux_hidden_state_layer_ids", "target_layer_ids"
_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")


def plan_eagle(settings: Settings, target: Target) -> Plan:
    extra = settings.section("eagle_config")

    def flag(key: str) -> bool:
        return first_stated((extra, key), (settings, key))[0].flag(key)

    if not extra.flag("use_aux_hidden_state", True):
        raise extra.refusal("use_aux_hidden_state", "true")
    norms = {key: flag(key) for key in _NORMS}

    section, key = first_stated((settings, _OUTPUTS), (extra, _INPUTS), (settings, _INPUTS))
    ids = section.get(key)
    # Under `eagle_config`, some mean outputs. As SGLang does, we know those by their first id.
    inputs = key == _INPUTS and not (section is extra and isinstance(ids, list) and ids[:1] == [1])
    features = read_features(key, ids, target, spread_inputs, inputs=inputs)
    extra.report_unread()

    usual_ids = 32_000 if SPECULATORS in settings.stated else target.profile.vocab_size
    draft_ids, trained = settings.size("draft_vocab_size", usual_ids), flag("embed_requires_grad")
    layers = read_layers(settings, target)
    return Plan(
        layers,
        functools.partial(EagleNetwork, target.profile, layers.config, features, **norms),
        {"projection": "fc", "joint_norm": "input_norm", "state_norm": "layers.0.hidden_norm"}
        | {f"feature_norms.{i}": f"fc_norm.{i}" for i in range(len(features))},
        draft_ids,
        has_targets_embedding=not trained,
    )


MTP_KINDS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
MTP_TENSORS = {
    "layers": "mtp.layers",
    "norm": "mtp.norm",
    "projection": "mtp.fc",
    "token_norm": "mtp.pre_fc_norm_embedding",
    "state_norm": "mtp.pre_fc_norm_hidden",
}


def is_shaped_like(model: TextModel, target: Model) -> bool:
    """Whether the checkpoint may be the target's. A smaller one of its family is a draft model."""
    sizes = ("vocab_size", "width", "num_layers")
    return isinstance(target, Transformer) and all(
        getattr(model.config, size) == getattr(target.config, size) for size in sizes
    )


def plan_mtp(model: TextModel, target: Model) -> Plan:
    """One layer of the model's own kind, which always attends."""
    if model.settings.size("mtp_num_hidden_layers", 1) != 1:
        raise model.settings.refusal("mtp_num_hidden_layers", "1")
    if model.settings.flag("mtp_use_dedicated_embeddings"):
        raise model.settings.refusal("mtp_use_dedicated_embeddings", "false")
    one_layer = {"num_layers": 1, "mixers": None, "mlps": [model.config.mlp(-1)], "window": None}
    config = replace(model.config, tied_head=False, **one_layer)
    build = functools.partial(MtpNetwork, TargetProfile.of(target), config)
    return Plan(model._replace(config=config), build, MTP_TENSORS, config.vocab_size)
