"""What every drafter must do. To cover a new one, add it to `DRAFTERS` in `registry.py`.

All runs of a drafter share one set of shapes, so that it compiles once for each verifier.
"""

import functools
import itertools
import operator
import re
from dataclasses import replace
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.grammar.stack import START
from tests.decoding.cases import Case, outcomes
from tests.drafters.registry import (
    BATCH,
    CAPACITY,
    CHAINS,
    DRAFTERS,
    GREEDY,
    LARGE_BATCH,
    MIXED,
    PROMPT_CAPACITY,
    PROMPTS,
    SAMPLED,
    TARGET,
    drafter,
    every_drafter,
)
from tests.stats import SIGNIFICANCE, p_value


def start(name, cases, seed=0, prefill_chunk_size=3, size=BATCH):
    """A batch that repeats `cases` over and over, prefilled."""

    def column(read):
        return np.array([read(case) for case in cases])[np.arange(size) % len(cases)]

    def field(name):
        return column(operator.attrgetter(name))

    prompts = column(lambda case: np.resize(case.prompt, PROMPT_CAPACITY))
    return js.init(
        jax.random.key(seed),
        TARGET,
        (prompts, column(lambda case: len(case.prompt))),
        js.SamplingParams(field("temperature"), top_p=field("top_p")),
        max_new_tokens=field("max_new_tokens"),
        drafter=drafter(name),
        processors=[js.Penalties(field("repetition"), frequency=field("frequency"))],
        stop=js.Stop(eos=column(lambda case: case.eos or (-1,))),
        capacity=CAPACITY,
        prompt_capacity=PROMPT_CAPACITY,
        prefill_chunk_size=prefill_chunk_size,
    )


def finish(name, state, verifier="match", active=True, max_rounds=None):
    active = np.broadcast_to(active, state.keys.shape)
    options = {"verifier": verifier, "active": active, "max_rounds": max_rounds}
    return js.decode(state, TARGET, drafter=drafter(name), processors=[js.Penalties()], **options)


@functools.cache
def mixed_run(name):
    return finish(name, start(name, MIXED))


def assert_same(got, expected, rows=slice(None)):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a)[rows], b)


def assert_greedy_rows_are_right(output):
    endings = zip(output.to_lists(include_eos=True), output.finish_reason.tolist(), strict=True)
    for case, (tokens, reason) in zip(GREEDY, endings, strict=False):
        assert {(tuple(tokens), reason): 1.0} == outcomes(TARGET, case)
    assert np.asarray(output.stats.accepted_by_depth)[: len(GREEDY)].any()


@every_drafter
def test_greedy_output_is_plain_greedy_output(name):
    assert_greedy_rows_are_right(mixed_run(name).output)


@every_drafter
def test_a_key_gives_the_text_of_plain_sampling(name):
    output = mixed_run(name).output
    assert_same(output.tokens, mixed_run("plain").output.tokens)
    assert np.asarray(output.stats.accepted_by_depth)[len(GREEDY) : len(MIXED), :2].any(0).all()


@every_drafter
def test_a_second_call_does_not_depend_on_the_first(name):
    first = mixed_run(name)
    finish(name, start(name, SAMPLED[::-1], seed=1))
    assert_same(finish(name, start(name, MIXED)).output, first.output)


@every_drafter
def test_a_request_runs_alike_in_any_slot_after_any_other(name):
    busy = finish(name, start(name, SAMPLED[::-1], seed=1), max_rounds=3)
    rows = np.roll(np.arange(BATCH), 7)
    output = finish(name, js.replace_rows(busy, rows, start(name, MIXED))).output
    assert_same(output, mixed_run(name).output, rows)


@every_drafter
def test_a_row_that_waits_loses_nothing(name):
    state = finish(name, start(name, MIXED), max_rounds=1)
    state = finish(name, state, active=np.arange(BATCH) % 7 < 3)
    outputs = finish(name, state).output, mixed_run(name).output
    if name == "suffix":  # Its drafts, though not its text, depend on how far its siblings are.
        outputs = [replace(output, stats=None) for output in outputs]
    assert_same(*outputs)


@every_drafter
def test_the_size_of_a_prefill_chunk_changes_nothing(name):
    whole = finish(name, start(name, MIXED, prefill_chunk_size=PROMPT_CAPACITY))
    assert_same(whole.output, mixed_run(name).output)


# Two free tokens, seven that are forced, a free one and maybe an EOS.
PATTERN, LETTERS, EOS = "[ab][abc]dcbadcb[bd]a?", "abcd", 4


@functools.cache
# Moving each row's stack and tables, at their usual sizes, would take most of the time.
@mock.patch.multiple("jaxspec.processors.constraint", START=START[:8], _LEAST_ENTRIES=2**8)
def constrained_run(name, verifier="match", seed=0):
    constraint = js.Constraint.regex(PATTERN, [letter.encode() for letter in LETTERS])
    prompts, options = [PROMPTS[-1]] * BATCH, {"max_new_tokens": CAPACITY, "stop": js.Stop(EOS)}
    options |= {"drafter": drafter(name), "processors": [constraint], "verifier": verifier}
    options |= {"prompt_capacity": PROMPT_CAPACITY, "prefill_chunk_size": 3}
    return js.generate(jax.random.key(seed), TARGET, prompts, **options)


