"""Checkpoints as they are published: adapters, quantised weights and sampling defaults."""

import json

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec as js
from tests.checkpoints.families import logits_of, random_model
from tests.checkpoints.files import EMBEDDING, llama_tensors, random_tensors, write_llama
from tests.models.tiny import full_pass, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAYER, PEFT = "model.layers.0.", "base_model.model."
QUERY, DOWN, HEAD = f"{LAYER}self_attn.q_proj", f"{LAYER}mlp.down_proj", "lm_head.weight"


def factors(module, rank, outputs, inputs):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return random_tensors({f"{PEFT}{module}.lora_{x}.weight": shapes[x] for x in shapes})


def product(pair):
    down, up = pair.values()
    return up @ down


@pytest.fixture
def adapt(tmp_path):
    """Writes a base and an adapter of it, and returns the adapter's folder."""

    def write(tensors, **config):
        write_llama(tmp_path / "base")
        folder = tmp_path / "adapter"
        folder.mkdir(exist_ok=True)
        usual = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "base")}
        usual |= {"r": 2, "lora_alpha": 6, "use_dora": False, "lora_dropout": 0.1}
        (folder / "adapter_config.json").write_text(json.dumps(usual | config))
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    return write


@pytest.fixture
def assert_holds(tmp_path):
    def check(model, changed, **config):
        write_llama(tmp_path / "wanted", config, llama_tensors() | changed)
        chex.assert_trees_all_close(model, js.load_model(tmp_path / "wanted"), atol=1e-5)

    return check


@pytest.mark.parametrize(("stabilised", "scales"), [(False, (3, 2.5)), (True, (6 / 2**0.5, 5))])
def test_an_adapter_is_merged(adapt, assert_holds, tmp_path, stabilised, scales):
    query, down = factors(QUERY, 2, 24, 24), factors(DOWN, 4, 24, 8)
    norm = np.arange(24, dtype=np.float32)
    folder = adapt(
        query | down | {f"{PEFT}model.norm.weight": norm},
        use_rslora=stabilised,
        rank_pattern={"proj": 9, r"layers\.\d\.mlp.down_proj": 4},  # The first is no whole name.
        alpha_pattern={"^model.layers.0.mlp.*": 10, "down_proj": 99},
        modules_to_save=["norm"],
    )
    base, changed = llama_tensors(), {"model.norm.weight": norm}
    for module, pair, scale in zip((QUERY, DOWN), (query, down), scales, strict=True):
        changed[f"{module}.weight"] = base[f"{module}.weight"] + np.float32(scale) * product(pair)
    assert_holds(js.load_model(tmp_path / "base", adapter=folder), changed)
    assert_holds(js.load_model(folder), changed)
    (folder / "config.json").write_bytes((tmp_path / "base/config.json").read_bytes())
    assert_holds(js.load_model(folder), changed)


def test_an_adapter_is_kept_unmerged(adapt, tmp_path):
    query, down = factors(QUERY, 2, 24, 24), factors(DOWN, 4, 24, 8)
    folder = adapt(query | down, rank_pattern={"down_proj": 4})
    policy, tokens = js.load_model(folder, merge=False), np.arange(6)[None]
    wanted = full_pass(js.load_model(folder), tokens)
    np.testing.assert_allclose(full_pass(policy, tokens), wanted, atol=1e-4)
    chex.assert_trees_all_equal(policy.without_lora(), js.load_model(tmp_path / "base"))
    held = policy.layers[0].attention.qkv.lora.parts["q_proj"]
    chex.assert_trees_all_equal((held.a[...], held.b[...]), tuple(query.values()))

    with pytest.raises(ValueError, match="merge=False needs an adapter"):
        js.load_model(tmp_path / "base", merge=False)
    with pytest.raises(ValueError, match=r"merge=False takes only .* such as .*lm_head"):
        js.load_model(adapt(query | factors("lm_head", 2, 10, 24)), merge=False)


