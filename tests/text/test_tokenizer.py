import json

import numpy as np
import pytest

import jaxspec as js
from tests.models.tiny import tiny_model


def test_bytes_round_trip_and_a_partial_character_is_marked():
    tokenizer = js.ByteTokenizer()
    assert isinstance(tokenizer, js.Tokenizer)
    assert tokenizer.encode("a€") == [0x61, 0xE2, 0x82, 0xAC]
    assert tokenizer.decode(np.array([0x61, 0xE2, 0x82, 0xAC])) == "a€"
    assert tokenizer.decode([0x61, 0xE2, 0x82]) == "a\ufffd"


def test_bad_input():
    tokenizer = js.ByteTokenizer()
    with pytest.raises(ValueError, match="ids must be from 0 to 255; got -1"):
        tokenizer.decode([97, -1])
    with pytest.raises(TypeError, match="text must be a string; got list"):
        tokenizer.encode(["a"])
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def test_only_a_byte_level_checkpoint_needs_no_tokenizer_files(tmp_path):
    js.save_model(tiny_model(vocab_size=256), tmp_path)
    assert js.load_tokenizer(tmp_path) == js.ByteTokenizer()
    js.save_model(tiny_model(), tmp_path)
    with pytest.raises(FileNotFoundError, match="lacks a tokenizer"):
        js.load_tokenizer(tmp_path)


@pytest.mark.hub
def test_a_checkpoints_own_tokenizer_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")  # transformers asks, if left to.
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    marker, auto_map = tmp_path / "ran", {"AutoTokenizer": ["own.Own", None]}
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: ...")
    (tmp_path / "vocab.json").write_text("{}")
    config = {"tokenizer_class": "Own", "auto_map": auto_map}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        js.load_tokenizer(tmp_path)
    assert not marker.exists()
