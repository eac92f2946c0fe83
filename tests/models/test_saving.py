"""Writing a model in the library's own format, and reading it back."""

import json

import chex
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec as js
from jaxspec.models import saving
from tests.models.tiny import tiny_model


def test_a_saved_model_comes_back_the_same(tmp_path):
    js.save_model(tiny_model(), tmp_path / "new", dtype="float16")
    assert load_file(tmp_path / "new/model.safetensors")["embedding"].dtype == np.float16
    model = tiny_model(
        window=(4, None), sinks=1, eos=(3, 4), rope_scaling=(1, 0.5), tied_head=False
    )
    js.save_model(model, tmp_path / "new")
    loaded = js.load_model(tmp_path / "new")
    assert loaded.config == model.config
    chex.assert_trees_all_equal(loaded, model)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    js.save_model(tiny_model(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2, "new": 1}))
    with pytest.raises(ValueError, match=r"format_version is 2.*upgrade"):
        js.load_model(tmp_path)


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError("no space left")

    js.save_model(tiny_model(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(saving, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space left"):
        js.save_model(tiny_model(num_layers=1), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
