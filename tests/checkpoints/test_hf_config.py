"""Every key of a transformers config is used, known to be harmless, or reported."""

import re

import pytest

from jaxspec.checkpoints.checkpoint import reading_config
from jaxspec.checkpoints.hf_config import from_transformers
from jaxspec.checkpoints.settings import ConfigReader
from tests.checkpoints.files import LLAMA

pytestmark = pytest.mark.quick

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
ORIGINAL = "original_max_position_embeddings"
BASE = LLAMA | {"num_hidden_layers": 2, "max_position_embeddings": 64}
GEMMA4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 10}
MISTRAL = {"model_type": "mistral", "sliding_window": 4}


def read(changes):
    warnings = []
    with reading_config("a model"):
        return from_transformers(ConfigReader(BASE | changes, warnings), {}).config, warnings


@pytest.mark.parametrize(
    ("changes", "fields", "warning"),
    [
        (MISTRAL | {"layer_types": [FULL, SLIDING]}, {"window": (None, 4)}, None),
        (MISTRAL | {"layer_types": None}, {"window": 4}, None),
        (MISTRAL | {"num_attention_heads": 16, "head_dim": 2}, {"num_kv_heads": 8}, None),
        (MISTRAL | {"use_sliding_window": False}, {"window": 4}, "use_sliding_window = False"),
        ({"model_type": "qwen3"}, {"head_dim": 128}, None),
        ({"model_type": "qwen3", "head_dim": None}, {"head_dim": 6}, None),
        ({"rope_scaling": YARN | {"attention_factor": 2}}, {"rope_magnitude": 2}, None),
        ({"sliding_window": 4}, {"window": None}, "sliding_window = 4"),
        ({"layer_types": [FULL, SLIDING]}, {"window": None}, "layer_types = "),
        ({"layer_types": [FULL, FULL], "sliding_window": None, "is_causal": True}, {}, None),
        (MISTRAL | {"attention_bias": True}, {"qkv_bias": False}, "attention_bias = True"),
        (MISTRAL | {"attention_bias": False}, {}, None),
        ({"logit_scale": 8, "no_rope_layers": [1]}, {}, r"logit_scale = 8, no_rope_layers = \[1\]"),
        ({"architectures": ["LlamaBidirectionalModel"]}, {}, "LlamaBidirectionalModel"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, {}, "own.Model.*never run"),
        ({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, {}, None),
        (
            {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            {"rope_theta": 1e6, "context_length": 256},
            "both rope_scaling and rope_parameters",
        ),
        (
            {"rope_scaling": YARN, "rope_theta": 500, "rope_parameters": {"rope_theta": 1e6}},
            {"rope_theta": 500},
            "both rope_theta = 500 and rope_parameters.rope_theta",
        ),
        ({"rope_theta": 500, "rope_parameters": {"rope_theta": 9}}, {"rope_theta": 9}, "both"),
        ({"rope_scaling": YARN, "rope_parameters": YARN, "rope_theta": 9}, {"rope_theta": 9}, None),
        ({"rope_scaling": YARN | {"type": "linear"}}, {}, "rope_type = 'yarn' and .*'linear'"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9}}, {}, "rope_scaling.attn_factor = 0.9"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, {}, "rope_scaling.mscale = 0.7"),
        ({"rope_scaling": {"factor": 2}}, {"rope_scaling": None}, "rope_scaling.factor = 2"),
        ({"rope_scaling": YARN | {ORIGINAL: 32}}, {"context_length": 128}, None),
        ({"rope_scaling": YARN | {ORIGINAL: 8}}, {"context_length": 64}, None),
        ({"rope_scaling": YARN | {ORIGINAL: 8}, ORIGINAL: 32}, {"context_length": 128}, "both"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"context_length": 128}, None),
        ({"rope_scaling": LLAMA3 | {ORIGINAL: 16}}, {"context_length": 64}, None),
        ({"rope_scaling": LLAMA3}, {"context_length": 512}, None),
    ],
)
def test_what_is_read_and_what_is_reported(changes, fields, warning):
    config, warnings = read(changes)
    assert {name: getattr(config, name) for name in fields} == fields
    assert re.search(warning, " ".join(warnings)) if warning else not warnings


def test_gpt2_takes_the_common_names_too():
    config, warnings = read({"model_type": "gpt2", "intermediate_size": None, "n_head": 2})
    assert (config.width, config.num_layers, config.context_length) == (24, 2, 64)
    assert config.num_heads == 4
    assert warnings == [
        "its config states both num_attention_heads = 4 and n_head = 2; the first is used"
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal must be true; got False"),
        ({"is_causal": None}, "is_causal must be true; got None"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder must be false"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config must be empty"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"model_type": "qwen2", "use_sliding_window": "no"}, "must be true or false"),
        ({"model_type": "qwen2", "layer_types": [FULL, SLIDING]}, "use_sliding_window is false"),
        (MISTRAL | {"layer_types": [FULL]}, "for each of 2 layers"),
        (MISTRAL | {"layer_types": [FULL, "chunked_attention"]}, "must be among"),
        ({"rope_parameters": {FULL: {"rope_theta": 9}}}, "all layers share one rotary encoding"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": YARN}, "must be 1.0"),
        ({"rope_theta": None}, "rope_theta must be a number; got None"),
        ({"rms_norm_eps": None}, "rms_norm_eps must be a number; got None"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        (
            GEMMA4 | {"use_bidirectional_attention": "all"},
            "use_bidirectional_attention must be off",
        ),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 2}}}, "config.1 must be no more"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "softcapping must be null"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "few enough to leave a layer of each type"),
        (
            {"model_type": "qwen3_5_text", "attn_output_gate": False},
            "attn_output_gate must be true",
        ),
        ({"model_type": "qwen3_5_text", "layer_types": [FULL, SLIDING]}, "linear_attention; got"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.5}, "leaves an even part of 6"),
        ({"model_type": "gemma3", "text_config": LLAMA}, "text_config.model_type must be one of"),
        ({"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 2}, "at most 4"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        read(changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 64, "pad_token_id": -1},
        {"_name_or_path": "a/b", "pretraining_tp": 2, "torch_dtype": "float16", "use_cache": True},
        {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}},
        {"attention_dropout": 0.1, "initializer_range": 0.02, "rope_scaling": None, "top_k": 50},
        MISTRAL | {"architectures": ["MistralForCausalLM"], "transformers_version": "4.34.0"},
        {"model_type": "qwen2", "use_mrope": False, "use_sliding_window": False},
        {"model_type": "qwen2", "sliding_window": 131072, "max_window_layers": 24},
        {"model_type": "qwen3", "attention_bias": False, "layer_types": [FULL] * 2},
    ],
)
def test_the_keys_of_published_configs_raise_no_warning(changes):
    assert read(changes)[1] == []
