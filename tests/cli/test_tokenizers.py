"""`generate` with checkpoints' tokenizers, and tables for models."""

import json

import numpy as np
import pytest

from tests.tables import table_model
from tests.tokenizer_files import CHATML, END, EOS, byte_fallback, byte_level, write

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("default::UserWarning")]

IDS = {"<|im_end|>": END, "padding": 275}
WIDTH = 276


@pytest.fixture
def generate(run, tmp_path, monkeypatch):
    """Runs a greedy model whose choices after each token are `script[token]`, best first."""
    monkeypatch.chdir(tmp_path)

    def generate(flags, script, *more, around="<s> $A", **config):
        spec = byte_fallback(around)
        write(tmp_path / "model", tokenizer=spec, tokenizer_config=config)
        ids, table = spec["model"]["vocab"] | IDS, np.zeros((WIDTH, WIDTH))
        table[:, EOS] = 1
        for token, choices in script.items():
            table[ids[token], [ids[each] for each in choices]] = 9 - np.arange(len(choices))
        monkeypatch.setattr("jaxspec.cli.models.read", lambda *_, **__: table_model(table))
        return run(f"generate --model model --temperature 0 --max-new-tokens 4 {flags}", *more)

    return generate


TURN = {"▁go": ["▁ok"], "▁ok": ["<|im_end|>"], "<|im_end|>": ["▁go"]}


def test_it_stops_at_the_end_of_a_turn(generate):
    assert generate("go", TURN)[1] == " ok go ok\n"
    assert generate("go", TURN, eos_token="<|im_end|>")[1] == " ok\n"
    assert generate("go --raw", TURN, chat_template=CHATML)[1] == " ok\n"
    assert generate("go --ignore-eos", TURN, eos_token="<|im_end|>")[1] == " ok go ok\n"


def test_a_stop_string_may_be_a_special_token(generate):
    _, out, err = generate("go --stop <|im_end|>", TURN)
    assert out == " ok\n"
    assert "2 tokens, ended by STOP_WORD" in err


def test_an_id_with_no_token_is_never_drawn(generate):
    assert generate("go", {"▁go": ["padding", "▁ok"]})[1] == " ok\n"


@pytest.mark.parametrize("around", ["<s> $A", "$A </s>"])
@pytest.mark.parametrize(("word", "token"), [("Os", "Os"), ("Os", "▁Os"), ("\n", "<0x0A>")])
def test_a_bad_word_is_banned_with_and_without_a_space(generate, word, token, around):
    script = {"▁go": [token, "▁ok"], "</s>": [token, "▁ok"]}
    _, out, err = generate("go --bad-word", script, word, around=around)
    assert out == " ok\n"
    assert ("ends each prompt with an EOS" in err) == around.endswith("</s>")


def test_a_record_that_the_template_refuses_is_named_and_the_rest_run(generate, tmp_path):
    records = [{"messages": [{"role": role, "content": "go"}]} for role in ("user", "robot")]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, records)))
    status, out, err = generate("--prompts in", {"<0x0A>": ["▁ok"]}, chat_template=CHATML)
    assert (status, [json.loads(line)["text"] for line in out.splitlines()]) == (1, [None, " ok"])
    assert err == (
        "jaxspec generate: error: 1 failed; the first, line 2: "
        "the chat template failed on these messages: No robots\n"
    )


def test_raw_is_refused_if_every_record_needs_the_template(generate, tmp_path):
    (tmp_path / "in").write_text('{"messages": [{"role": "user", "content": "go"}]}')
    assert '--raw needs a "prompt"' in generate("--prompts in --raw", {}, chat_template=CHATML)[2]


@pytest.mark.parametrize("make", [byte_level, byte_fallback, None])
def test_a_draft_with_another_tokenizer_gets_a_warning(generate, tmp_path, make):
    write(tmp_path / "draft", **({"tokenizer": make()} if make else {}))
    (tmp_path / "draft" / "config.json").write_text('{"model_type": "llama"}')
    status, out, err = generate("go --draft draft", {"▁go": ["▁ok"]})
    assert (status, out) == (0, " ok\n")
    warning = "jaxspec generate: warning: draft has another tokenizer than model, so it will draft"
    assert err.startswith(warning) == (make is byte_level)
