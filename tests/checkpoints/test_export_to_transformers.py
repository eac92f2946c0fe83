"""What transformers computes from an export of each family."""

import json

import chex
import jax
import numpy as np
import pytest

import jaxspec as js
from tests.checkpoints.families import (
    FAMILIES,
    LONG_ROPE,
    MULTIMODAL,
    VARIANTS,
    YARN,
    logits_of,
    random_model,
    random_multimodal,
)
from tests.checkpoints.files import stored_tensors
from tests.models.random_weights import random_lora
from tests.models.tiny import full_pass

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error:.*its config:UserWarning")]

TOKENS = np.random.default_rng(0).integers(3, 40, (1, 24))
CASES = {kind: (kind, {}) for kind in FAMILIES}
CASES |= {f"{kind}, a variant": (kind, changes) for kind, changes in VARIANTS.items()}
CASES |= {
    "gpt2": ("gpt2", {"num_key_value_heads": None, "intermediate_size": None}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5, "hidden_size": 30, "head_dim": 8}),
    "qwen2 with yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    "phi3 with long-rope": ("phi3", {"partial_rotary_factor": None, **LONG_ROPE}),
}
# One for each way in which projections are stored.
ADAPTED = ("gpt2", "phi3", "qwen3_moe", "gpt_oss", "qwen3_next", "gemma3", "gemma4_unified")


def load_theirs(folder, auto):
    theirs, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return theirs


def assert_exported_whole(model, source, out):
    """Negated weights show that each tensor comes from the model, and is no copy."""
    tensors = stored_tensors(source)
    js.export_model(model, out / "same", like=source)
    chex.assert_trees_all_equal(stored_tensors(out / "same"), tensors, strict=True)
    js.export_model(jax.tree.map(np.negative, model), out / "negated", like=source)
    negated = stored_tensors(out / "negated")
    assert negated.keys() == tensors.keys()
    return {key for key in tensors if not np.array_equal(negated[key], -tensors[key])}


@pytest.mark.parametrize("name", CASES)
def test_each_family(name, tmp_path, torch, transformers):
    (kind, changes), source = CASES[name], tmp_path / "source"
    original = random_model(torch, transformers, kind, **changes)
    original.save_pretrained(source, save_original_format="variant" not in name)
    model = js.load_model(source, context_length=128)
    assert assert_exported_whole(model, source, tmp_path) == set()

    js.export_model(model, tmp_path / "alone", shard_bytes=20_000)
    theirs = load_theirs(tmp_path / "alone", transformers.AutoModelForCausalLM)
    assert theirs.config.architectures == [type(theirs).__name__]
    # Other tests hold our logits to the original's.
    wanted = logits_of(torch, original, TOKENS)
    np.testing.assert_allclose(logits_of(torch, theirs, TOKENS), wanted, atol=1e-5)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_towers_of_a_multimodal_checkpoint_are_copied(kind, tmp_path, torch, transformers):
    source = tmp_path / "source"
    random_multimodal(torch, transformers, kind).save_pretrained(source)
    copied = assert_exported_whole(js.load_model(source), source, tmp_path)
    assert copied
    assert not [key for key in copied if "language_model" in key or "lm_head" in key]
    before, after = (stored_tensors(folder) for folder in (source, tmp_path / "negated"))
    assert all(np.array_equal(before[key], after[key]) for key in copied)


def test_learned_positions_that_loading_cut_off_are_copied(tmp_path, torch, transformers):
    kind, changes = CASES["gpt2"]
    random_model(torch, transformers, kind, **changes).save_pretrained(tmp_path / "source")
    short = js.load_model(tmp_path / "source", context_length=8)
    copied = assert_exported_whole(short, tmp_path / "source", tmp_path)
    assert copied == {"transformer.wpe.weight"}


@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_merged_and_alone(name, tmp_path, torch, transformers):
    from peft import PeftModel

    source, auto = tmp_path / "source", transformers.AutoModelForCausalLM
    if name in MULTIMODAL:
        base = random_multimodal(torch, transformers, name)
        auto = transformers.AutoModelForImageTextToText
    else:
        base = random_model(torch, transformers, CASES[name][0], **CASES[name][1])
    base.save_pretrained(source)
    model = random_lora(js.load_model(source), rank=2, alpha=6)
    wanted = full_pass(model, TOKENS)
    assert np.abs(wanted - logits_of(torch, base, TOKENS)).max() > 0.1

    js.export_model(model, tmp_path / "merged", like=source)
    merged = load_theirs(tmp_path / "merged", auto)
    np.testing.assert_allclose(logits_of(torch, merged, TOKENS), wanted, atol=2e-4)
    if name == "gemma4_unified":  # Its values are its keys, which an adapter cannot undo.
        assert js.load_model(tmp_path / "merged").config == model.config
        with pytest.raises(ValueError, match=r"two copies of layers\.1\.self_attn\.k_proj"):
            js.export_model(model, tmp_path / "adapter", like=source, adapter_only=True)
        return
    js.export_model(model, tmp_path / "adapter", like=source, adapter_only=True)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    np.testing.assert_allclose(logits_of(torch, adapted, TOKENS), wanted, atol=2e-4)

    loaded = js.load_model(tmp_path / "adapter", merge=False)
    js.export_model(loaded, tmp_path / "again", like=tmp_path / "adapter", adapter_only=True)
    before, after = (stored_tensors(tmp_path / folder) for folder in ("adapter", "again"))
    assert any(".experts." in key for key in before) == any(x.experts for x in model.layers)
    if name != "qwen3_next":  # Its queries and gates each get a copy of the one stored `a`.
        chex.assert_trees_all_equal(after, before, strict=True)


def test_the_toy_model_and_its_bytes(tmp_path, torch, transformers):
    model, text = js.toy_pair()[1], "def café(x):\n\treturn '€' \x00"
    js.export_model(model, tmp_path)
    ids = js.ByteTokenizer().encode(text)
    for tokenizer in (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        js.load_tokenizer(tmp_path),
    ):
        assert (tokenizer.encode(text), tokenizer.decode(ids)) == (ids, text)
        assert tokenizer.vocab_size == 256
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": None}
    theirs = logits_of(torch, load_theirs(tmp_path, transformers.AutoModelForCausalLM), [ids])
    np.testing.assert_allclose(theirs, full_pass(model, np.array([ids])), atol=1e-4)


def test_a_hub_model(tmp_path, transformers):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    js.export_model(js.load_model(name), tmp_path, like=name, shard_bytes=10**8)
    ours, wanted = stored_tensors(tmp_path), load_file(hf_hub_download(name, "model.safetensors"))
    assert ours.keys() == wanted.keys()
    assert all(ours[key].tobytes() == wanted[key].tobytes() for key in wanted)
    chat = [{"role": "user", "content": "Hello"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    assert theirs == js.load_tokenizer(name).encode_chat(chat)
    assert js.load_sampling_params(tmp_path) == js.load_sampling_params(name)
