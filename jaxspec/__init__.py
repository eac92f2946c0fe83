"""Exact sampling and speculative decoding for JAX. What is not exported here is private."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxspec.core.drafter import DraftContext, Drafter, TargetPass
from jaxspec.core.keys import Role, draw_keys, request_keys
from jaxspec.core.model import Block, Model, ModelOutput
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.beam import beam_search
from jaxspec.decoding.beam_results import Beams
from jaxspec.decoding.forward import forward_tokens
from jaxspec.decoding.loop import decode, generate
from jaxspec.decoding.many import Completion, generate_many
from jaxspec.decoding.output import Generation, Stats
from jaxspec.decoding.reading import Chunk
from jaxspec.decoding.requests import Request
from jaxspec.decoding.rescore import rescore
from jaxspec.decoding.round import Round, step
from jaxspec.decoding.slots import replace_rows
from jaxspec.decoding.start import init
from jaxspec.decoding.state import DecodingState
from jaxspec.decoding.stream import stream
from jaxspec.decoding.text import TextStream
from jaxspec.drafters.model import ModelDrafter
from jaxspec.models.attention import tree_attention
from jaxspec.models.config import TransformerConfig
from jaxspec.models.cursor_model import CursorModel
from jaxspec.models.function_model import FunctionModel
from jaxspec.models.kv_cache import KVCache, LayerCache, PendingKV
from jaxspec.models.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from jaxspec.ops import BackendInfo, backend_info
from jaxspec.processors.bad_words import BadWords
from jaxspec.processors.bias import LogitBias
from jaxspec.processors.min_length import MinLength
from jaxspec.processors.no_repeat import NoRepeatNgram
from jaxspec.processors.penalties import Penalties
from jaxspec.processors.replay import process_logits
from jaxspec.processors.top_p_decay import TopPDecay
from jaxspec.sampling import (
    Candidates,
    Sample,
    TokenLogprobs,
    keep_tokens,
    mask_logits,
    min_p,
    probs,
    sample,
    softmax,
    sorted_candidates,
    token_logprobs,
    top_k,
    top_p,
)
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.match import verify_match
from jaxspec.speculation.rejection import verify_rejection

if TYPE_CHECKING:
    from jaxspec.models.loading import load_model
    from jaxspec.models.saving import save_model
    from jaxspec.models.toy import toy_pair
    from jaxspec.models.transformer import Transformer

# These need Flax, so they are imported on first use.
_LAZY = {
    "Transformer": "jaxspec.models.transformer",
    "load_model": "jaxspec.models.loading",
    "save_model": "jaxspec.models.saving",
    "toy_pair": "jaxspec.models.toy",
}

__all__ = [
    "BackendInfo",
    "BadWords",
    "Beams",
    "Block",
    "ByteTokenizer",
    "Candidates",
    "Chunk",
    "Completion",
    "CursorModel",
    "DecodingState",
    "DraftContext",
    "DraftTree",
    "Drafter",
    "FinishReason",
    "FunctionModel",
    "Generation",
    "KVCache",
    "LayerCache",
    "LogitBias",
    "MinLength",
    "Model",
    "ModelDrafter",
    "ModelOutput",
    "NoRepeatNgram",
    "Penalties",
    "PendingKV",
    "Processor",
    "Request",
    "Role",
    "Round",
    "Sample",
    "SamplingParams",
    "Sequences",
    "Stats",
    "Stop",
    "TargetPass",
    "TextStream",
    "TokenLogprobs",
    "Tokenizer",
    "TopPDecay",
    "Transformer",
    "TransformerConfig",
    "Verdict",
    "Verifier",
    "accept_drafts",
    "backend_info",
    "beam_search",
    "decode",
    "draw_keys",
    "forward_tokens",
    "generate",
    "generate_many",
    "init",
    "keep_tokens",
    "load_model",
    "load_tokenizer",
    "mask_logits",
    "min_p",
    "probs",
    "process_logits",
    "replace_rows",
    "request_keys",
    "rescore",
    "sample",
    "save_model",
    "softmax",
    "sorted_candidates",
    "step",
    "stream",
    "token_logprobs",
    "top_k",
    "top_p",
    "toy_pair",
    "tree_attention",
    "verify_match",
    "verify_rejection",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
