"""Qwen's hybrids, which have Gated DeltaNet layers between their attention layers."""

from dataclasses import replace

import numpy as np

from jaxspec.checkpoints.architectures.architecture import (
    LLAMA_TENSORS,
    Architecture,
    WeightRequest,
    interleave,
    pack_qkv,
    qkv_rows,
)
from jaxspec.checkpoints.architectures.common import (
    LINEAR,
    all_but_every,
    attention_bias,
    decoder,
    depth,
    layers_of_type,
)
from jaxspec.checkpoints.architectures.experts import (
    QWEN_EXPERT_TENSORS,
    qwen_experts,
    qwen_mlps,
)
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonValue
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import DeltaNetConfig


def _hybrid(settings: ConfigReader, **fields: JsonValue) -> TransformerConfig:
    if not settings.flag("attn_output_gate", True):
        raise settings.refusal("attn_output_gate", "true")
    settings.choice("output_gate_type", ("silu", "swish"), "silu")
    settings.accept("mlp_only_layers", [])
    settings.accept("mamba_ssm_dtype", "float32")
    delta_net = DeltaNetConfig(
        num_key_heads=settings.size("linear_num_key_heads", 16),
        num_value_heads=settings.size("linear_num_value_heads", 32),
        key_dim=settings.size("linear_key_head_dim", 128),
        value_dim=settings.size("linear_value_head_dim", 128),
        conv_size=settings.size("linear_conv_kernel_dim", 4),
    )
    usual = all_but_every(settings.size("full_attention_interval", 4))
    recurrent = layers_of_type(settings, LINEAR, usual)
    fields |= {"norm_offset": True, "qk_norm": True, "attention_gate": True}
    config = decoder(settings, **fields, **attention_bias(settings))
    return replace(config, mixers=[delta_net if each else config.attention for each in recurrent])


def _qwen3_5_moe(settings: ConfigReader) -> TransformerConfig:
    settings.accept("norm_topk_prob", True)
    experts = qwen_experts(settings, renormalise=True, shared=True)
    return _hybrid(settings, mlps=[experts] * depth(settings), mlp_width=experts.width)


def _qwen3_next(settings: ConfigReader) -> TransformerConfig:
    return _hybrid(settings, mlps=qwen_mlps(settings, shared=True))


def _queries_and_gates(request: WeightRequest) -> np.ndarray:
    """`[2, rows, ...]`, from the one projection that has a query and a gate for each head."""
    rows, columns = qkv_rows(request)[0], request.shape[1:]
    both = request.rows("self_attn.q_proj", 2 * rows)
    return both.reshape(request.config.num_heads, 2, -1).swapaxes(0, 1).reshape(2, rows, *columns)


def _qkv(request: WeightRequest) -> np.ndarray:
    key, value = (request.rows(f"self_attn.{x}_proj", qkv_rows(request)[1]) for x in "kv")
    return pack_qkv(request, _queries_and_gates(request)[0], key, value)


def _delta_net(request: WeightRequest) -> DeltaNetConfig:
    mixer = request.config.mixer(request.layer)
    assert isinstance(mixer, DeltaNetConfig)
    return mixer


def _by_key_head(request: WeightRequest, channels: np.ndarray) -> np.ndarray:
    """Groups by key head the rows that are stored as all queries, all keys, then all values."""
    net = _delta_net(request)
    keys = net.num_key_heads * net.key_dim
    return interleave(np.split(channels, [keys, 2 * keys]), net.num_key_heads)


def _convolution(request: WeightRequest) -> np.ndarray:
    channels, size = request.shape
    return _by_key_head(
        request, request.tensor("linear_attn.conv1d.weight", channels, 1, size)[:, 0]
    )


def _four_projections(request: WeightRequest) -> np.ndarray:
    net = _delta_net(request)
    heads, values = net.num_key_heads, net.num_value_heads
    sizes = {"qkv": heads * net.channels, "z": values * net.value_dim, "b": values, "a": values}
    qkv, *rest = (request.rows(f"linear_attn.in_proj_{x}", rows) for x, rows in sizes.items())
    return interleave([_by_key_head(request, qkv), *rest], heads)


def _two_projections(request: WeightRequest) -> np.ndarray:
    net = _delta_net(request)
    sizes = {"qkvz": request.shape[0] - 2 * net.num_value_heads, "ba": 2 * net.num_value_heads}
    parts = [request.rows(f"linear_attn.in_proj_{x}", rows) for x, rows in sizes.items()]
    return interleave(parts, net.num_key_heads)


_QWEN3_5 = Architecture(
    "Qwen3_5(Text)?",
    _hybrid,
    {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    LLAMA_TENSORS
    | QWEN_EXPERT_TENSORS
    | {
        "attention.qkv": _qkv,
        "attention.gate": lambda request: _queries_and_gates(request)[1],
        "delta_net.inputs": _four_projections,
        "delta_net.convolution": _convolution,
        "delta_net.log_rate": "linear_attn.A_log",
        "delta_net.step_bias": "linear_attn.dt_bias",
        "delta_net.norm": "linear_attn.norm",
        "delta_net.output": "linear_attn.out_proj",
    },
    unused=r"(visual|mtp)\..*",
    partial_rotary=True,
)

BY_MODEL_TYPE = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        classes="Qwen3_5Moe(Text)?",
        read=_qwen3_5_moe,
        defaults=_QWEN3_5.defaults | {"num_key_value_heads": 2, "num_experts_per_tok": 8},
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        classes="Qwen3Next",
        read=_qwen3_next,
        defaults=_QWEN3_5.defaults
        | {"num_key_value_heads": 2, "num_experts_per_tok": 10, "norm_topk_prob": True},
        tensors={**_QWEN3_5.tensors, "delta_net.inputs": _two_projections},
    ),
}
