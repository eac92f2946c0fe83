"""`generate --output`, broken off at any point and run again."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxspec.cli import interrupts, json_lines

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


def test_a_finished_run_loads_no_model(run, unbroken, monkeypatch):
    monkeypatch.delattr("jaxspec.cli.models.load")
    assert "out has 8 of 8 results" in run(f"{LINE} --output out --batch-size 3")[2]
    assert OUT.read_bytes() == unbroken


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


def test_two_runs_do_not_share_a_file(run, unbroken):
    fcntl = pytest.importorskip("fcntl")
    with OUT.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is writing out" in run(f"{LINE} --output out")[2]


def test_an_interrupted_run_says_how_to_go_on(run, unbroken, monkeypatch):
    def write_three(completions, entries, file, write=json_lines.write):
        write([next(completions) for _ in range(3)], entries, file)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(json_lines, "write", write_three)
        status, _, err = run(f"{LINE} --output new")
    assert status == 130
    assert err.endswith("Run the same command again to finish new\n")
    run(f"{LINE} --output new")
    assert Path("new").read_bytes() == unbroken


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
