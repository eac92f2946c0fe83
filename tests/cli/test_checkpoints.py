"""The flags that read more of a checkpoint than its weights."""

import argparse

import pytest

import jaxspec as js
from jaxspec.cli import controls, models
from tests.models.tiny import tiny_model


def parse(*flags):
    parser = argparse.ArgumentParser()
    models.add_arguments(parser)
    controls.add_arguments(parser)
    return parser.parse_args(flags)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", ()),
        ("--model-defaults", (0.6, 20, 0.9)),
        ("--model-defaults --temperature 1 --top-k 0", (1, 0, 0.9)),
    ],
)
def test_given_flags_come_before_the_publishers_defaults(tmp_path, flags, wanted):
    (tmp_path / "generation_config.json").write_text(
        '{"temperature": 0.6, "top_k": 20, "top_p": 0.9}'
    )
    args = parse("--model", str(tmp_path), *flags.split())
    assert controls.params(args) == js.SamplingParams(*wanted)


def test_an_adapter_is_for_the_target_alone(monkeypatch):
    loader = "jaxspec.checkpoints.loading.load_model"
    monkeypatch.setattr(loader, lambda *_, adapter, **__: adapter)
    args = parse("--model", "base", "--adapter", "tuned")
    assert [models.read("base", args, is_draft=each) for each in (False, True)] == ["tuned", None]


@pytest.mark.parametrize("flag", ["--adapter tuned", "--model-defaults"])
def test_the_toy_has_neither(run, flag):
    status, _, error = run(f"generate --model toy {flag} a")
    assert status != 0
    assert f"{flag.split()[0]} does not apply to the toy models" in error


def test_quantize_and_widen_choose_the_weights_and_the_cache(tmp_path):
    def load(*flags):
        model = models.load(str(tmp_path), parse("--model", str(tmp_path), *flags))
        return hasattr(model.embedding, "scales"), model.config.int8_cache

    js.save_model(tiny_model(num_layers=1), tmp_path)
    assert load() == (False, False)
    assert load("--quantize", "weights") == (True, False)
    assert load("--quantize", "all") == (True, True)
    js.save_model(js.quantize(tiny_model(num_layers=1)), tmp_path)
    assert (load(), load("--widen")) == ((True, False), (False, False))
