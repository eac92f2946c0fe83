"""How an architecture of transformers maps onto the one `Transformer`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxspec.checkpoints.architectures.sources import LLAMA_TENSORS, Source
from jaxspec.checkpoints.settings import Settings
from jaxspec.core.types import JsonObject
from jaxspec.models.network.config import TransformerConfig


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
