"""The layer for multi-token prediction inside a checkpoint of Qwen's hybrids."""

import functools
from dataclasses import replace

from jaxspec.checkpoints.drafters.common import Plan
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.core.model import Model
from jaxspec.models.drafting.mtp import MtpNetwork
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.transformer import Transformer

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
