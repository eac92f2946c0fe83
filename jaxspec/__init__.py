"""Exact sampling and speculative decoding for JAX. What is not exported here is private."""

import importlib
from typing import TYPE_CHECKING

from jaxspec.checkpoints.sampling_defaults import load_sampling_params
from jaxspec.core.drafter import DraftContext, Drafter, TargetPass
from jaxspec.core.jax_utils.export import register_named_tuples
from jaxspec.core.keys import Role, draw_keys, request_keys
from jaxspec.core.model import Block, Model, ModelOutput
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor, ProcessorChain, ProcessorLike
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import (
    AnyArray,
    Backend,
    BoolArrayLike,
    FloatArrayLike,
    FloatLike,
    IntArrayLike,
    IntLike,
    JsonObject,
    JsonValue,
    KeyLike,
    PathLike,
    PerRow,
    PerRowBool,
    PerRowInt,
    Prompts,
    PyTree,
    TokenIds,
    VocabAxis,
)
from jaxspec.core.verifier import Verdict, Verifier
from jaxspec.decoding.beam import Beams, beam_search
from jaxspec.decoding.extend import extend
from jaxspec.decoding.generate import decode, generate, measure_costs, step
from jaxspec.decoding.options import Options
from jaxspec.decoding.output import Completion, Generation, Rollouts, Stats
from jaxspec.decoding.reading import Chunk
from jaxspec.decoding.round import Round
from jaxspec.decoding.slots import replace_rows
from jaxspec.decoding.start import init
from jaxspec.decoding.state import DecodingState
from jaxspec.decoding.stream import stream
from jaxspec.drafters.adaptive import Adaptive
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.drafters.lookahead import LookaheadDrafter
from jaxspec.drafters.medusa import MedusaDrafter
from jaxspec.drafters.model import ModelDrafter
from jaxspec.drafters.ngram import NgramDrafter
from jaxspec.drafters.recurrent import RecurrentDrafter
from jaxspec.drafters.recycling import RecyclingDrafter
from jaxspec.drafters.shared.medusa_tree import best_medusa_tree
from jaxspec.drafters.suffix import SuffixDrafter
from jaxspec.models.adapters.cursor_model import CursorModel
from jaxspec.models.adapters.function_model import FunctionModel
from jaxspec.models.adapters.recurrent_model import RecurrentModel
from jaxspec.models.caches.kv_cache import KVCache, LayerCache, PendingKV
from jaxspec.models.caches.window import Window, WindowSizes
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.attention import tree_attention
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig
from jaxspec.models.network.products import linear, rms_norm
from jaxspec.ops import BackendInfo, backend_info
from jaxspec.ops.layers.int8_heads import Int8Heads
from jaxspec.ops.layers.operands import Pages
from jaxspec.processors.bad_words import BadWords
from jaxspec.processors.bias import LogitBias
from jaxspec.processors.constraint import Constraint
from jaxspec.processors.min_length import MinLength
from jaxspec.processors.no_repeat import NoRepeatNgram
from jaxspec.processors.penalties import Penalties
from jaxspec.processors.replay import process_logits
from jaxspec.processors.thinking import ThinkingBudget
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
from jaxspec.scheduling.ledger import SchedulerStats
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request
from jaxspec.scheduling.scheduler import Scheduler
from jaxspec.scoring.rescore import rescore
from jaxspec.scoring.score import Scores, score
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.forward import forward_tokens
from jaxspec.speculation.trees import (
    ExplicitDrafts,
    MergedTree,
    compact_cache,
    format_tree,
    leaf_paths,
    mask_from_positions,
    merge_paths,
    merge_prefixes,
    pack_mask,
    parents_from_positions,
    unpack_mask,
)
from jaxspec.speculation.verifiers import (
    verify_block,
    verify_match,
    verify_rejection,
    verify_typical,
)
from jaxspec.text.chat import Messages
from jaxspec.text.replies import Tools
from jaxspec.text.streaming import TextStream
from jaxspec.text.tokenizer import (
    ByteTokenizer,
    PretrainedTokenizer,
    TextDecoder,
    Tokenizer,
    load_tokenizer,
)
from jaxspec.training.config import TrainingConfig, TrainingReport
from jaxspec.tuning.report import Trial, TuningReport
from jaxspec.tuning.search import tune

if TYPE_CHECKING:
    from jaxspec import testing as testing
    from jaxspec.checkpoints.export.model import export_model
    from jaxspec.checkpoints.head_files import load_heads, save_heads
    from jaxspec.checkpoints.loading import load_model
    from jaxspec.checkpoints.saving import save_model
    from jaxspec.checkpoints.toy import toy_heads, toy_pair
    from jaxspec.drafters.loading import load_drafter, save_drafter, toy_drafter
    from jaxspec.models.drafting.block import BlockNetwork
    from jaxspec.models.drafting.eagle import EagleNetwork, MtpNetwork
    from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
    from jaxspec.models.lora import add_lora
    from jaxspec.models.network.transformer import Transformer
    from jaxspec.models.quantize import quantize
    from jaxspec.training.distil import train_draft, train_medusa, train_recurrent
    from jaxspec.training.learner import Learner, update_drafter
    from jaxspec.training.networks import train_block, train_eagle

__version__ = "0.3.0"

register_named_tuples()

