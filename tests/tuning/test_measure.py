"""What `tune` counts on real runs. The clock is a counter, so nothing depends on timing."""

import functools
import itertools
import types
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.tuning import search
from tests.compilations import compilations
from tests.tables import noisy_copy, random_model

MODEL = random_model(0)
PROMPTS = [[1], [2, 3], [4] * 20]
DRAFTER = js.ModelDrafter(noisy_copy(MODEL, 1.0), length=2)


def test_it_counts_what_generate_does_and_compiles_each_trial_once(monkeypatch):
    ticks = map(float, itertools.count())
    monkeypatch.setattr(search, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(search, "next_length", lambda trials: None)
    keys, params = np.arange(6, dtype=np.uint32).reshape(3, 2), js.SamplingParams(0.7, top_k=3)
    options = {"max_new_tokens": 24, "processors": [js.MinLength(9)], "stop": js.Stop(eos=0)}

    run = functools.partial(js.generate, drafter=DRAFTER, prompt_capacity=32, **options)
    with compilations() as names:
        report = js.tune(keys, MODEL, PROMPTS, params, drafters=[DRAFTER], batch_size=2, **options)
        outputs = [
            run(keys[np.array(rows)], MODEL, [PROMPTS[row] for row in rows], params)
            for rows in ([0, 1], [2, 0])
        ]
    assert 0 < names.count("jit(_run)") <= 2  # So generate reuses the drafter's loop.

    out = jax.tree.map(lambda *leaves: np.concatenate(leaves), *outputs)
    rounds, (plain, drafted) = out.stats.rounds, report.trials
    assert (plain.name, plain.drafter, plain.tokens_per_round) == ("plain", None, 1)
    assert (drafted.name, drafted.length) == ("ModelDrafter", 2)
    assert drafted.tokens_per_round == pytest.approx(out.num_drawn.sum() / rounds.sum())
    accepted = np.sum(out.stats.accepted_by_depth, axis=0) / rounds.sum()
    np.testing.assert_allclose(drafted.acceptance_by_depth, accepted, rtol=1e-6)
    # Each batch took one tick to prefill and one to decode, for as long as its slowest row ran.
    assert drafted.round_seconds == pytest.approx(2 / rounds.reshape(2, 2).max(axis=1).sum())
    assert drafted.prefill_seconds == 1

    broken = replace(MODEL, table=MODEL.table.at[:, 3].set(np.nan))
    with pytest.raises(ValueError, match=r"prompts\[1\] ended as INVALID"):
        js.tune(keys, broken, PROMPTS, params, drafters=[DRAFTER], batch_size=2, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"drafters": DRAFTER}, TypeError, "drafters must be a list or a dict; got ModelDrafter"),
        ({"drafters": []}, ValueError, "drafters must hold at least one"),
        ({"drafters": [None]}, ValueError, "drafters must leave out None"),
        ({"drafters": {"plain": DRAFTER}}, ValueError, "the name 'plain'"),
        ({"drafters": [MODEL]}, TypeError, r"Pass ModelDrafter\(model\)"),
        ({"batch_size": 0}, ValueError, "batch_size must be from 1"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be from 1"),
        ({"prompts": [[1], [9]]}, ValueError, r"prompts must be ids .* got 9 at index \[1, 0\]"),
        ({"model": random_model(0, context_length=24)}, ValueError, r"got 20 \+ 8 in row 2"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = {"model": MODEL, "prompts": PROMPTS, "max_new_tokens": 8, "drafters": [DRAFTER]}
    with pytest.raises(error, match=message):
        js.tune(jax.random.key(0), **arguments | changes)


def test_two_drafters_of_a_kind_are_told_apart():
    names = search._named([js.NgramDrafter(), DRAFTER, js.NgramDrafter(min_ngram=2)])
    assert list(names) == ["NgramDrafter [0]", "ModelDrafter", "NgramDrafter [2]"]
