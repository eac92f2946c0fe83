"""Distillation from a target that counts in a circle, which every student can learn in full."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.training import distil
from jaxspec.training.passages import read_text
from jaxspec.training.trainer import Trainer
from tests.models.tiny import SIZES
from tests.tables import VOCAB, random_model, table_model

TARGET = table_model(5.0 * np.roll(np.eye(VOCAB), 1, axis=1))
TEXT = np.arange(640) % VOCAB
CONFIG = js.TrainingConfig(steps=150, learning_rate=0.03, batch_tokens=32, passage_length=16)
SHAPE = {"mlp_width": 16}


def rounds_for_12_tokens(drafter):
    call = (jax.random.key(0), TARGET, [[3, 4]], js.SamplingParams(0))
    out = js.generate(*call, max_new_tokens=12, drafter=drafter)
    assert out.to_lists() == [TEXT[:12].tolist()]
    return int(out.stats.rounds[0])


def test_medusa_heads_learn_what_the_drafter_asks_of_them():
    heads, report = js.train_medusa(TARGET, TEXT, CONFIG, num_heads=2, **SHAPE)
    np.testing.assert_allclose(heads.accuracy[...], np.eye(16)[[0, 0]], atol=1e-6)
    np.testing.assert_allclose(report.sampled_acceptance, np.exp(5) / (np.exp(5) + 4), rtol=1e-5)
    assert (report.train_tokens, report.held_out_tokens) == (36 * 16, 4 * 14)
    assert rounds_for_12_tokens(js.MedusaDrafter(heads, tree=3)) == 4


def test_the_recurrent_head_learns_what_the_drafter_asks_of_it():
    head, report = js.train_recurrent(TARGET, TEXT, CONFIG, length=2, num_layers=1, **SHAPE)
    assert report.divergence.max() < 0.05
    assert rounds_for_12_tokens(js.RecurrentDrafter(head, paths=1, length=2)) == 4


def test_a_draft_model_learns_the_target_and_not_the_text():
    noise = np.random.default_rng(0).integers(VOCAB, size=640)
    shape = js.TransformerConfig(**SIZES | {"vocab_size": VOCAB, "num_layers": 1})
    draft, report = js.train_draft(TARGET, noise, CONFIG, draft=shape)
    assert report.sampled_acceptance[0] > 0.95
    assert draft.config == shape


def test_heads_learn_from_the_targets_answers_and_not_from_the_padding():
    """Each row is two ids of a prompt, three of an answer, and then padding."""
    target = dataclasses.replace(table_model(50.0 * np.roll(np.eye(VOCAB), 1, axis=1)), eos=(4,))
    config = dataclasses.replace(CONFIG, passage_length=128, max_tokens=128 * 10)
    _, report = js.train_medusa(target, config=config, prompts=[[0, 1]] * 40, num_heads=2, **SHAPE)
    assert (report.train_tokens, report.held_out_tokens) == (10 * 3, 3)
    assert report.accuracy[:, 0].tolist() == [1, 1]


def test_heads_train_on_a_function_whose_logits_are_padded():
    target = js.FunctionModel(lambda tokens: 5 * jax.nn.one_hot((tokens + 1) % VOCAB, 8), VOCAB)
    _, report = js.train_medusa(target, TEXT, CONFIG, num_heads=1, **SHAPE)
    assert report.accuracy[0, 0] == 1


def test_held_out_passages_are_kept_apart_and_each_passage_gets_its_own_states():
    target, ids = random_model(0), np.random.default_rng(0).integers(VOCAB, size=20 * 16 + 3)
    text = read_text(target, ids, None, None, length=16, seed=0, progress=False)
    cut = ids[:-3].reshape(20, 16).tolist()
    assert (text.train.tokens.tolist(), text.held_out.tokens.tolist()) == (cut[:18], cut[18:])
    hidden = distil._hidden_states(Trainer(None, "data", None, False), target, text.whole, 3)
    np.testing.assert_allclose(hidden[:20, -1], [target.logits_after(row) for row in cut])


@pytest.mark.parametrize(
    ("tokens", "changes", "error", "message"),
    [
        ("some text", {}, TypeError, "a tokenizer must encode"),
        (TEXT[:20], {}, ValueError, "at least 32 ids with passages of 16; got 20"),
        (TEXT + 1, {}, ValueError, "tokens must be from 0 to 4; got 5"),
        (TEXT.reshape(2, -1), {}, ValueError, "one sequence of ids"),
        ([[1, 2], [3]], {}, ValueError, "got several. Join them"),
        (TEXT, {"passage_length": 2}, ValueError, "passage_length must be at least 3; got 2"),
        (TEXT, {"steps": 0}, ValueError, "steps must be from 1"),
        (TEXT, {"learning_rate": 1e30}, ValueError, "the loss is nan by step 10: learning_rate"),
    ],
)
def test_bad_requests(tokens, changes, error, message):
    with pytest.raises(error, match=message):
        js.train_medusa(
            TARGET, tokens, dataclasses.replace(CONFIG, **changes), num_heads=2, **SHAPE
        )


def test_a_draft_needs_the_vocabulary_of_the_target():
    with pytest.raises(ValueError, match="the target's vocab_size, 5; got 16"):
        js.train_draft(TARGET, TEXT, draft=js.TransformerConfig(**SIZES))