@every_drafter
def test_a_constraint_gives_the_text_of_plain_sampling_and_forced_text_in_runs(name):
    output = constrained_run(name)
    assert_same(output.tokens, constrained_run("plain").tokens)
    # Row 0 drafts two deep at least, so the seven take at most three rounds.
    assert output.stats.rounds[0] <= output.num_drawn[0] - 4


def test_rejection_sampling_keeps_the_constrained_distribution():
    texts = [f"{a}{b}dcbadcb{c}{d}" for a in "ab" for b in "abc" for c in "bd" for d in ("", "a")]
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    outputs = [(*map(LETTERS.index, text), EOS) for text in texts]

    def chance(tokens, index):
        weights = np.exp(TARGET.logits_after([*PROMPTS[-1], *tokens[:index]]))
        allowed = {each[index] for each in outputs if each[:index] == tokens[:index]}
        return weights[tokens[index]] / weights[[*allowed]].sum()

    expected = [np.prod([chance(each, index) for index in range(len(each))]) for each in outputs]
    runs = (constrained_run("model", "rejection", seed) for seed in range(25))
    seen = [outputs.index(tuple(row)) for run in runs for row in run.to_lists(include_eos=True)]
    assert p_value(seen, expected) > SIGNIFICANCE


@functools.partial(jax.jit, static_argnames="size")
def split_keys(seed, size):
    return js.request_keys(jax.random.key(seed), size)


def whole_sequence_p_value(name, verifier, num_batches, size=LARGE_BATCH):
    """Of sampled rows that share their batches with greedy ones, which must be right too."""
    controls = {"temperature": 1.3, "top_p": 0.9, "frequency": 0.4, "eos": (3,)}
    case = Case((0, 1, 2, 0, 1), max_new_tokens=4, **controls)
    expected = {tokens: chance for (tokens, _), chance in outcomes(TARGET, case).items()}
    bins, seen = {tokens: index for index, tokens in enumerate(expected)}, []
    # One long row would keep a whole batch running, so only the first has any.
    first = start(name, GREEDY + [case] * (size - len(GREEDY)), size=size)
    later = start(name, [case], size=size)
    for seed in range(num_batches):
        greedy, keys = [] if seed else GREEDY, split_keys(seed, size)
        output = finish(name, replace(later, keys=keys) if seed else first, verifier).output
        if greedy:
            assert_greedy_rows_are_right(output)
        rows = output.to_lists(include_eos=True)[len(greedy) :]
        seen += [bins.get(tuple(tokens), -1) for tokens in rows]
    return p_value(seen, list(expected.values()))


# Each verifier gets one large sample. The rest reuse the shapes that have already compiled.
LARGE_SAMPLES = {
    ("ngram", "match"): 16,
    ("siblings", "auto"): 32,
    ("model", "block"): 32,
    ("eagle3", "rejection"): 4,
}
PAIRS = [
    *itertools.product(DRAFTERS, ["match"]),
    *itertools.product(CHAINS, ["rejection", "block"]),
    ("siblings", "auto"),
]


@pytest.mark.parametrize(("name", "verifier"), PAIRS)
def test_whole_sequences_have_the_targets_distribution(name, verifier):
    large = LARGE_SAMPLES.get((name, verifier))
    batches = (large, LARGE_BATCH) if large else (50, BATCH)
    assert whole_sequence_p_value(name, verifier, *batches) > SIGNIFICANCE


@pytest.mark.parametrize("verifier", ["rejection", "block"])
@pytest.mark.parametrize("name", [name for name in DRAFTERS if name not in CHAINS])
def test_a_verifier_refuses_the_drafters_that_it_is_not_exact_for(name, verifier):
    with pytest.raises(ValueError, match=f"'{verifier}' is exact only for a chain"):
        finish(name, mixed_run(name), verifier)


def test_typical_acceptance_keeps_greedy_output_but_not_the_distribution():
    assert whole_sequence_p_value("ngram", "typical", 1) < SIGNIFICANCE


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_a_chain_that_is_unrolled_and_unprocessed_is_the_same(name, monkeypatch):
    params = js.SamplingParams([0.5, 1.0, 2.0], top_p=[1.0, 0.6, 0.9])

    def first_round(*processors):
        parts = {"drafter": drafter(name), "processors": processors}
        state = js.init(jax.random.key(0), TARGET, PROMPTS[:3], params, max_new_tokens=9, **parts)
        return js.step(state, TARGET, **parts).tree

    rolled = first_round(js.Penalties())
    monkeypatch.setattr("jaxspec.drafters.shared.sampled.runs_unsplit_on_kernels", lambda *_: True)
    chex.assert_trees_all_close(first_round(), rolled, atol=1e-5)
