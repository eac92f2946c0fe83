"""The toy trainer, on models far smaller than the real pair."""

from dataclasses import replace

import numpy as np
import pytest

import jaxspec as js
from jaxspec.training import toy
from jaxspec.training.corpus import python_corpus
from tests.models.tiny import reference_logits


def test_training_learns_and_writes_models_that_load(tmp_path, monkeypatch):
    sizes = {"context_length": 16, "num_layers": 1, "num_heads": 1, "num_kv_heads": 1}
    small = replace(toy.TARGET, **sizes, width=32, mlp_width=32)
    monkeypatch.setattr(toy, "TARGET", small)
    monkeypatch.setattr(toy, "DRAFT", small)
    options = {"steps": 430, "batch_size": 16, "checkpoint": tmp_path / "run"}
    report = toy.train_toy_pair(tmp_path, **options)
    assert toy.train_toy_pair(tmp_path, **options) == report
    with pytest.raises(ValueError, match=r"it differs in seed\)"):
        toy.train_toy_pair(tmp_path, **options, seed=1)

    text = python_corpus().held_out
    shares = np.unique(text, return_counts=True)[1] / len(text)
    without_context = -(shares * np.log(shares)).sum()
    assert max(report.target_loss, report.draft_loss) < without_context
    assert 0.5 < report.acceptance < 1
    for name in ("target", "draft"):
        assert reference_logits(js.load_model(tmp_path / name), list(b"\n    "))[-1].argmax() == 32


def test_a_bad_request_fails_before_training(tmp_path):
    with pytest.raises(ValueError, match="steps must be from 1"):
        toy.train_toy_pair(tmp_path, steps=0)
    (tmp_path / "draft").mkdir()
    (tmp_path / "draft/config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(FileExistsError, match="save_model did not write"):
        toy.train_toy_pair(tmp_path)
