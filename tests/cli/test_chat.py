"""`jaxspec chat`, with tables for models."""

import io

import numpy as np
import pytest

from jaxspec.cli import chat as command
from tests.tables import table_model
from tests.tokenizer_files import CHATML, END, byte_fallback, write


@pytest.fixture
def chat(run, monkeypatch):
    """Also returns which of `init` and `extend` took each turn, and the ids that it took."""

    def chat(flags, text):
        calls = []

        def record(name):
            def recorded(*arguments, **options):
                calls.append((name, [*arguments[2][0]]))
                return function(*arguments, **options)

            function = getattr(command, name)
            monkeypatch.setattr(command, name, recorded)

        record("init"), record("extend")
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return *run(f"chat {flags}"), calls

    return chat


def texts(calls):
    return [(name, bytes(ids).decode()) for name, ids in calls]


@pytest.mark.usefixtures("alphabet")
def test_only_a_new_line_is_prefilled_until_a_reset(chat):
    status, out, err, calls = chat("--model toy --max-new-tokens 3", "a\n\nk\n/reset\nw")
    assert (status, out) == (0, "bcd\nlmn\nxyz\n")
    assert texts(calls) == [("init", "a"), ("extend", "\nk"), ("init", "w")]
    assert err.count("[3 tokens, ended by LENGTH") == 3


@pytest.mark.usefixtures("alphabet")
def test_drafts_past_a_stop_string_leave_no_trace(chat):
    _, out, _, calls = chat(
        "--model toy --draft toy --draft-length 4 --max-new-tokens 6 --stop h", "f\np\n"
    )
    assert out == "gh\nqrstuv\n"
    assert texts(calls) == [("init", "f"), ("init", "fgh\np")]


@pytest.mark.usefixtures("alphabet")
def test_the_last_answer_fills_the_context_and_then_a_reset_makes_room(chat):
    status, out, err, _ = chat("--model toy --max-new-tokens 40", "0\n0\n0\n/reset\n0\n")
    assert (status, [*map(len, out.splitlines())]) == (1, [40, 21, 40])
    assert "must fit the model's context of 64 tokens; got 66, before the answer" in err


@pytest.mark.usefixtures("alphabet")
@pytest.mark.parametrize("length", [70, 2**18])
def test_a_message_that_is_too_long_loses_nothing(chat, length):
    long = "x" * length
    _, out, err, calls = chat("--model toy --max-new-tokens 3", f"{long}\na\n{long}\nk\n")
    assert (out, texts(calls)) == ("bcd\nlmn\n", [("init", "a"), ("extend", "\nk")])
    assert err.count("context of 64 tokens") == err.count("conversation is kept") == 2


def test_an_answer_that_fails_is_left_out_of_the_conversation(chat, monkeypatch):
    table = 40.0 * np.roll(np.eye(256), 1, axis=1)
    table[ord("q")] = np.nan
    monkeypatch.setattr(
        "jaxspec.cli.models.read", lambda *_, **__: table_model(table, context_length=64)
    )
    _, out, err, calls = chat("--model toy --max-new-tokens 3", "a\np\nk\n")
    assert (out, texts(calls)[-1]) == ("bcd\nq\nlmn\n", ("init", "abcd\nk"))
    assert "the logits held a NaN" in err


@pytest.mark.hub
@pytest.mark.parametrize("flags", ["", "--eos {Os}", "--ignore-eos --stop <|im_end|>"])
def test_the_turns_spell_the_templates_conversation(chat, tmp_path, monkeypatch, flags):
    import jaxspec as js

    spec = byte_fallback()
    write(tmp_path, tokenizer=spec, tokenizer_config={"chat_template": CHATML})
    ids, table = spec["model"]["vocab"], np.zeros((275, 275))
    table[:, ids["Os"]], table[ids["Os"], END] = 50, 99
    monkeypatch.setattr("jaxspec.cli.models.read", lambda *_, **__: table_model(table))
    line = f"--model {tmp_path} --system ok {flags.format(Os=ids['Os'])}"
    _, out, _, ((_, first), (_, second)) = chat(line, "go\ngo go\n")
    turns = [("system", "ok"), ("user", "go"), ("assistant", "Os"), ("user", "go go")]
    whole = js.load_tokenizer(tmp_path).encode_chat([{"role": a, "content": b} for a, b in turns])
    drawn, text = ([ids["Os"]], "\n\n") if "--eos" in flags else ([ids["Os"], END], "Os\nOs\n")
    assert (out, [*first, *drawn, *second]) == (text, whole)
