"""Each architecture's logits and greedy tokens, beside transformers' on random checkpoints."""

import json
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec as js
from tests.checkpoints.families import (
    FAMILIES,
    LONG_ROPE,
    MULTIMODAL,
    VARIANTS,
    logits_of,
    random_model,
    random_multimodal,
)
from tests.models.tiny import full_pass

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error:.*its config:UserWarning")]

KEY, GREEDY = jax.random.key(0), js.SamplingParams(temperature=0)
TOKENS = np.random.default_rng(0).integers(3, 40, (1, 24))
PROMPT, NEW = 12, 12


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cribber:
    """Knows the text. Of its tree, the second child and that one's second child are right."""

    text: jax.Array
    max_depth = 3

    def init(self, target, sequences):
        return ()

    def prefill(self, state, *_):
        return state

    update = prefill

    def propose(self, state, context):
        ahead = self.text[context.root_position[:, None] + jnp.array([0, 1, 1, 2, 2, 3])]
        tokens = (ahead + jnp.array([0, 1, 0, 1, 0, 1])) % context.target.vocab_size
        return js.DraftTree(tokens, jnp.array([[-1, 0, 0, 2, 2, 4]]), jnp.array([6]), 3)


def assert_same_logits(torch, theirs, model, tokens=TOKENS):
    wanted = logits_of(torch, theirs, tokens)
    np.testing.assert_allclose(full_pass(model, tokens), wanted, atol=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_and_greedy_tokens(kind, tmp_path, torch, transformers):
    theirs = random_model(torch, transformers, kind)
    theirs.save_pretrained(tmp_path)
    model = js.load_model(tmp_path)
    prompt = TOKENS[:, :PROMPT]
    text = theirs.generate(torch.tensor(prompt), max_new_tokens=NEW, do_sample=False).numpy()
    assert_same_logits(torch, theirs, model, text)

    wanted = jax.nn.log_softmax(logits_of(torch, theirs, text)[0, PROMPT - 1 : -1]).max(axis=-1)
    sizes = {"max_new_tokens": NEW, "capacity": NEW, "prompt_capacity": PROMPT}
    for drafter in (None, Cribber(jnp.asarray(text[0]))):
        out = js.generate(KEY, model, prompt, GREEDY, drafter=drafter, logprobs=True, **sizes)
        assert out.to_lists() == text[:, PROMPT:].tolist()
        np.testing.assert_allclose(out.raw_logprobs[0], wanted, atol=1e-4)
    assert out.stats.rounds == NEW // 3

    js.save_model(model, tmp_path / "saved")
    chex.assert_trees_all_equal(js.load_model(tmp_path / "saved"), model)


@pytest.mark.parametrize("kind", VARIANTS)
def test_variant(kind, tmp_path, torch, transformers):
    theirs = random_model(torch, transformers, kind, **VARIANTS[kind])
    theirs.save_pretrained(tmp_path, save_original_format=False)  # All experts in one tensor.
    assert_same_logits(torch, theirs, js.load_model(tmp_path))


def test_long_rope_takes_its_factors_from_the_context_length(tmp_path, torch, transformers):
    theirs = random_model(torch, transformers, "phi3", partial_rotary_factor=None, **LONG_ROPE)
    theirs.save_pretrained(tmp_path)
    short, long = js.load_model(tmp_path), js.load_model(tmp_path, context_length=128)
    assert_same_logits(torch, theirs, short, TOKENS[:, :16])
    assert_same_logits(torch, theirs, long)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(kind, tmp_path, torch, transformers):
    theirs = random_multimodal(torch, transformers, kind)
    theirs.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    tensors, one = load_file(weights), np.ones(1, np.float32)
    if kind.startswith("qwen"):
        tensors["mtp.fc.weight"] = one
    if kind == "gemma4":  # As published: with what would make the keys of a layer that shares.
        tensors["model.language_model.layers.3.self_attn.k_proj.weight"] = one
    save_file(tensors, weights)
    assert_same_logits(torch, theirs, js.load_model(tmp_path))

    save_file(tensors | {"model.language_model.layers.0.extra.weight": one}, weights)
    with pytest.raises(ValueError, match=r"no place for, such as .*layers\.0\.extra"):
        js.load_model(tmp_path)


OLDER_LAYOUTS = {
    "gemma3_text": {
        "rope_theta": 900,
        "rope_local_base_freq": 30,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    },
    "olmo3": {"rope_theta": 500_000, "rope_scaling": FAMILIES["olmo3"]["rope_scaling"]},
    "gemma4_text": {"global_head_dim": 16},
}


@pytest.mark.parametrize("kind", OLDER_LAYOUTS)
def test_a_config_in_the_layout_that_was_published(kind, tmp_path, torch, transformers):
    random_model(torch, transformers, kind).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    stated = json.loads(path.read_text())
    for key in ("rope_parameters", "per_layer_config", *["layer_types"] * (kind == "gemma3_text")):
        stated.pop(key, None)
    path.write_text(json.dumps(stated | OLDER_LAYOUTS[kind]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_logits(torch, theirs, js.load_model(tmp_path))
