"""`jaxspec check` passes what is right, and finds faults planted in a stand-in for the kernels."""

import argparse
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.cli import check
from jaxspec.cli.kernel_check import compare as kernel_check
from jaxspec.cli.kernel_check.cases import CallArguments, CheckedLogits, KernelCase, cases
from jaxspec.cli.kernel_check.compare import faults_in_draws
from pallas_kernels.support import obstacle

DRAWS = 2**11


@pytest.fixture(scope="module")
def rows():
    return CheckedLogits(128, 256, "float32")


@pytest.fixture(scope="module")
def runner(rows):
    """Makes a `Run` of a step on XLA, whose parameters or results may be tampered with."""
    by_name = {case.name: case for case in cases(rows)}
    compiled = functools.cache(lambda step: jax.jit(functools.partial(step, backend="xla")))

    @functools.cache
    def make(name, seed, before=lambda params: params, after=lambda results: results):
        case, params = by_name[name], functools.cache(lambda turn: before(rows.params(turn)))

        def run(turn):
            arguments = CallArguments(jax.random.key(1000 * seed + turn), params(turn))
            return after(compiled(case.step)(arguments, *case.arrays))

        return functools.cache(run)

    return make


def run_check(*flags):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args(flags))


def scaled(field, factor):
    return lambda tree: replace(tree, **{field: getattr(tree, field) * np.float32(factor)})


@pytest.mark.parametrize(
    ("tampering", "fault"),
    [
        ({}, None),
        ({"before": scaled("min_p", 0.8)}, "min-p: a dropped token was drawn"),
        ({"before": scaled("temperature", 0.5)}, "top-p: the tokens have another distribution"),
        ({"after": scaled("raw_logprobs", 1.001)}, "the normaliser of raw_logprobs has"),
        ({"after": lambda drawn: replace(drawn, kept=drawn.kept + 1)}, "kept has 57 where"),
        ({"after": lambda drawn: replace(drawn, ok=~drawn.ok)}, "a valid row was flagged"),
        ({"after": lambda drawn: replace(drawn, tokens=drawn.tokens + 256)}, "an id was out of"),
    ],
)
def test_faults_in_sampling_are_found(tampering, fault, rows, runner):
    name = "sample, with log-probs"
    draws = 128 if "after" in tampering else DRAWS
    found = next(faults_in_draws(runner(name, 1, **tampering), runner(name, 2), rows, draws), None)
    assert found is None if fault is None else found.startswith(fault)


def test_a_race_is_found(rows, runner):
    name = "sample, with log-probs"
    draws, calls = runner(name, 1), iter(range(DRAWS))
    faults = faults_in_draws(lambda _: draws(next(calls) % 7), runner(name, 2), rows, 128)
    assert next(faults) == "one key gave two different results"


def test_a_verifier_that_accepts_nothing_is_found(rows, runner):
    def reject_all(verdict):
        return replace(verdict, num_accepted=0 * verdict.num_accepted)

    xla = runner("accept_drafts", 2)
    assert not list(faults_in_draws(runner("accept_drafts", 1), xla, rows, DRAWS))
    faults = faults_in_draws(runner("accept_drafts", 1, after=reject_all), xla, rows, DRAWS)
    assert any("numbers of accepted drafts" in fault for fault in faults)


def test_the_command_reports_each_step_and_fails_if_one_does(monkeypatch, capsys):
    def lacking(turn, *, backend):
        raise check.KernelUnavailableError("the kernel needs more")

    stand_ins = [
        KernelCase("right", lambda turn, *, backend: turn.params.top_p, (), tolerance=0),
        KernelCase("wrong", lambda turn, *, backend: jnp.int32(backend == "xla"), (), tolerance=1),
        KernelCase("varying", lambda _, x, *, backend: x * len(x), (jnp.ones(2),), 0, by_row=1),
        KernelCase("lacking", lacking, ()),
    ]
    monkeypatch.setattr(kernel_check, "backend_info", lambda *_, **__: None)
    monkeypatch.setattr(kernel_check, "cases", lambda _: stand_ins)
    assert run_check("--batch-size", "2", "--vocab-size", "256") == 1
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert lines["right"].endswith("agrees")
    assert lines["wrong"].endswith("FAILED: the result has 0 where XLA has 1")
    assert lines["varying"].endswith("FAILED: a row has other bits alone than in its batch")
    assert lines["lacking"].endswith("skipped: the kernel needs more")
    assert "FAILED on this device" in lines["The"]


def test_the_command_says_why_there_is_nothing_to_check(capsys):
    size = 2**20 + 1
    assert run_check("--vocab-size", str(size)) == 0
    assert f"Nothing to check: {obstacle(size)}" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_command_passes_on_this_gpu(capsys):
    assert run_check() == 0, capsys.readouterr().out
    assert js.backend_info().name == "pallas"
