"""Mixtures of experts."""

from collections.abc import Callable

import numpy as np

from jaxspec.checkpoints.architectures.architecture import (
    LLAMA_TENSORS,
    Architecture,
    TensorRule,
    WeightRequest,
    gate_and_up,
)
from jaxspec.checkpoints.architectures.common import (
    all_but_every,
    attention_bias,
    decoder,
    depth,
    window_size,
    windows,
)
from jaxspec.checkpoints.settings import ConfigReader, first_stated
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import ExpertsConfig


def qwen_experts(settings: ConfigReader, *, renormalise: bool, shared: bool) -> ExpertsConfig:
    return ExpertsConfig(
        num_experts=_num_experts(settings),
        num_chosen=settings.size("num_experts_per_tok"),
        width=settings.size("moe_intermediate_size"),
        renormalise=renormalise,
        shared_width=settings.size("shared_expert_intermediate_size") if shared else 0,
    )


def qwen_mlps(settings: ConfigReader, *, shared: bool) -> list[int | ExpertsConfig]:
    """Experts in every `decoder_sparse_step`th layer, but for the `mlp_only_layers`."""
    experts = qwen_experts(settings, renormalise=settings.flag("norm_topk_prob"), shared=shared)
    skipped = all_but_every(settings.size("decoder_sparse_step", 1))
    dense = settings.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise settings.refusal("mlp_only_layers", "a list of layers")
    width = settings.size("intermediate_size")
    return [width if skipped(i) or i in dense else experts for i in range(depth(settings))]


def expert_tensors(module: str) -> dict[str, TensorRule]:
    """The rules for experts that are stored one by one under `module`, or all in one tensor."""

    def stack(request: WeightRequest, whole: str, each: Callable[[str], np.ndarray]) -> np.ndarray:
        if f"{request.prefix}{module}.0.down_proj.weight" not in request.tensors:
            return request.tensor(f"{module}.{whole}", *request.shape)
        return np.stack([each(f"{module}.{index}") for index in range(request.shape[0])])

    def up(request: WeightRequest) -> np.ndarray:
        count, rows, columns = request.shape

        def halves(expert: str) -> np.ndarray:
            names = (f"{expert}.{half}_proj.weight" for half in ("gate", "up"))
            return np.concatenate([request.tensor(name, rows // 2, columns) for name in names])

        stacked = stack(request, "gate_up_proj", halves).reshape(count, 2, -1, columns)
        return stacked.swapaxes(1, 2).reshape(request.shape)

    def down(request: WeightRequest) -> np.ndarray:
        def one(expert: str) -> np.ndarray:
            return request.tensor(f"{expert}.down_proj.weight", *request.shape[1:])

        return stack(request, "down_proj", one)

    return {"experts.up": up, "experts.down": down}


QWEN_EXPERT_TENSORS = expert_tensors("mlp.experts") | {
    "experts.router": "mlp.gate",
    "experts.shared.up": gate_and_up("mlp.shared_expert"),
    "experts.shared.down": "mlp.shared_expert.down_proj",
    "experts.shared_gate": "mlp.shared_expert_gate",
}


def _num_experts(settings: ConfigReader) -> int:
    return settings.size(
        first_stated((settings, "num_local_experts"), (settings, "num_experts"))[1]
    )


def _qwen3_moe(settings: ConfigReader) -> TransformerConfig:
    settings.get("max_window_layers")  # Unlike the dense model's, every layer has the window.
    settings.accept("use_qk_norm", True)
    settings.accept("qkv_bias", False)
    settings.accept("shared_expert_intermediate_size", 0)
    return decoder(
        settings,
        qk_norm=True,
        window=window_size(settings, settings.flag("use_sliding_window")),
        mlps=qwen_mlps(settings, shared=False),
        **attention_bias(settings),
    )


def _gpt_oss(settings: ConfigReader) -> TransformerConfig:
    settings.get("initial_context_length")  # The rotary settings state it again.
    _, chosen = first_stated((settings, "num_experts_per_tok"), (settings, "experts_per_token"))
    experts = ExpertsConfig(
        num_experts=_num_experts(settings),
        num_chosen=settings.size(chosen, 4),
        width=settings.size("intermediate_size"),
        clamp=settings.number("swiglu_limit", 7.0),
        sharpness=settings.number("swiglu_alpha", ExpertsConfig.sharpness),
    )
    return decoder(
        settings,
        window=windows(settings, all_but_every(2)),
        sink_logits=True,
        mlps=[experts] * depth(settings),
        mlp_bias=True,
        **attention_bias(settings),
    )


def _inputs_first(name: str) -> TensorRule:
    """The rule for gpt-oss's experts, which are stored `[experts, inputs, outputs]`."""

    def assemble(request: WeightRequest) -> np.ndarray:
        if request.kind == ".bias":
            return request.tensor(f"{name}_bias", *request.shape)
        count, outputs, inputs = request.shape
        return request.tensor(name, count, inputs, outputs).swapaxes(1, 2)

    return assemble


BY_MODEL_TYPE = {
    "gpt_oss": Architecture(
        "GptOss",
        _gpt_oss,
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "rope_theta": 150_000,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        LLAMA_TENSORS
        | {
            "attention.sink_logits": "self_attn.sinks",
            "experts.router": "mlp.router",
            "experts.up": _inputs_first("mlp.experts.gate_up_proj"),
            "experts.down": _inputs_first("mlp.experts.down_proj"),
        },
    ),
    "qwen3_moe": Architecture(
        "Qwen3Moe",
        _qwen3_moe,
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "num_experts_per_tok": 8,
        },
        LLAMA_TENSORS | QWEN_EXPERT_TENSORS,
    ),
}