# These need Flax, so they are imported on first use.
_LAZY = {
    "BlockNetwork": "jaxspec.models.drafting.block",
    "EagleNetwork": "jaxspec.models.drafting.eagle",
    "Learner": "jaxspec.training.learner",
    "MedusaHeads": "jaxspec.models.drafting.heads",
    "MtpNetwork": "jaxspec.models.drafting.eagle",
    "RecurrentHead": "jaxspec.models.drafting.heads",
    "Transformer": "jaxspec.models.network.transformer",
    "add_lora": "jaxspec.models.lora",
    "export_model": "jaxspec.checkpoints.export.model",
    "load_drafter": "jaxspec.drafters.loading",
    "load_heads": "jaxspec.checkpoints.head_files",
    "load_model": "jaxspec.checkpoints.loading",
    "quantize": "jaxspec.models.quantize",
    "save_drafter": "jaxspec.drafters.loading",
    "save_heads": "jaxspec.checkpoints.head_files",
    "save_model": "jaxspec.checkpoints.saving",
    "toy_drafter": "jaxspec.drafters.loading",
    "toy_heads": "jaxspec.checkpoints.toy",
    "toy_pair": "jaxspec.checkpoints.toy",
    "train_block": "jaxspec.training.networks",
    "train_draft": "jaxspec.training.distil",
    "train_eagle": "jaxspec.training.networks",
    "train_medusa": "jaxspec.training.distil",
    "train_recurrent": "jaxspec.training.distil",
    "update_drafter": "jaxspec.training.learner",
}

__all__ = [
    "Adaptive",
    "AnyArray",
    "AttentionConfig",
    "Backend",
    "BackendInfo",
    "BadWords",
    "Beams",
    "Block",
    "BlockDrafter",
    "BlockNetwork",
    "BoolArrayLike",
    "ByteTokenizer",
    "Candidates",
    "Chunk",
    "Completion",
    "Constraint",
    "CursorModel",
    "DecodingState",
    "DeltaNetConfig",
    "DraftContext",
    "DraftTree",
    "Drafter",
    "EagleDrafter",
    "EagleNetwork",
    "ExpertsConfig",
    "ExplicitDrafts",
    "FinishReason",
    "FloatArrayLike",
    "FloatLike",
    "FunctionModel",
    "Generation",
    "Int8Heads",
    "IntArrayLike",
    "IntLike",
    "JsonObject",
    "JsonValue",
    "KVCache",
    "KeyLike",
    "LayerCache",
    "Learner",
    "LogitBias",
    "LookaheadDrafter",
    "MedusaDrafter",
    "MedusaHeads",
    "MergedTree",
    "Messages",
    "MinLength",
    "Model",
    "ModelDrafter",
    "ModelOutput",
    "MtpNetwork",
    "NgramDrafter",
    "NoRepeatNgram",
    "Options",
    "Pages",
    "PathLike",
    "Penalties",
    "PendingKV",
    "PerRow",
    "PerRowBool",
    "PerRowInt",
    "PretrainedTokenizer",
    "Processor",
    "ProcessorChain",
    "ProcessorLike",
    "Prompts",
    "PyTree",
    "RecurrentDrafter",
    "RecurrentHead",
    "RecurrentModel",
    "RecyclingDrafter",
    "Request",
    "Role",
    "Rollouts",
    "Round",
    "Sample",
    "SamplingParams",
    "Scheduler",
    "SchedulerStats",
    "Scores",
    "Sequences",
    "Stats",
    "Stop",
    "SuffixDrafter",
    "TargetPass",
    "TargetProfile",
    "TextDecoder",
    "TextStream",
    "ThinkingBudget",
    "TokenIds",
    "TokenLogprobs",
    "Tokenizer",
    "Tools",
    "TopPDecay",
    "TrainingConfig",
    "TrainingReport",
    "Transformer",
    "TransformerConfig",
    "Trial",
    "TuningReport",
    "Verdict",
    "Verifier",
    "VocabAxis",
    "Window",
    "WindowSizes",
    "accept_drafts",
    "add_lora",
    "backend_info",
    "beam_search",
    "best_medusa_tree",
    "compact_cache",
    "decode",
    "draw_keys",
    "export_model",
    "extend",
    "format_tree",
    "forward_tokens",
    "generate",
    "generate_many",
    "init",
    "keep_tokens",
    "leaf_paths",
    "linear",
    "load_drafter",
    "load_heads",
    "load_model",
    "load_sampling_params",
    "load_tokenizer",
    "mask_from_positions",
    "mask_logits",
    "measure_costs",
    "merge_paths",
    "merge_prefixes",
    "min_p",
    "pack_mask",
    "parents_from_positions",
    "probs",
    "process_logits",
    "quantize",
    "replace_rows",
    "request_keys",
    "rescore",
    "rms_norm",
    "sample",
    "save_drafter",
    "save_heads",
    "save_model",
    "score",
    "softmax",
    "sorted_candidates",
    "step",
    "stream",
    "token_logprobs",
    "top_k",
    "top_p",
    "toy_drafter",
    "toy_heads",
    "toy_pair",
    "train_block",
    "train_draft",
    "train_eagle",
    "train_medusa",
    "train_recurrent",
    "tree_attention",
    "tune",
    "unpack_mask",
    "update_drafter",
    "verify_block",
    "verify_match",
    "verify_rejection",
    "verify_typical",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module("jaxspec.testing")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
