"""Float32 logits and greedy tokens, beside transformers on the same checkpoints."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec as js
from tests.models.tiny import extend, full_pass
from tests.xla_effort import run_as_users_do

pytestmark = pytest.mark.hub

NO_WARNING = pytest.mark.filterwarnings("error:.*its config:UserWarning")
KEY, GREEDY = jax.random.key(0), js.SamplingParams(temperature=0)
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
GPT2_SIZES = {"vocab_size": 50, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 64}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}, "head_dim": 16}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
ARCHITECTURES = {
    "llama": ("llama", {"num_key_value_heads": 4}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama 3": ("llama", rope("llama3", **SCALED, low_freq_factor=0.5, high_freq_factor=2.0)),
    "linear rope": ("llama", rope("linear", factor=2.0) | {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen2 with yarn": ("qwen2", rope("yarn", **SCALED)),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu"}),
}


def look_up(bigrams, tokens):
    return jax.nn.one_hot(bigrams[tokens], len(bigrams))


def greedy(theirs, torch, prompt, count):
    output = theirs.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def random_model(torch, transformers, kind, changes):
    sizes = GPT2_SIZES if kind == "gpt2" else SIZES
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in theirs.parameters():  # Biases start at 0 and norms at 1, which would hide them.
        weight += 0.2 * torch.randn_like(weight)
    return theirs


@NO_WARNING
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tiny_checkpoint(name, tmp_path, torch, transformers):
    kind, changes = ARCHITECTURES[name]
    theirs = random_model(torch, transformers, kind, changes)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens = np.random.default_rng(0).integers(3, 50, (1, 32))
    wanted = theirs(torch.tensor(tokens)).logits.numpy()

    model = js.load_model(tmp_path)
    cache = model.init_cache(1, 32)
    for start in range(0, 32, 8):
        cache, logits = extend(model, cache, tokens[:, start : start + 8], 8)
        np.testing.assert_allclose(logits, wanted[:, start : start + 8], atol=1e-4)

    if name == kind:  # Once an architecture: the loop takes longer to compile than all the above.
        prompt = tokens[0, :8].tolist()
        ours = js.generate(KEY, model, [prompt], GREEDY, max_new_tokens=12)
        assert ours.to_lists(include_eos=True) == [greedy(theirs, torch, prompt, 12)]


def yarn(**settings):
    return {"rope_parameters": {"type": "yarn", **SCALED, **settings}, "rope_theta": 500.0}


LAYERS = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
# What is typed into the config of a saved model, and a tensor that is then taken out.
EDITS = {
    "tied, with another head": ("llama", {"tie_word_embeddings": True}, None),
    "tied, with the head alone": (
        "llama",
        {"tie_word_embeddings": True},
        "model.embed_tokens.weight",
    ),
    "mistral with layer types": ("mistral", LAYERS, None),
    "llama with layer types": ("llama", LAYERS, None),
    "qwen2 with layer types": ("qwen2", LAYERS | {"use_sliding_window": True}, None),
    "gpt2 with a synonym": ("gpt2", {"num_attention_heads": 2}, None),
    "dynamic": ("llama", rope("dynamic", factor=2.0), None),
    "yarn past its length": ("llama", yarn() | {"max_position_embeddings": 16}, None),
    "yarn with its length outside": (
        "llama",
        yarn() | {"original_max_position_embeddings": 64},
        None,
    ),
    "yarn without a factor": ("llama", yarn(factor=None, truncate=False, beta_fast=2), None),
    "yarn with a reversed ramp": ("llama", yarn(beta_fast=0.1, mscale=2, mscale_all_dim=1), None),
    "llama 3 with a step": (
        "llama",
        rope("llama3", **SCALED, low_freq_factor=1, high_freq_factor=0.2),
        None,
    ),
}


@pytest.mark.filterwarnings("ignore:.*its config:UserWarning")
@pytest.mark.parametrize("name", EDITS)
def test_edited_checkpoint(name, tmp_path, torch, transformers):
    kind, changes, absent = EDITS[name]
    sizes = {} if kind == "gpt2" else {"head_dim": 16}
    random_model(torch, transformers, kind, sizes).save_pretrained(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    kept = {key: tensor for key, tensor in load_file(weights).items() if key != absent}
    save_file(kept, weights, {"format": "pt"})

    tokens = np.random.default_rng(0).integers(3, 50, (1, 32))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    wanted = theirs(torch.tensor(tokens), use_cache=False).logits.numpy()
    np.testing.assert_allclose(js.load_model(tmp_path)(tokens), wanted, atol=1e-4)


@NO_WARNING
@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_real_checkpoint(name, torch, transformers):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, tokenizer = js.load_model(name), js.load_tokenizer(name)
    prompts = [
        tokenizer.encode("The three primary colours are"),
        tokenizer.encode("def add(a, b):"),
    ]
    if tokenizer.has_chat_template:
        prompts[1] = tokenizer.encode_chat([{"role": "user", "content": "What is 2 + 2?"}])
    wanted = [greedy(theirs, torch, prompt, 16) for prompt in prompts]

    tokens = np.array([prompts[1] + wanted[1]])
    # In float32, their own rounding of GPT-2's large logits would be as great as ours.
    logits = theirs.double()(torch.tensor(tokens)).logits.numpy()
    error = np.asarray(run_as_users_do(full_pass, model, tokens)) - logits
    np.testing.assert_allclose(error, 0, atol=1e-3)
    # Most of the error is a shift of a whole row, which changes no probability.
    shift = error.mean(axis=-1, keepdims=True)
    np.testing.assert_allclose(error - shift, 0, atol=5e-4)
    np.testing.assert_array_less(abs(shift), 1e-5 * abs(logits).max(axis=-1, keepdims=True))

    # SmolLM2 has no smaller sibling; a table of the wanted text's bigrams is right only at times.
    bigrams = np.zeros(model.vocab_size, np.int32)
    bigrams[tokens[0, :-1]] = tokens[0, 1:]
    draft = js.FunctionModel(look_up, model.vocab_size, weights=bigrams)
    if name == GPT2:
        draft = js.load_model("distilbert/distilgpt2")
    for drafter in (None, js.ModelDrafter(draft, length=3)):
        ours = js.generate(KEY, model, prompts, GREEDY, max_new_tokens=16, drafter=drafter)
        assert ours.to_lists(include_eos=True) == wanted
    assert 0 < ours.stats.acceptance_rate < 1


def test_tokenizer(transformers):
    ours, theirs = js.load_tokenizer(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = "Ça coûte 5 € , isn't it ?\n\n"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(np.array([*ours.encode(text), theirs.eos_token_id, 60_000])) == text
    chat = [{"role": "user", "content": text}]
    wanted = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(chat) == wanted
    with pytest.raises(ValueError, match="messages must be a list"):
        ours.encode_chat(text)
    with pytest.raises(ValueError, match="gpt2 has no chat template"):
        js.load_tokenizer(GPT2).encode_chat(chat)
