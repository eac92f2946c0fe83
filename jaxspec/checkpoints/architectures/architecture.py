"""Ways to assemble one of our weights from tensors that are laid out as transformers does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np

from jaxspec.checkpoints.settings import Settings
from jaxspec.core.types import JsonObject
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig


class Reader(Protocol):
    """Floating-point tensors, by name."""

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray: ...


@dataclass(frozen=True)
class Wanted:
    """One of our weights, and the tensors of its layer.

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
    settings: Settings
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
        """The weight or bias of their `module`, which makes up `count` of our rows."""
        if self.transposed:
            return self.tensor(module + self.kind, *self.shape[1:], count).T
        return self.tensor(module + self.kind, count, *self.shape[1:])


Source: TypeAlias = str | Callable[[Wanted], np.ndarray]
"""The name of their module that is laid out as ours is, or a function that assembles ours."""


def interleave(parts: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's rows into `groups`, and joins them group by group."""
    columns = parts[0].shape[1:]
    grouped = [part.reshape(groups, -1, *columns) for part in parts]
    return np.concatenate(grouped, axis=1).reshape(-1, *columns)


def qkv_rows(wanted: Wanted) -> tuple[int, int]:
    """How many rows make the queries, and how many the keys or the values."""
    head_dim = wanted.attention.head_dim
    return wanted.config.num_heads * head_dim, wanted.attention.num_kv_heads * head_dim


def pack_qkv(wanted: Wanted, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Our one projection, from their three."""
    parts = [_in_rotary_order(wanted, query), _in_rotary_order(wanted, key), value]
    return interleave(parts, wanted.attention.num_kv_heads)


def separate_qkv(wanted: Wanted, value: str = "self_attn.v_proj") -> np.ndarray:
    queries, keys = qkv_rows(wanted)
    query = wanted.rows("self_attn.q_proj", queries)
    if wanted.attention.keys_from is not None:
        return query
    return pack_qkv(wanted, query, wanted.rows("self_attn.k_proj", keys), wanted.rows(value, keys))


def stacked_qkv(module: str) -> Source:
    """For a `module` that has all the queries' rows, then the keys', then the values'."""

    def assemble(wanted: Wanted) -> np.ndarray:
        borders = np.cumsum(qkv_rows(wanted))
        return pack_qkv(wanted, *np.split(wanted.rows(module, wanted.shape[0]), borders))

    return assemble


def head_norm(module: str) -> Source:
    """For the norm of queries or of keys."""
    return lambda wanted: _in_rotary_order(wanted, wanted.rows(module, wanted.shape[0]))


def gate_and_up(mlp: str) -> Source:
    """For the two first projections of the gated `mlp`."""

    def assemble(wanted: Wanted) -> np.ndarray:
        width = wanted.shape[0] // 2
        return interleave([wanted.rows(f"{mlp}.{x}_proj", width) for x in ("gate", "up")], width)

    return assemble


def _in_rotary_order(wanted: Wanted, heads: np.ndarray) -> np.ndarray:
    """Moves the partners of a partial rotation half a head apart, where a whole one has them.

    Queries and keys move alike, so no score changes, and attention needs just one rotation.
    """
    attention = wanted.attention
    if not wanted.partial_rotary or attention.rope_scaling is None:
        return heads
    pairs, half = np.count_nonzero(attention.rope_scaling), attention.head_dim // 2
    first, second, rest, last = np.split(np.arange(2 * half), [pairs, 2 * pairs, half + pairs])
    by_head = heads.reshape(-1, 2 * half, *heads.shape[1:])
    return by_head[:, np.concatenate([first, rest, second, last])].reshape(heads.shape)


LLAMA_TENSORS: dict[str, Source] = {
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
        classes: A pattern of how the names of transformers' classes for it begin.
        read: Its config, but for the rotary settings, the EOS ids and the tying of the head.
        defaults: What transformers assumes where `config.json` is silent.
        tensors: Where each of our modules finds its weights.
        unused: A pattern of the tensors that may be stored and take no part in the logits.
        transposed: Whether its layers store their matrices `[inputs, outputs]`.
        partial_rotary: Whether `partial_rotary_factor` rotates only the start of each head.
        local_theta: If layers with a window have their own rotary encoding, the key of its base.
        rope_synonyms: Other names that it has for kinds of rotary scaling.
    """

    classes: str
    read: Callable[[Settings], TransformerConfig]
    defaults: JsonObject
    tensors: Mapping[str, Source] = field(default_factory=LLAMA_TENSORS.copy)
    unused: str | None = None
    transposed: bool = False
    partial_rotary: bool = False
    local_theta: str | None = None
    rope_synonyms: Mapping[str, str] = field(default_factory=dict)
