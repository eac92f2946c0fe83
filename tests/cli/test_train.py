from pathlib import Path

import pytest

import jaxspec as js
from jaxspec.cli import main
from tests.models.tiny import tiny_model

MODEL = {"vocab_size": 256, "num_layers": 1}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    js.save_model(tiny_model(**MODEL), "model")
    (tmp_path / "text.txt").write_text("Ça va, ça vient. " * 8, encoding="utf-8")
    (tmp_path / "latin.txt").write_text("Ça va", encoding="latin-1")
    (tmp_path / "empty.txt").touch()
    common = "--model model --text text.txt --steps 2 --batch-tokens 32"

    def train(line):
        kind, output, *overrides = line.split()
        return main(["train", kind, output, *common.split(), *overrides])

    return train


def test_it_writes_heads_that_load(train, capsys, monkeypatch):
    monkeypatch.setattr("jaxspec.cli.train._CHARACTERS_A_CALL", 50)
    assert train("medusa out --depth 1 --width 8 --save-dtype float16") == 0
    heads = js.load_heads("out", tiny_model(**MODEL))
    assert (heads.num_heads, heads.mlp_width) == (1, 8)
    assert "Trained on 64 tokens. Acceptance on 31 others" in capsys.readouterr().out


def test_it_writes_a_draft_that_loads_and_deletes_only_its_own_files(train, tmp_path):
    notes = tmp_path / "out/jaxspec-unfinished-run/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.touch()
    assert train("draft out --layers 1 --width 8 --learning-rate 0.01") == 0
    assert [*notes.parent.iterdir()] == [notes]
    config = js.load_model("out").config
    assert (config.num_layers, config.width, config.vocab_size) == (1, 8, 256)


def test_the_target_answers_prompts_for_a_drafter_that_loads(train, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("Ça va ?\nOù ?\nQui ?\n", encoding="utf-8")
    flags = "--model model --prompts prompts.txt --steps 2 --batch-tokens 32 --depth 1"
    assert main(["train", "eagle", "out", *flags.split()]) == 0
    assert "Trained on 51 tokens. Acceptance on 27 others" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    assert js.load_drafter("out", tiny_model(**MODEL)).length == 1


def test_any_kind_resumes_on_prompts_with_the_date_that_it_began_with(train, monkeypatch):
    def interrupted(target, tokens, config, *, prompts, checkpoint, **options):
        calls.append((tokens, prompts, checkpoint))
        raise KeyboardInterrupt

    calls = []
    monkeypatch.setattr("jaxspec.training.distil.train_medusa", interrupted)
    monkeypatch.setattr("jaxspec.cli.prompts.encode", lambda _, args, *__: [*args.date.encode()])
    for output in ("out", "out", "other"):
        assert main(f"train medusa {output} --model model --prompts text.txt".split()) == 130
    first, resumed, other = calls
    assert first == resumed == (None, first[1], Path("out/jaxspec-unfinished-run"))
    assert other[1] != first[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("draft model", "output must not be the folder of --model"),
        ("medusa out --layers 2", "--layers does not apply to medusa"),
        ("recurrent out --layers 65", "num_layers must be from 1 to 64"),
        ("medusa out --text latin.txt", "latin.txt is not, at byte 0"),
        ("medusa out --text missing.txt", "missing.txt"),
        ("medusa out --text empty.txt", "Give more text"),
        ("block out --raw", "need --prompts"),
        ("block out --max-tokens 5", "--max-tokens does not apply to block"),
        ("block out --max-tokens 262144", "--max-tokens does not apply to block"),
        ("draft out --adapter out", "output must not be the folder of --adapter"),
        ("block out --depth 40", "passage_length must be at least 41; got 32"),
        ("medusa text.txt", "text.txt"),
    ],
)
def test_bad_requests_get_one_line(train, capsys, flags, message):
    assert train(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
