"""The commands, with tables that recite the alphabet in place of the toy pair."""

import argparse
import json
import re
import runpy
import warnings

import numpy as np
import pytest

import jaxspec as js
from jaxspec import cli
from jaxspec.cli import controls, drafters, generate, info, models
from jaxspec.tuning.report import Trial
from tests.models.tiny import tiny_model
from tests.tables import table_model

pytestmark = pytest.mark.usefixtures("alphabet")


def test_demo_colours_the_accepted_drafts_and_compares_speeds(run, monkeypatch):
    def for_demo(draft, every):
        return {"draft model": js.ModelDrafter(draft, length=3)}

    monkeypatch.setattr(drafters, "for_demo", for_demo)  # The toy heads do not fit a table.
    status, out, _ = run("demo a --max-new-tokens 9 --color always")
    assert status == 0
    assert "\033[32mbcd\033[0me\033[32mfgh\033[0mi\033[32mj\033[0m" in out
    assert re.search(r"plain +1\.00 +- +\d+ +1\.00x", out)
    assert re.search(r"draft model +3\.00 +100% +\d+ +[\d.]+x  yes", out)
    assert "\033" not in run("demo a --max-new-tokens 9")[1]


def test_generate_streams_text_and_sums_up_apart(run):
    line = "generate a --model toy --draft toy --draft-length 4 --max-new-tokens 16 --stop gh"
    line += " --verifier match"
    status, out, err = run(line)
    assert (status, out) == (0, "bcdefgh\n")
    assert err.startswith("[7 tokens, ended by STOP_WORD, 3.50 tokens a round, 86% of drafts")


def test_a_terminal_is_told_why_it_waits_until_the_text_begins(run, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    _, out, err = run("generate a --model toy --max-new-tokens 5")
    assert out == "bcdef\n"
    assert re.match(r"\rPreparing[^\r]+\r +\r\[5 tokens", err)


def test_generate_tells_no_drafts_from_rejected_ones(run):
    _, _, err = run("generate a --model toy --drafter ngram --draft-length 2 --max-new-tokens 5")
    assert err.startswith("[5 tokens, ended by LENGTH, no drafts, as none was found or worth")


def test_generate_builds_the_drafter_that_the_flags_name():
    def built(line):
        parser = argparse.ArgumentParser()
        drafters.add_arguments(parser)
        return drafters.from_arguments(parser.parse_args(line.split()), None, js.load_model)

    assert built("") is None
    assert built("--drafter ngram --draft-length 6") == js.NgramDrafter(6)
    assert built("--drafter lookahead --draft-length 2") == js.LookaheadDrafter(ngram=3)
    assert built("--drafter suffix --draft-length 3") == js.SuffixDrafter(3)
    assert built("--drafter recycling") == js.Adaptive(js.RecyclingDrafter())
    assert built("--drafter ngram --verifier match") == js.Adaptive(js.NgramDrafter())
    assert built("--drafter ngram --verifier rejection") == js.NgramDrafter()
    assert built("--drafter recycling --draft-nodes 9") == js.RecyclingDrafter(9)
    with pytest.raises(SystemExit):
        built("--drafter ngram --draft toy")


@pytest.mark.parametrize(
    ("flags", "names", "advice"),
    [
        ("", ["--drafter ngram", "--drafter lookahead", "--drafter recycling"], None),
        ("--draft toy", ["--draft toy"], "--draft toy --draft-length 4"),
        (
            "--drafter recycling --draft toy --draft-nodes 9 --verifier match",
            ["--draft toy", "--drafter recycling"],
            "--drafter recycling --draft-nodes 9 --verifier match",
        ),
    ],
)
def test_tune_gives_the_flags_of_the_fastest(run, monkeypatch, tmp_path, flags, names, advice):
    def tune_in_favour_of_the_last(key, model, prompts, params, *, drafters, **options):
        assert (prompts, params.top_k, options["batch_size"]) == ([[97], [98, 99]], 3, 2)
        assert list(drafters) == names
        last = Trial(names[-1], drafters[names[-1]], 2.0 if advice else 1.0, (), 1.0, 0.0, 0.0)
        return js.TuningReport((Trial("plain", None, 1.0, (), 1.0, 0.0, 0.0), last))

    monkeypatch.setattr("jaxspec.cli.tune.tune", tune_in_favour_of_the_last)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "top_p": 0.5}\n"bc"')
    line = f"tune --model toy --top-k 3 --batch-size 2 {flags} --prompts"
    status, out, err = run(line, str(tmp_path / "in.jsonl"))
    assert status == 0
    assert out.endswith(f": {advice} --batch-size 2\n") if advice else "Use no drafter" in out
    assert "['top_p']" in err


