"""Reads the configs of EAGLE-3, and of the multi-token prediction (MTP) in Qwen's hybrids."""

import functools
from dataclasses import replace

from jaxspec.checkpoints.drafters.common import (
    SPECULATORS_TYPE,
    Known,
    Plan,
    read_features,
    read_layers,
    spread_inputs,
)
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.settings import ConfigReader, first_stated
from jaxspec.core.model import Model
from jaxspec.models.drafting.eagle import EagleNetwork, MtpNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.transformer import Transformer

_INPUTS, _OUTPUTS = "eagle_aux_hidden_state_layer_ids", "target_layer_ids"
NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
# ModelOpt's switches, and the value that each has in EAGLE-3.
_MODELOPT = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
}
MTP_KINDS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
_MTP_TENSORS = {
    "layers": "mtp.layers",
    "norm": "mtp.norm",
    "projection": "mtp.fc",
    "token_norm": "mtp.pre_fc_norm_embedding",
    "state_norm": "mtp.pre_fc_norm_hidden",
}


def plan_eagle(settings: ConfigReader, known: Known) -> Plan:
    """EAGLE-3 or 3.1, as its authors, SpecForge, ModelOpt, speculators or DeepSpec store it."""
    extra = settings.section("eagle_config")

    def flag(key: str, default: bool = False) -> bool:
        place, _ = first_stated((extra, key), (settings, key))
        return default if place.get(key) is None else place.flag(key)

    for key, implemented in ({"use_aux_hidden_state": True} | _MODELOPT).items():
        if extra.get(key) not in (None, implemented):
            raise extra.refusal(key, str(implemented).lower())
    extra.get("parallel_draft_heads_num_layers")  # With one step there are no such heads.

    norms = {key: flag(key) for key in NORMS}
    has_midlayer = "midlayer.hidden_norm.weight" in known.tensors
    if has_midlayer and "_torchspec_version" not in settings.stated:
        # In SpecForge this key only puts the norm before the head. No norm is ever fed back.
        norms |= {"norm_output": False, "norm_before_head": flag("norm_output", True)}
    if has_midlayer or _states_targets_depth(settings, known):
        _keep_one_layer(settings)

    features = _read_eagle_features(settings, extra, known)
    extra.report_unread()
    usual_ids = 32_000 if SPECULATORS_TYPE in settings.stated else known.profile.vocab_size
    draft_ids, trained = settings.size("draft_vocab_size", usual_ids), flag("embed_requires_grad")
    layers = read_layers(settings, known)
    return Plan(
        functools.partial(EagleNetwork, known.profile, layers.config, features, **norms),
        draft_ids,
        layers,
        {"projection": "fc", "joint_norm": "input_norm", "state_norm": "layers.0.hidden_norm"}
        | {f"feature_norms.{i}": f"fc_norm.{i}" for i in range(len(features))},
        has_targets_embedding=not trained,
    )


def _states_targets_depth(settings: ConfigReader, known: Known) -> bool:
    """Whether `num_hidden_layers` was copied from the target, by a drafter with one layer."""
    has_second_layer = "layers.1.mlp.down_proj.weight" in known.tensors
    stated = settings.stated.get("num_hidden_layers")
    return stated is not None and stated == known.depth and not has_second_layer


def _keep_one_layer(settings: ConfigReader) -> None:
    """EAGLE's and SpecForge's code builds one layer, whatever number the config states."""
    settings.override(num_hidden_layers=1)
    if isinstance(kinds := settings.stated.get("layer_types"), list):
        settings.override(layer_types=kinds[:1])


def _read_eagle_features(
    settings: ConfigReader, extra: ConfigReader, known: Known
) -> tuple[int, ...]:
    section, key = first_stated((settings, _OUTPUTS), (extra, _INPUTS), (settings, _INPUTS))
    ids = section.get(key) or None
    # Under `eagle_config`, ModelOpt's ids mean outputs. So do others' if the first is 1, which
    # is SGLang's rule.
    is_modelopt = not _MODELOPT.keys().isdisjoint(extra.stated)
    are_outputs = section is extra and isinstance(ids, list) and (is_modelopt or ids[0] == 1)
    inputs = key == _INPUTS and not are_outputs
    return read_features(key, ids, known, spread_inputs, inputs=inputs)


def is_shaped_like(model: TextModel, target: Model) -> bool:
    """Whether the checkpoint may be the target's. A smaller one of its family is a draft model."""
    sizes = ("vocab_size", "width", "num_layers")
    return isinstance(target, Transformer) and all(
        getattr(model.config, size) == getattr(target.config, size) for size in sizes
    )


def plan_mtp(model: TextModel, target: Model) -> Plan:
    """The MTP layer of a hybrid. It has the model's MLP, and always full attention."""
    if model.settings.size("mtp_num_hidden_layers", 1) != 1:
        raise model.settings.refusal("mtp_num_hidden_layers", "1")
    if model.settings.flag("mtp_use_dedicated_embeddings"):
        raise model.settings.refusal("mtp_use_dedicated_embeddings", "false")
    one_layer = {"num_layers": 1, "mixers": None, "mlps": [model.config.mlp(-1)], "window": None}
    config = replace(model.config, tied_head=False, **one_layer)
    build = functools.partial(MtpNetwork, TargetProfile.of(target), config)
    return Plan(build, config.vocab_size, model._replace(config=config), _MTP_TENSORS)
