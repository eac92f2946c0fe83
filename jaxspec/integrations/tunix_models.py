# pyright: reportMissingImports=false
"""Turns tunix's own models into `Transformer`s that compute the same function."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import qwix
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from tunix.models.gemma.model import Gemma
from tunix.models.gemma3.model import Gemma3
from tunix.models.llama3.model import Llama3
from tunix.models.qwen3.model import Qwen3

from jaxspec.checkpoints.weights import as_dtype, fill_weights
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.types import PyTree
from jaxspec.models.lora import with_adapters
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, ExpertsConfig
from jaxspec.models.network.lora import Factors, LoRA
from jaxspec.models.network.transformer import Transformer

TunixModel: TypeAlias = Qwen3 | Llama3 | Gemma | Gemma3

_LLAMA_THETA = 1e6  # tunix's Llama3 rotates by this, whatever its config's `rope_theta` is.
_GEMMA_THETA, _GEMMA_EPS = 1e4, 1e-6
# Each norm of a layer, and the names that it has in tunix's Qwen3 and Llama3, or in its Gemmas.
_LLAMA_NORMS = {
    "attention_norm": "input_layernorm",
    "attention.query_norm": "attn.q_norm",
    "attention.key_norm": "attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
}
_GEMMA_NORMS = {
    "attention_norm": "pre_attention_norm",
    "attention.query_norm": "attn._query_norm",
    "attention.key_norm": "attn._key_norm",
    "attention_output_norm": "post_attention_norm post_attn_norm",
    "mlp_norm": "pre_ffw_norm",
    "mlp_output_norm": "post_ffw_norm",
}


class _Projection(NamedTuple):
    """A weight `[outputs, inputs]`, and its adapter if it has one."""

    weight: Array
    factors: Factors | None


def from_tunix(model: TunixModel, dtype: DTypeLike | None = None) -> Transformer:
    """A copy of tunix's `Qwen3`, `Llama3`, `Gemma` or `Gemma3`. qwix's LoRA stays unmerged.

    Args:
        model: Weights that qwix has quantised are widened. A vision tower is left out.
        dtype: What to hold and compute in; by default, what `model` computes in.
    """
    check_tunix_model(model)
    own: DTypeLike = getattr(model.config, "dtype", model.embedder.input_embedding.dtype)
    return _convert(*nnx.split(model), as_dtype(own if dtype is None else dtype))


def check_tunix_model(model: TunixModel) -> None:
    """Raises unless a `Transformer` can compute what `model` does."""
    if not isinstance(model, TunixModel):
        raise TypeError(
            "the model must be tunix's Qwen3, Llama3, Gemma or Gemma3, or a Transformer in an "
            f"Actor; got {type(model).__name__}"
        )
    if getattr(model.config, "attn_logits_soft_cap", None) is not None:
        raise ValueError("attn_logits_soft_cap must be None, as attention's scores have no cap")
    if any(rule.act_qtype or not isinstance(rule, qwix.LoraRule) for rule in _rules(model)):
        raise ValueError("qwix's rules must all be LoRA's, and must not quantise activations")
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        if path[0] not in ("layers", "vision_encoder") or len(path) < 5 or "router" in path:
            raise ValueError(
                "LoRA must adapt only the projections of attention and of dense MLPs; "
                f"got {'/'.join(map(str, path))}"
            )


def _config(model: TunixModel) -> TransformerConfig:
    own = model.config
    heads = {"num_kv_heads": own.num_kv_heads, "head_dim": own.head_dim}
    if isinstance(model, Gemma | Gemma3):
        attention = [layer.attn for layer in model.layers]
        fields = {
            "norm_eps": _GEMMA_EPS,
            "norm_offset": True,
            "activation": "gelu_tanh",
            "embedding_scale": own.embed_dim**0.5,
            "window": [each.sliding_window_size for each in attention],
        }
        if isinstance(model, Gemma3):
            fields |= {
                "norm_place": "both",
                "qk_norm": True,
                "attention_scale": attention[0].query_pre_attn_scalar,
                "mixers": [_gemma3_mixer(each, heads) for each in attention],
            }
        else:
            if own.use_post_attn_norm != own.use_post_ffw_norm:
                raise ValueError("use_post_attn_norm and use_post_ffw_norm must be equal")
            fields |= {
                "norm_place": "both" if own.use_post_attn_norm else "before",
                "rope_theta": _GEMMA_THETA,
                "logit_cap": own.final_logit_softcap,
            }
    else:
        fields = {"norm_eps": own.norm_eps, "rope_theta": _LLAMA_THETA}
        if isinstance(model, Qwen3):
            fields |= {"qk_norm": True, "rope_theta": own.rope_theta}
        if count := getattr(own, "num_experts", None):
            chosen, width = own.num_experts_per_tok, own.hidden_dim
            experts = ExpertsConfig(num_experts=count, num_chosen=chosen, width=width)
            fields["mlps"] = [experts] * own.num_layers
    return TransformerConfig(
        vocab_size=model.embedder.input_embedding.shape[0],
        context_length=MAX_TOKENS,  # tunix's models state none.
        width=own.embed_dim,
        num_layers=len(model.layers),
        num_heads=own.num_heads,
        mlp_width=own.hidden_dim,
        tied_head=not hasattr(model, "lm_head"),
        **heads,
        **fields,
    )


def _gemma3_mixer(attention: PyTree, heads: dict[str, int]) -> AttentionConfig:
    scaling = (1 / attention.rope_scale_factor,) * (attention.head_dim // 2)
    return AttentionConfig(**heads, rope_theta=attention.rope_base_frequency, rope_scaling=scaling)


def _converted(graph: PyTree, state: nnx.State, dtype: DTypeLike) -> Transformer:
    model = nnx.merge(graph, state)
    config, rules = _config(model), _rules(model)
    weights = {"embedding": _value(model.embedder.input_embedding)}
    weights["norm.weight"], adapters = _norm_weight(model.final_norm), {}
    if not config.tied_head:
        weights["unembedding"] = _projection(model.lm_head, rules).weight
    for index, layer in enumerate(model.layers):
        prefix, modules = f"layers.{index}.", nnx.iter_modules(layer)
        by_name = {".".join(map(str, path)): module for path, module in modules}
        for ours, theirs in (_GEMMA_NORMS if config.norm_offset else _LLAMA_NORMS).items():
            for name in by_name.keys() & theirs.split():
                weights[f"{prefix}{ours}.weight"] = _norm_weight(by_name[name])
        for name, groups, parts in _fused_projections(layer, config, rules):
            weights[f"{prefix}{name}.weight"] = _fuse([x.weight for x in parts.values()], groups)
            if factors := {own: part.factors for own, part in parts.items() if part.factors}:
                layout = tuple((own, len(part.weight) // groups) for own, part in parts.items())
                adapters[prefix + name] = LoRA(factors, layout)
    skeleton = jax.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))
    filled = fill_weights(skeleton, lambda name, _: weights[name].astype(dtype))
    return with_adapters(filled, adapters)


_convert = jit(_converted, static_argnames="dtype")


def _fused_projections(
    layer: PyTree, config: TransformerConfig, rules: Sequence[qwix.LoraRule]
) -> Iterator[tuple[str, int, dict[str, _Projection]]]:
    """Each weight of our layer: its name, its number of groups of rows, and the parts of each."""

    def split(module: PyTree, count: int) -> list[_Projection]:
        weight, factors = _projection(module, rules)
        if factors is None:
            return [_Projection(part, None) for part in jnp.split(weight, count)]
        pairs = zip(jnp.split(weight, count), jnp.split(factors.b[...], count), strict=True)
        return [_Projection(part, Factors(factors.a[...], b, factors.scale)) for part, b in pairs]

    attention, mlp = layer.attn, layer.mlp
    if hasattr(attention, "q_proj"):
        qkv = [_projection(getattr(attention, f"{x}_proj"), rules) for x in "qkv"]
    elif attention.use_qkv_einsum:
        qkv = split(attention.qkv_einsum, 3)
    else:
        qkv = [_projection(attention.q_einsum, rules), *split(attention.kv_einsum, 2)]
    output = attention.o_proj if hasattr(attention, "o_proj") else attention.attn_vec_einsum
    names = "q_proj", "k_proj", "v_proj"
    yield "attention.qkv", config.num_kv_heads, dict(zip(names, qkv, strict=True))
    yield "attention.output", config.width, {"o_proj": _projection(output, rules)}

    kind = "mlp" if config.mlps is None else "experts"
    gate, up, down = (_projection(x, rules) for x in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    yield f"{kind}.up", config.mlp_width, {"gate_proj": gate, "up_proj": up}
    yield f"{kind}.down", config.width, {"down_proj": down}
    if kind == "experts":
        yield "experts.router", 1, {"router": _projection(mlp.router, rules)}


def _projection(module: PyTree, rules: Sequence[qwix.LoraRule]) -> _Projection:
    """Reads tunix's `Einsum`, an `nnx.Linear`, or the experts' bare `[E, inputs, outputs]`."""
    if isinstance(module, nnx.Variable):
        return _Projection(_value(module).mT, None)
    name, operation = ("w", "einsum") if hasattr(module, "w") else ("kernel", "dot_general")
    inputs, own, _ = re.split(",|->", getattr(module, "einsum_str", "I,IO->O"))
    stored, summed = _value(getattr(module, name)), [i for i, x in enumerate(own) if x in inputs]
    width = math.prod(stored.shape[axis] for axis in summed)
    weight = jnp.moveaxis(stored, summed, range(-len(summed), 0)).reshape(-1, width)
    if not hasattr(module, f"{name}_lora_a"):
        return _Projection(weight, None)
    path = "/".join(map(str, module.qwix_path))
    rule = next(
        rule
        for rule in rules
        if re.fullmatch(rule.module_path, path) and operation in (rule.op_names or [operation])
    )
    a, b = (getattr(module, f"{name}_lora_{x}")[...].astype(jnp.float32) for x in "ab")
    a, b = a.reshape(-1, rule.rank).T, b.reshape(rule.rank, -1).T
    return _Projection(weight, Factors(a, b, rule.alpha / rule.rank))


def _fuse(weights: Sequence[Array], groups: int) -> Array:
    """Cuts each weight's rows into `groups`, and joins them group by group."""
    *experts, _, inputs = weights[0].shape
    grouped = [weight.reshape(*experts, groups, -1, inputs) for weight in weights]
    return jnp.concatenate(grouped, axis=-2).reshape(*experts, -1, inputs)


def _norm_weight(norm: PyTree) -> Array:
    return (norm.w if hasattr(norm, "w") else norm.scale)[...]


def _value(weight: PyTree) -> Array:
    return weight[...] if isinstance(weight, nnx.Variable) else qwix.dequantize(weight.value.array)


def _rules(model: TunixModel) -> Sequence[qwix.LoraRule]:
    """The rules that qwix was applied with. It keeps an adapter's `alpha` nowhere else."""
    provider = getattr(model, "_qwix_provider", None)
    return () if provider is None else provider._rules
