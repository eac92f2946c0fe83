"""How an architecture of transformers maps onto `Transformer`: its config, and its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.core.types import JsonObject
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig


class Reader(Protocol):
    """Floating-point tensors, by name."""

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray: ...


@dataclass(frozen=True)
class WeightRequest:
    """A `Transformer` weight that is to be assembled, with access to its layer's stored tensors.

    Attributes:
        kind: `".weight"`, `".bias"`, or empty for a weight that stands alone.
        prefix: What stands before the names of this layer's tensors.
        transposed: Whether matrices are stored `[inputs, outputs]`.
        partial_rotary: As in `Architecture`.
    """

    shape: tuple[int, ...]
    kind: str
    layer: int
    config: TransformerConfig
    settings: ConfigReader
    tensors: Reader
    prefix: str
    transposed: bool
    partial_rotary: bool

    @property
    def attention(self) -> AttentionConfig:
        mixer = self.config.mixer(self.layer)
        assert isinstance(mixer, AttentionConfig)
        return mixer

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """This layer's tensor `name`."""
        return self.tensors.read(self.prefix + name, shape)

    def rows(self, module: str, count: int) -> np.ndarray:
        """The weight or bias of the stored `module`, which has `count` rows."""
        if self.transposed:
            return self.tensor(module + self.kind, *self.shape[1:], count).T
        return self.tensor(module + self.kind, count, *self.shape[1:])


TensorRule: TypeAlias = str | Callable[[WeightRequest], np.ndarray]
"""Where a weight comes from: a stored module with the same layout, or a function to assemble it."""


def interleave(parts: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's rows into `groups`, and joins them group by group."""
    columns = parts[0].shape[1:]
    grouped = [part.reshape(groups, -1, *columns) for part in parts]
    return np.concatenate(grouped, axis=1).reshape(-1, *columns)


def qkv_rows(request: WeightRequest) -> tuple[int, int]:
    """How many rows make the queries, and how many the keys or the values."""
    head_dim = request.attention.head_dim
    return request.config.num_heads * head_dim, request.attention.num_kv_heads * head_dim


def pack_qkv(
    request: WeightRequest, query: np.ndarray, key: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """The fused projection of a `Transformer`, from the three that are stored."""
    parts = [_in_rotary_order(request, query), _in_rotary_order(request, key), value]
    return interleave(parts, request.attention.num_kv_heads)


def separate_qkv(request: WeightRequest, value: str = "self_attn.v_proj") -> np.ndarray:
    queries, keys = qkv_rows(request)
    query = request.rows("self_attn.q_proj", queries)
    if request.attention.keys_from is not None:
        return query
    return pack_qkv(
        request, query, request.rows("self_attn.k_proj", keys), request.rows(value, keys)
    )


def stacked_qkv(module: str) -> TensorRule:
    """The rule for a `module` that has all the queries' rows, then the keys', then the values'."""

    def assemble(request: WeightRequest) -> np.ndarray:
        borders = np.cumsum(qkv_rows(request))
        return pack_qkv(request, *np.split(request.rows(module, request.shape[0]), borders))

    return assemble


def head_norm(module: str) -> TensorRule:
    """The rule for the norm of queries or of keys."""
    return lambda request: _in_rotary_order(request, request.rows(module, request.shape[0]))


def gate_and_up(mlp: str) -> TensorRule:
    """The rule for the two first projections of the gated `mlp`."""

    def assemble(request: WeightRequest) -> np.ndarray:
        width = request.shape[0] // 2
        return interleave([request.rows(f"{mlp}.{x}_proj", width) for x in ("gate", "up")], width)

    return assemble


def _in_rotary_order(request: WeightRequest, heads: np.ndarray) -> np.ndarray:
    """Reorders each head so that partly rotated pairs lie half a head apart, as whole heads' do.

    Queries and keys move alike, so no score changes, and attention needs just one rotation.
    """
    attention = request.attention
    if not request.partial_rotary or attention.rope_scaling is None:
        return heads
    pairs, half = np.count_nonzero(attention.rope_scaling), attention.head_dim // 2
    first, second, rest, last = np.split(np.arange(2 * half), [pairs, 2 * pairs, half + pairs])
    by_head = heads.reshape(-1, 2 * half, *heads.shape[1:])
    return by_head[:, np.concatenate([first, rest, second, last])].reshape(heads.shape)


LLAMA_TENSORS: dict[str, TensorRule] = {
    "layers": "layers",
    "embedding": "embed_tokens.weight",
    "unembedding": "lm_head.weight",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "attention.qkv": separate_qkv,
    "attention.query_norm": head_norm("self_attn.q_norm"),
    "attention.key_norm": head_norm("self_attn.k_norm"),
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": gate_and_up("mlp"),
    "mlp.down": "mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    """One `model_type`.

    Attributes:
        classes: A pattern of how the names of transformers' classes for it begin. Its first word
            is the one that an export states.
        read: Reads its config, except the rotary settings, the EOS ids and the tying of the head.
        defaults: What transformers assumes where `config.json` is silent.
        tensors: The rule for each module of a `Transformer`.
        unused: A pattern of the tensors that may be stored and take no part in the logits.
        transposed: Whether its layers store their matrices `[inputs, outputs]`.
        partial_rotary: Whether `partial_rotary_factor` rotates only the start of each head.
        local_theta: If layers with a window have their own rotary encoding, the key of its base.
        rope_synonyms: Other names that it has for kinds of rotary scaling.
        head_class: How the name of its class with a head ends.
        root: What that class puts before the names of all tensors but the head's.
    """

    classes: str
    read: Callable[[ConfigReader], TransformerConfig]
    defaults: JsonObject
    tensors: Mapping[str, TensorRule] = field(default_factory=LLAMA_TENSORS.copy)
    unused: str | None = None
    transposed: bool = False
    partial_rotary: bool = False
    local_theta: str | None = None
    rope_synonyms: Mapping[str, str] = field(default_factory=dict)
    head_class: str = "ForCausalLM"
    root: str = "model."
