"""`generate --output`, broken off at any point and run again."""

import argparse
import dataclasses
import json
import shutil
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec as js
from jaxspec.cli import generate, interrupts, models
from tests.checkpoints.files import llama_tensors, random_tensors, write_llama
from tests.tokenizer_files import CHATML, byte_level, write

# So hot that every sample is its own. The second prompt is too long.
LINE = "generate --model toy --prompts in --temperature 40 --max-new-tokens 5 --num-samples 2"
PROMPTS = '{"prompt": "a", "x": NaN}\n{"prompt": "%s"}\n"b"\n"c"\n' % ("x" * 70)
OUT = Path("out")


@pytest.fixture
def unbroken(run, alphabet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_text(PROMPTS)
    assert run(f"{LINE} --output out")[:2] == (1, "")
    return OUT.read_bytes()


def test_the_file_gets_what_standard_output_would(run, unbroken):
    assert run(LINE)[1] == unbroken.decode()
    assert len({json.loads(line)["text"] for line in unbroken.splitlines()}) == 7


@pytest.mark.parametrize(
    ("whole", "torn", "junk"),
    [
        (0, 0, b""),
        (0, 4, b""),
        (3, 0, b""),
        (3, 30, b""),
        (5, -1, b""),
        (7, 30, b"\n"),
        (4, 0, b"\0"),
    ],
)
def test_a_second_run_finishes_the_rest(run, unbroken, whole, torn, junk):
    lines = unbroken.splitlines(keepends=True)
    OUT.write_bytes(b"".join(lines[:whole]) + lines[whole][:torn] + junk)
    status, _, err = run(f"{LINE} --output out")
    assert OUT.read_bytes() == unbroken
    assert status == 1
    assert "2 failed; the first, line 2" in err


def test_a_finished_run_generates_nothing(run, unbroken, monkeypatch):
    monkeypatch.delattr(generate, "generate_many")
    same = "--batch-size 3 --top-p 1"
    assert "out has 8 of 8 results" in run(f"{LINE} --output out {same}")[2]
    assert OUT.read_bytes() == unbroken
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out", "out.flags"]


@pytest.mark.parametrize(
    ("flags", "file", "change", "message"),
    [
        ("--seed 1", "in", bytes, "out was begun with --seed 0; got 1"),
        ("", "in", lambda data: data.replace(b'"b"', b'"B"'), "line 5: answers a prompt that has"),
        ("", "in", lambda data: data.replace(b'"c"', b""), "line 7: answers a prompt that has"),
        ("", "out", lambda data: data[:30] + data, "line 1: not a result"),
        ("", "out", lambda data: b"My notes", "line 1: not a result"),
        ("", "out", lambda data: b'{"index": 0, "prompt": "a"}', "line 1: not a result"),
    ],
)
def test_the_file_of_another_run_is_left_alone(run, unbroken, flags, file, change, message):
    Path(file).write_bytes(change(Path(file).read_bytes()))
    before = OUT.read_bytes()
    status, _, err = run(f"{LINE} --output out {flags}")
    assert (status, OUT.read_bytes()) == (1, before)
    assert message in err


def test_two_runs_do_not_share_a_file(run, unbroken, monkeypatch):
    def load_during_a_second_run(*arguments, load=models.load):
        for name in ("out", "link"):
            assert f"another run is writing {name}" in run(f"{LINE} --output {name}")[2]
        return load(*arguments)

    Path("link").symlink_to("out")
    monkeypatch.setattr(models, "load", load_during_a_second_run)
    assert "out has 8 of 8 results" in run(f"{LINE} --output out")[2]


def test_an_interrupted_run_says_how_to_go_on(run, unbroken, monkeypatch):
    def write_three(completions, entries, file, write=generate.print_json_lines):
        write([next(completions) for _ in range(3)], entries, file)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(generate, "print_json_lines", write_three)
        status, _, err = run(f"{LINE} --output new")
    assert status == 130
    assert err.endswith("Run the same command again to finish new\n")
    run(f"{LINE} --output new")
    assert Path("new").read_bytes() == unbroken


RESULT = {"index": 0, "sample": 0, "input": {"prompt": "a"}, "finish_reason": "length"}
COMMAND = "generate --model model --prompts prompts.txt --max-new-tokens 5"
BASE = {"hidden_size": 24, "vocab_size": 263, "max_position_embeddings": 64}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Works in a copy of the unfinished runs, one of each format version, and of their model."""
    shutil.copytree(Path(__file__).with_name("unfinished_runs"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each `generate_many`, which yields nothing and so compiles nothing."""
    calls = []
    monkeypatch.setattr(generate, "generate_many", lambda *args, **_: calls.append(args) or ())
    return calls


@pytest.fixture
def begin(run, stored, calls):
    """Leaves an unfinished run in `out`. Returns a function that tries to resume it."""

    def begin(flags=""):
        assert run(f"{COMMAND} --output out {flags}")[0] == 0
        OUT.write_text(json.dumps(RESULT) + '\n{"index": 1, "sam')
        return lambda more="": run(f"{COMMAND} --output out {flags} {more}")

    return begin


def assert_refused(resume, message, flags=""):
    files = OUT, Path("out.flags")
    before = [file.read_bytes() for file in files]
    status, _, err = resume(flags)
    assert (status, [file.read_bytes() for file in files]) == (1, before)
    assert message in err


def resave(folder, scale=1.0, **config):
    """Saves the model again, with its last weight scaled and its config changed."""
    model = js.load_model("model")
    *leaves, last = jax.tree.leaves(model)
    model = jax.tree.unflatten(jax.tree.structure(model), [*leaves, np.asarray(last) * scale])
    model.config = dataclasses.replace(model.config, **config)
    js.save_model(model, folder)


def write_checkpoint(template=CHATML, **config):
    shutil.rmtree("model")
    tensors = llama_tensors() | random_tensors({"model.embed_tokens.weight": (263, 24)})
    write_llama(Path("model"), BASE | config, tensors)
    write(Path("model"), tokenizer=byte_level(), tokenizer_config={"chat_template": template})


@pytest.mark.parametrize(("version", "flags"), [(1, ""), (2, "--backend xla")])
def test_a_run_of_each_format_version_is_finished(run, stored, version, flags):
    file, line = Path(f"version_{version}.jsonl"), f"{COMMAND} --model-defaults {flags}"
    begun = file.read_text()
    assert "begun with --seed 0; got 1" in run(f"{line} --output {file} --seed 1")[2]
    assert "begun with --temperature" in run(f"{line} --output {file} --temperature 2")[2]
    assert "--thinking-budget None; got 2" in run(f"{line} --output {file} --thinking-budget 2")[2]
    assert run(f"{line} --output {file}")[0] == 0
    assert file.read_text().splitlines() == [begun.strip(), *run(line)[1].splitlines()[1:]]

    resave("model", scale=1.01)  # From now on, a run that began in version 1 notices this too.
    assert "the model weights changed" in run(f"{line} --output {file}")[2]


@pytest.fixture
def bfloat16_on_an_accelerator(stored, monkeypatch):
    js.save_model(js.load_model("model"), "model", dtype="bfloat16")
    monkeypatch.setattr("jaxspec.checkpoints.loading.on_cpu", lambda: False)


@pytest.mark.usefixtures("bfloat16_on_an_accelerator")
def test_a_run_of_version_1_keeps_its_float32(run, calls):
    line = f"{COMMAND} --model-defaults --output version_1.jsonl"
    assert "begun with --dtype float32; got bfloat16" in run(f"{line} --dtype bfloat16")[2]
    assert [run(line)[0], run(line)[0]] == [0, 0]  # The first records it as version 2.
    assert [model.dtype for _, model, *_ in calls] == ["float32"] * 2


@pytest.mark.usefixtures("bfloat16_on_an_accelerator")
def test_a_run_keeps_its_dtype_on_a_cpu(begin, calls, monkeypatch):
    resume = begin()
    monkeypatch.setattr("jaxspec.checkpoints.loading.on_cpu", lambda: True)
    assert [resume()[0], resume("--dtype bfloat16")[0]] == [0, 0]
    assert [model.dtype for _, model, *_ in calls] == ["bfloat16"] * 3


def test_a_draft_takes_its_targets_dtype(bfloat16_on_an_accelerator):
    unset = dict.fromkeys(("dtype", "context_length", "window", "widen", "quantize"))
    args = argparse.Namespace(model="other", **unset)
    load_draft = models.draft_loader(args, js.load_model("model", "float16"), js.ByteTokenizer())
    assert load_draft("model").dtype == "float16"


@pytest.mark.parametrize("flag", ["--regex (", "--draft-length 3", "--eos 999", "--adapter none"])
def test_a_bad_flag_leaves_no_file(run, stored, flag):
    before = sorted(Path().iterdir())
    assert run(f"{COMMAND} --output out {flag}")[0] == 1
    assert sorted(Path().iterdir()) == before


def test_a_later_format_version_is_refused(begin):
    resume = begin()
    Path("out.flags").write_text('{"format_version": 3}')
    assert_refused(resume, "format_version is 3")


@pytest.mark.parametrize(
    ("folder", "change", "message"),
    [
        ("model", {"scale": 1.01}, "the model weights changed"),
        ("model", {"norm_eps": 0.1}, "the model config changed"),
        ("model", {"eos": (7,)}, "the model config changed"),
        ("draft", {"scale": 1.01}, "the drafter weights changed"),
        ("draft", {"norm_eps": 0.1}, "the drafter config changed"),
    ],
)
def test_a_changed_checkpoint_is_refused_until_it_is_restored(begin, folder, change, message):
    resave("draft")
    resume = begin("--draft draft")
    shutil.copytree(folder, "copy")
    resave(folder, **change)
    assert_refused(resume, message)
    shutil.copytree("copy", folder, dirs_exist_ok=True)
    assert resume()[0] == 0


def test_changed_sampling_defaults_are_refused(begin):
    resume = begin("--model-defaults")
    assert_refused(resume, "begun with --temperature 0.02; got 1.0", "--temperature 1")
    Path("model/generation_config.json").write_text('{"temperature": 0.02, "top_k": 5}')
    assert_refused(resume, "begun with --top-k 20; got 5")
    assert resume("--top-k 20")[0] == 0


def test_a_changed_schema_file_is_refused(begin):
    Path("schema").write_text('{"const": 1}')
    resume = begin("--json-schema schema")
    Path("schema").write_text('{"const": 2}')
    assert_refused(resume, "begun with --json-schema {'const': 1}")


@pytest.mark.hub
@pytest.mark.parametrize("file", ["tokenizer.json", "chat_template.jinja"])
def test_a_changed_tokenizer_is_refused(stored, begin, file):
    write_checkpoint()
    resume, spec = begin(), byte_level()
    spec["model"]["merges"].pop()
    Path("model", file).write_text(json.dumps(spec))
    assert_refused(resume, "the tokenizer changed")


@pytest.mark.hub
def test_a_changed_adapter_is_refused(stored, begin):
    write_checkpoint()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    write(Path("adapter"), adapter_config=config)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight".format
    tensors = random_tensors({name("A"): (1, 24), name("B"): (24, 1)})
    save_file(tensors, "adapter/adapter_model.safetensors")
    resume = begin("--adapter adapter")
    write(Path("adapter"), adapter_config=config | {"lora_alpha": 2})
    assert_refused(resume, "the model weights changed")


@pytest.mark.hub
def test_a_resumed_run_keeps_the_date_that_its_template_prints(stored, begin, calls, monkeypatch):
    class Later(datetime):
        now = staticmethod(lambda: datetime(2999, 1, 1))

    write_checkpoint("{{ strftime_now('%Y') }}")
    resume = begin()
    monkeypatch.setattr("jaxspec.cli.datetime", Later)
    resume()
    OUT.unlink()
    resume()
    first, resumed, new = (js.load_tokenizer("model").decode(c[2][1].prompt) for c in calls)
    assert resumed == first != new == "2999"


@pytest.mark.hub
def test_a_long_rope_run_of_version_1_keeps_its_long_factors(stored, run, calls):
    rope = {"rope_type": "longrope", "short_factor": [1, 1, 1], "long_factor": [2, 2, 2]}
    write_checkpoint(rope_scaling=rope | {"original_max_position_embeddings": 16})
    Path("model/generation_config.json").write_text("{}")
    for output in ("version_1.jsonl", "version_1.jsonl", "new"):
        assert run(f"{COMMAND} --model-defaults --output {output}")[0] == 0
    assert [call[1].context_length for call in calls] == [64, 64, 16]


def test_ctrl_c_does_not_wait_for_native_code():
    script = f"""
import hashlib, runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with runpy.run_path({interrupts.__file__!r})["stopping_at_once"]("go on", owns_process=True):
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**30)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        try:
            child.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.3)
            child.send_signal(signal.SIGINT)
            assert (child.wait(10), child.stderr.read()) == (130, b"go on\n")
        finally:
            child.kill()