def test_a_file_gives_json_lines_and_a_bad_request_loses_nothing(run, tmp_path):
    records = [
        {"id": "first", "prompt": "a", "max_new_tokens": 2, "answer": "bc"},
        {"prompt": "x" * 70},
        {"prompt": "m", "stop": ["op"], "temperature": 0},
        {"prompt": "p"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    line = "generate --model toy --max-new-tokens 5 --eos 116 --top-k 1 --top-logprobs 2 --prompts"
    status, out, err = run(line, str(tmp_path / "in.jsonl"))
    results = sorted(map(json.loads, out.splitlines()), key=lambda result: result["index"])
    assert [result["input"] for result in results] == records
    assert [result["text"] for result in results] == ["bc", None, "nop", "qrs"]
    assert [result["finish_reason"] for result in results] == [
        "length",
        "invalid",
        "stop_word",
        "eos",
    ]
    assert results[0]["top_logprobs"] == [[0, None]] * 2
    assert status == 1
    assert "['answer']" in err
    assert "1 failed; the first, line 2: a prompt and its max_new_tokens must fit" in err


@pytest.mark.parametrize("name", ["max_new_tokens", "temperature", "top_k"])
def test_a_setting_written_as_text_is_refused_by_line(run, tmp_path, name):
    (tmp_path / "in").write_text(json.dumps({"prompt": "a", name: "1"}))
    status, _, err = run("generate --model toy --prompts", str(tmp_path / "in"))
    assert status == 1
    assert f"line 1: {name} must hold" in err


def test_the_input_is_echoed_as_valid_json(run, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a", "top_k": 1.0, "x": [NaN, -Infinity, 1e999]}')
    status, out, _ = run("generate --model toy --max-new-tokens 5 --prompts", str(tmp_path / "in"))
    assert status == 0
    assert '"input": {"prompt": "a", "top_k": 1.0, "x": [null, null, null]}' in out


def test_a_huge_prompt_is_refused_without_being_tokenized(run, tmp_path, monkeypatch):
    sizes, encode = [], js.ByteTokenizer.encode
    monkeypatch.setattr(
        js.ByteTokenizer, "encode", lambda self, text: sizes.append(len(text)) or encode(self, text)
    )
    (tmp_path / "in").write_text("x" * 10**7 + "\na")
    status, out, err = run("generate --model toy --max-new-tokens 5 --prompts", f"{tmp_path}/in")
    assert (status, [json.loads(line)["text"] for line in out.splitlines()]) == (1, [None, "bcdef"])
    assert "line 1: a prompt must fit the model's context of 64 tokens; got 10000000 char" in err
    assert sum(sizes) < 10**5


def test_the_context_length_can_be_stated(run, tmp_path):
    js.save_model(tiny_model(vocab_size=256, num_layers=1), tmp_path)
    assert "context of 7 tokens" in run("generate a --context-length 7 --model", str(tmp_path))[2]


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(run, monkeypatch):
    monkeypatch.setattr(info, "run", lambda args: warnings.warn("two\n  lines", stacklevel=1) or 0)
    assert run("info") == (0, "", "jaxspec info: warning: two lines\n")


BAD_USAGE = {
    "": "arguments are required: COMMAND",
    "generate --model toy": "one of the arguments prompt --prompts is required",
    "generate a --model toy --top-k many": "--top-k: invalid int value: 'many'",
    "generate a --model toy --logit-bias 13": "must be ID=BIAS",
    "generate a --model toy --temp 0": "unrecognized arguments: --temp",
    "generate a --model toy --no-repeat-ngram -1": "--no-repeat-ngram: must be at least 0",
    "generate a --model toy --draft toy --draft-length 0": "--draft-length: must be from 1 to 256",
    "train recurrent out --model toy --layers 0": "--layers: must be at least 1",
    "generate a --model toy --batch-size 0": "--batch-size: must be at least 1",
    "check --dtype int8": "--dtype: invalid choice",
    "tune --model toy": "arguments are required: --prompts",
}
FAILURES = {
    "generate a --model toy --top-p 1.5": "top_p must be from 0 to 1; got 1.5",
    "generate a --model toy --seed 4294967301": "--seed must be from 0 to 4294967295",
    "generate a --model toy": r"context of 64 tokens; got 1 \+ 256",
    "generate a --model toy --system hello": "toy has no chat template, which --system",
    "generate a --model toy --bad-word=": "--bad-word must have at least one token",
    "generate a --model toy --output .": "--output must be a regular file",
    "generate a --model toy --context-length 9": "--context-length does not apply to the toy",
    "generate a --model toy --format text": "--format needs --prompts",
    "generate a --model toy --sinks 2": "--sinks needs --window",
    "generate a --model toy --top-p-floor 0.2": "need --top-p-decay",
    "generate a --model toy --verifier block": "--verifier needs --draft",
    "generate a --model toy --draft-length 2": "--draft-length needs a drafter",
    "generate a --model toy --drafter recycling --draft-length 2": "--draft-length needs a drafter",
    "generate a --model toy --drafter ngram --draft-nodes 8": "--draft-nodes needs Medusa",
    "generate a --model toy --drafter lookahead --draft-length 32": "length must be from 1 to 31",
    "generate --model toy --prompts ./missing.txt": "No such file .*missing.txt",
    "generate a --model ./missing": "missing",
    "train-toy out --steps 0": "steps must be",
}


@pytest.mark.parametrize(("line", "message"), (BAD_USAGE | FAILURES).items())
def test_an_error_is_one_line_and_a_failure(run, line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(line)
    assert (status, out) == (2 if line in BAD_USAGE else 1, "")
    assert re.fullmatch(f"jaxspec.*: error: .*{message}.*\n", err)


def test_version(run):
    assert run("--version") == (0, f"{js.__version__}\n", "")


class Chatty(js.ByteTokenizer):
    """Opens every text with id 1, and has a template."""

    has_chat_template = True

    def encode(self, text):
        return [1, *text.encode()]

    def encode_chat(self, messages):
        return self.encode("".join(f"<{m['role']}>{m['content']}" for m in messages))


@pytest.fixture
def call_of(run, monkeypatch, tmp_path):
    """The arguments that a command line would stream with."""
    calls = []
    monkeypatch.setattr(models, "load_tokenizer", lambda name, revision: Chatty())
    monkeypatch.setattr(models, "load", lambda name, args: table_model(np.eye(256)))
    monkeypatch.setattr(generate, "stream", lambda *args, **options: calls.append((args, options)))
    monkeypatch.setattr(generate, "print_text", lambda chunks: 0)

    def call_of(flags):
        assert run(f"generate hi --model {tmp_path} {flags}")[0] == 0
        return calls.pop()

    return call_of


@pytest.mark.parametrize(
    ("flags", "text"), [("", "<user>hi"), ("--system be", "<system>be<user>hi"), ("--raw", "hi")]
)
def test_the_chat_template_applies_unless_raw(call_of, flags, text):
    assert call_of(flags)[0][2] == [Chatty().encode(text)]


def test_each_flag_reaches_its_control(call_of):
    (*_, params), options = call_of("")
    assert (params, options["processors"]) == (js.SamplingParams(), [])
    (key, _, _, params), options = call_of(
        "--seed 3 --temperature 0.5 --top-k 4 --top-p 0.9 --min-p 0.1 --repetition-penalty 1.2 "
        "--presence-penalty 0.3 --frequency-penalty 0.4 --min-new-tokens 5 --no-repeat-ngram 6 "
        "--bad-word no --logit-bias 7=-2 --top-p-decay 0.8 --top-p-floor 0.2 --top-p-reset 9 "
        "--ignore-eos"
    )
    assert key == controls.key(3)
    assert params == js.SamplingParams(0.5, 4, 0.9, 0.1)
    bias, penalties, min_length, bad_words, *rest = options["processors"]
    assert bias.bias.sum() == -2
    assert (penalties, min_length) == (js.Penalties(1.2, 0.3, 0.4), js.MinLength(5))
    np.testing.assert_array_equal(bad_words.words, js.BadWords([list(b"no"), list(b" no")]).words)
    assert rest == [js.NoRepeatNgram(6), js.TopPDecay(0.8, 0.2, 9)]
    assert (options["stop"].eos == -1).all()


def test_info_as_a_module(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", ["jaxspec", "info"])
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))  # Leaves JAX's setting alone.
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("jaxspec")
    out, chosen = capsys.readouterr().out, js.backend_info()
    assert f"{chosen.name} ({chosen.reason})" in out
    assert re.search(r"^jax +\d+\.\d+", out, re.MULTILINE)


@pytest.mark.parametrize("moved", [False, True])
def test_the_program_keeps_a_compilation_cache_but_a_call_does_not(monkeypatch, tmp_path, moved):
    settings = {}
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    monkeypatch.setattr("sys.argv", ["jaxspec", "info"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    if moved:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "elsewhere")
    cli.main(["info"])
    assert settings == {}
    cli.main()
    assert settings == ({} if moved else {"jax_compilation_cache_dir": str(tmp_path / "jaxspec")})


def test_generate_follows_a_pattern_or_a_schema(run, tmp_path):
    line = "generate a --model toy --draft toy --draft-length 1 --verifier match"
    line += " --max-new-tokens 16"
    status, out, err = run(line, "--regex", r"[a-z]{3}-é")
    assert (status, out) == (0, "bcd-é\n")
    assert "ended by EOS" in err

    schema = {"properties": {"é": {"const": True}}, "required": ["é"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema, ensure_ascii=False), "utf-16")
    for given in (json.dumps(schema), str(tmp_path / "schema.json")):
        assert run(line, "--json-schema", given)[:2] == (0, '{"é": true}\n')

    schema = json.dumps({"properties": {x: {"const": 1} for x in "ab"}, "required": ["b", "a"]})
    assert run(line, "--json-schema", schema)[1] == '{"b": 1, "a": 1}\n'
    assert run(line, "--json-schema", schema, "--strict-order")[1] == '{"a": 1, "b": 1}\n'


@pytest.mark.usefixtures("alphabet")
def test_generate_thinks_before_it_follows_a_pattern(run):
    line = r"generate a --model toy --max-new-tokens 16 --regex [a-z]{2} --logit-bias 120=9"
    assert run(line, "--thinking-budget", "2")[:2] == (0, "bc</think>xy\n")
    assert run(line, "--thinking-budget", "9", "--after", "cdefg")[:2] == (0, "bcdefghi\n")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--after x", 1, "--after needs --json-schema, --regex or --thinking-budget"),
        ("--strict-order", 1, "--strict-order needs --json-schema"),
        ("--regex (", 1, "pattern must be a regex"),
        ("--regex a --ignore-eos", 1, "need an EOS to end the text with"),
        ("--regex a --json-schema {}", 2, "not allowed with argument --regex"),
        ("--json-schema absent.json", 2, "has no absent.json"),
        ('--json-schema {"not":{}}', 1, "got one that allows none"),
        ('--json-schema {"$dynamicRef":"#a"}', 1, "$dynamicRef"),
    ],
)
def test_a_bad_constraint(run, flags, status, message):
    got, _, err = run(f"generate a --model toy {flags}")
    assert (got, err.count("\n")) == (status, 1)
    assert message in err