def test_experts_that_are_adapted_one_by_one(adapt, tmp_path):
    """As under transformers 4. Only some are adapted here, and with different ranks."""
    rng, experts = np.random.default_rng(0), f"{LAYER}mlp.experts"
    base = {key: x for key, x in llama_tensors().items() if ".mlp." not in key}
    shapes = {f"{LAYER}self_attn.{x}_norm.weight": (6,) for x in "qk"}
    shapes |= {f"{experts}.gate_up_proj": (3, 8, 24), f"{experts}.down_proj": (3, 24, 4)}
    shapes[f"{LAYER}mlp.gate.weight"] = 3, 24
    base |= {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    up, other = factors(f"{experts}.0.up_proj", 2, 4, 24), factors(f"{experts}.2.up_proj", 1, 4, 24)
    down = factors(f"{experts}.1.down_proj", 2, 24, 4)
    folder = adapt(up | other | down, rank_pattern={"2.up_proj": 1})
    config = {"model_type": "qwen3_moe", "num_key_value_heads": 4}
    config |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
    write_llama(tmp_path / "base", config, base)
    base[f"{experts}.gate_up_proj"][0, 4:] += 3 * product(up)
    base[f"{experts}.gate_up_proj"][2, 4:] += 6 * product(other)
    base[f"{experts}.down_proj"][1] += 3 * product(down)
    write_llama(tmp_path / "wanted", config, base)
    wanted = js.load_model(tmp_path / "wanted")
    chex.assert_trees_all_close(js.load_model(folder), wanted, atol=1e-5)
    policy, tokens = js.load_model(folder, merge=False), np.arange(10)[None]
    np.testing.assert_allclose(full_pass(policy, tokens), full_pass(wanted, tokens), atol=1e-3)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("phi3", {"target_modules": "all-linear"}),
        ("gemma4_unified_text", {"target_modules": ["q_proj", "k_proj"]}),
        ("qwen3_next", {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba"]}),
        ("qwen3_moe", {"target_modules": ["v_proj", "gate_proj", "up_proj", "down_proj", "gate"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_adapters_of_peft_give_its_logits(tmp_path, torch, transformers, kind, targets):
    import peft

    theirs, tokens = random_model(torch, transformers, kind), np.arange(8)[None]
    theirs.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets)
    theirs = peft.get_peft_model(theirs, config)
    theirs.save_pretrained(tmp_path / "adapter")
    wanted = logits_of(torch, theirs, tokens)
    for merge in (True, False):
        model = js.load_model(tmp_path / "base", adapter=tmp_path / "adapter", merge=merge)
        np.testing.assert_allclose(full_pass(model, tokens), wanted, atol=2e-4)
    assert np.abs(full_pass(model.without_lora(), tokens) - wanted).max() > 0.01


def test_an_adapter_of_one_tied_table_unties_them(adapt, assert_holds):
    table, untied = llama_tensors()[EMBEDDING], {"tie_word_embeddings": False}
    head = factors("lm_head", 2, 10, 24)
    assert_holds(js.load_model(adapt(head)), {HEAD: table + 3 * product(head)}, **untied)
    shapes = {"A": (2, 10), "B": (24, 2)}
    pair = random_tensors({f"{PEFT}model.embed_tokens.lora_embedding_{x}": shapes[x] for x in "AB"})
    model = js.load_model(adapt(pair | {f"{PEFT}model.embed_tokens.base_layer.weight": table}))
    assert_holds(model, {HEAD: table, EMBEDDING: table + 3 * product(pair).T}, **untied)
    both = {PEFT + EMBEDDING: -table, PEFT + HEAD: -table}
    assert_holds(js.load_model(adapt(both)), {EMBEDDING: -table})


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type must be one of LORA; got 'IA3'"),
        ({"use_dora": True}, {}, "use_dora must be off"),
        ({"target_parameters": "down_proj"}, {}, "target_parameters must be a list"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication must be off"),
        ({"init_lora_weights": "pissa"}, {}, "leaves the base model alone; got 'pissa'"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type must be CAUSAL_LM"),
        ({"rank_pattern": {"(": 2}}, {}, "must be a regular expression"),
        ({"r": 3}, {}, r"lora_A.weight .* must have shape \(3, 24\)"),
        ({"base_model_name_or_path": None}, {}, r"use load_model\(base, adapter="),
        ({}, factors("model.layers.1.mlp.up_proj", 2, 8, 24), "no place for, such as .*layers.1"),
    ],
)
def test_other_adapters_are_refused(adapt, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        js.load_model(adapt(factors(QUERY, 2, 24, 24) | tensors, **config))


def test_an_adapter_needs_safetensors_and_a_base_of_transformers(adapt, tmp_path):
    folder = adapt(factors(QUERY, 2, 24, 24))
    js.save_model(tiny_model(), tmp_path / "saved")
    with pytest.raises(ValueError, match="adapter needs a checkpoint of transformers"):
        js.load_model(tmp_path / "saved", adapter=folder)
    with pytest.raises(ValueError, match="is an adapter too"):
        js.load_model(folder, adapter=folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never pickles"):
        js.load_model(folder)


@pytest.mark.parametrize(
    ("stated", "wanted"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}, (0.6, 20, 0.95)),
        ({"do_sample": True, "repetition_penalty": 1.0, "top_k": None}, ()),
        ({"min_p": 0.1}, (1, None, None, 0.1)),
        ({"do_sample": False, "temperature": 0.6}, (0,)),
        ({"eos_token_id": 2}, (0,)),
    ],
)
def test_sampling_defaults(tmp_path, stated, wanted):
    write_llama(tmp_path, stated)
    assert js.load_sampling_params(tmp_path) == js.SamplingParams(*wanted)
    write_llama(tmp_path, {"temperature": 9})
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    assert js.load_sampling_params(tmp_path) == js.SamplingParams(*wanted)


def test_sampling_defaults_that_cannot_be_kept(adapt, tmp_path):
    folder, file = adapt(factors(QUERY, 2, 24, 24)), tmp_path / "base/generation_config.json"
    file.write_text('{"temperature": 0.7, "repetition_penalty": 1.1}')
    with pytest.warns(UserWarning, match=r"repetition_penalty = 1\.1"):
        assert js.load_sampling_params(folder) == js.SamplingParams(0.7)
    file.write_text('{"top_p": 1.5}')
    with pytest.raises(ValueError, match="cannot be used: top_p must be from 0 to 1"):
        js.load_sampling_params(folder)
