"""`replace_rows`, `stream` and `generate_many`, held to `generate`. All share a batch of three."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason
from jaxspec.decoding import loop
from jaxspec.decoding.state import as_decoder
from tests.decoding.three_prompts import (
    DRAFTING,
    KEY,
    MODEL,
    OPTIONS,
    PROMPTS,
    Letters,
    by_index,
    decode,
    generate,
    init,
    many,
    row,
    stream,
)
from tests.tables import noisy_copy


def test_a_new_request_runs_as_if_alone_and_disturbs_nobody():
    own = {
        "params": js.SamplingParams(0.6, top_k=3),
        "max_new_tokens": 7,
        "stop": js.Stop(eos=4, words=[[0, 0, 0]]),
        "processors": [js.BadWords([[2], [3, 3]])],
    }
    fresh = init(js.request_keys(jax.random.key(9), 1), [[3, 1]], **own)
    state = js.replace_rows(decode(init(), max_rounds=2), [1], fresh)
    out, undisturbed = decode(state).output, generate()
    chex.assert_trees_all_equal(
        row(out, 1), row(generate(jax.random.key(9), [[3, 1]] * 3, **own), 0)
    )
    for index in (0, 2):
        chex.assert_trees_all_equal(row(out, index), row(undisturbed, index))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, init())


def test_the_batch_makes_room_for_longer_lists():
    words, eos = [[0, 1, 2, 3, 4, 0]] * 5, [0, 1, 2, 3, 4]
    fresh = init(prompts=[[3, 1]], stop=js.Stop(eos), processors=[js.BadWords(words)])
    state = js.replace_rows(init(), 1, fresh)
    assert state.stop.eos[:, -5:].tolist() == [[-1] * 5, eos, [-1] * 5]
    assert state.stop.words[:, -1].tolist() == [[4] * 4, [-1] * 4, [4] * 4]
    bans = state.processor_states[0]
    assert bans.words[:2, -1, -6:].tolist() == [[-1, -1, -1, -1, 1, 1], words[0]]
    assert bans.recent[:2, -5:].tolist() == [[-1, -1, 1, 2, 3], [-1, -1, -1, 3, 1]]


def test_inactive_rows_stay_as_they_are_and_resume():
    before = decode(init(), max_rounds=1)
    after = decode(before, active=[True, False, True])
    chex.assert_trees_all_equal(row(after, 1), row(before, 1))
    assert after.output.running.tolist() == [False, True, False]
    chex.assert_trees_all_equal(decode(after).output, generate())


def test_decode_can_return_when_the_first_row_finishes():
    out = decode(init(max_new_tokens=[16, 1, 16]), until_any=True).output
    assert out.running.tolist() == [True, False, True]
    assert out.stats.rounds.tolist() == [1, 1, 1]


def test_the_cache_is_updated_in_place_but_the_callers_arrays_survive():
    state = init()
    loop.run_in_place(
        as_decoder(MODEL, **DRAFTING, processors=OPTIONS["processors"]),
        state,
        np.ones(3, bool),
        1,
        0,
    )
    assert state.cache.is_deleted()
    assert state.drafter_state.cache.is_deleted()
    keys, limits = js.request_keys(KEY, 3), jax.numpy.array([16, 16, 16])
    assert generate(keys, max_new_tokens=limits).to_lists() == generate().to_lists()
    assert not keys.is_deleted()
    assert not limits.is_deleted()


def test_under_match_a_key_gives_one_text_and_a_draft_shares_the_targets_noise():
    twin = generate(drafter=js.ModelDrafter(replace(MODEL, context_length=None), 2))
    assert twin.to_lists() == generate().to_lists()
    assert generate().stats.acceptance_rate < twin.stats.acceptance_rate == 1


def test_samples_of_a_prompt_lie_together_and_differ():
    out = generate(prompts=[[1, 2, 3]], num_samples=3)
    assert len(set(map(tuple, out.to_lists()))) == 3
    greedy = js.SamplingParams(0)
    assert generate(prompts=[[1, 2, 3]], params=greedy, num_samples=3).to_lists() == (
        generate(params=greedy).to_lists()[:1] * 3
    )
    completions = by_index(many(num_samples=3))
    assert [(c.index, c.sample) for c in completions] == [
        (i, j) for i in range(3) for j in range(3)
    ]
    assert [c.tokens for c in completions[:3]] == out.to_lists()


def test_stream_yields_what_generate_returns():
    limits = [16, 0, 9]
    expected, chunks = (
        generate(max_new_tokens=limits),
        list(stream(max_new_tokens=limits, tokenizer=Letters())),
    )
    for index, tokens in enumerate(expected.to_lists()):
        own = [chunk for chunk in chunks if chunk.row == index]
        assert [token for chunk in own for token in chunk.tokens] == tokens
        assert "".join(chunk.text for chunk in own) == Letters().decode(tokens)
        assert [x for c in own for x in c.logprobs] == expected.logprobs[
            index, : len(tokens)
        ].tolist()
        assert sum(c.num_accepted for c in own) == expected.stats.accepted_by_depth[index].sum()
        assert [c.finish_reason for c in own] == [0] * (len(own) - 1) + [FinishReason.LENGTH]
        chex.assert_trees_all_equal(own[-1].output, row(expected, index))


@pytest.mark.parametrize("end", range(2, 9))
def test_a_stop_string_ends_a_row_exactly_as_its_stop_word_would(end):
    # Unlike a string, a word may begin in the prompt, so the prompt's token is banned.
    options = {"processors": [js.BadWords([PROMPTS[1], [1, 1]])]}
    word = generate(**options).to_lists()[1][end - 2 : end]
    expected = row(generate(stop=js.Stop(words=[word]), **options), 1)
    options |= {"tokenizer": Letters(), "stop_strings": ["never", Letters().decode(word)]}
    chunks = [chunk for chunk in stream(**options) if chunk.row == 1]
    completion = by_index(many(**options))[1]
    assert completion.finish_reason == chunks[-1].finish_reason == FinishReason.STOP_WORD
    text = Letters().decode(expected.to_lists()[0])
    assert completion.text == "".join(chunk.text for chunk in chunks) == text
    chex.assert_trees_all_equal(completion.output, chunks[-1].output, expected)
    options["include_stop_string"] = False
    streamed = "".join(chunk.text for chunk in stream(**options) if chunk.row == 1)
    assert by_index(many(**options))[1].text == streamed == text[:-2]


def test_each_request_gets_what_generate_gives_at_its_index():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(5, size=rng.integers(1, 9)).tolist() for _ in range(30)]
    limits, temperatures = rng.integers(0, 17, 30), rng.choice([0, 0.5, 1.0], 30)
    keys = js.request_keys(KEY, 30)
    completions = list(many(iter(prompts), js.SamplingParams(temperatures), max_new_tokens=limits))
    assert [each.index for each in completions] != list(range(30))
    completions = by_index(completions)
    assert [each.index for each in completions] == list(range(30))
    for start in range(0, 30, 3):
        at = slice(start, start + 3)
        out = generate(keys[at], prompts[at], js.SamplingParams(temperatures[at]), limits[at])
        assert [each.tokens for each in completions[at]] == out.to_lists()
        chex.assert_trees_all_equal(completions[start].output, row(out, 0))


def test_skipping_some_samples_leaves_the_rest_as_they_were():
    skip = {(0, 0), (0, 1), (0, 2), (1, 1), (3, 0)}
    whole, rest = (
        [
            (each.index, each.sample, each.tokens)
            for each in by_index(many([*PROMPTS, []], num_samples=3, on_invalid="flag", skip=pairs))
        ]
        for pairs in ((), skip)
    )
    assert rest == [each for each in whole if each[:2] not in skip]


@pytest.mark.parametrize(("seconds_a_round", "most"), [(1.0, 1), (0.1, 4)])
def test_the_device_returns_to_the_host_often_enough_for_ctrl_c(monkeypatch, seconds_a_round, most):
    asked = []

    def run(decoder, state, active, rounds, stride):
        asked.append(rounds)
        return loop.run_in_place(decoder, state, active, rounds, stride)

    clock = SimpleNamespace(perf_counter=lambda: sum(asked) * seconds_a_round)
    monkeypatch.setattr("jaxspec.scheduling.dispatcher.time", clock)
    monkeypatch.setattr("jaxspec.scheduling.batch.run_in_place", run)
    assert [each.tokens for each in by_index(many())] == generate().to_lists()
    assert max(asked) == most


def test_the_text_of_a_stream_follows_the_whole_prompt():
    class Words:  # The last id of the first prompt is special.
        def decode(self, ids):
            return " ".join("abcde"[i] for i in ids if i != 3)

    text = "".join(chunk.text for chunk in stream(tokenizer=Words()) if chunk.row == 0)
    assert "b c" + text == Words().decode(PROMPTS[0] + generate().to_lists()[0])


def test_a_request_may_bring_its_own_settings():
    own = {
        "params": js.SamplingParams(0.6),
        "max_new_tokens": 7,
        "stop": js.Stop(eos=4, words=[[0, 0, 0]]),
        "processors": [js.BadWords([[2]])],
    }
    key = js.request_keys(jax.random.key(9), 1)[0]
    completions = by_index(many([PROMPTS[0], js.Request([3, 1], key=key, **own), PROMPTS[2]]))
    expected = generate().to_lists()
    expected[1] = generate(jax.random.key(9), [[3, 1]] * 3, **own).to_lists()[0]
    assert [each.tokens for each in completions] == expected


def test_a_request_may_bring_its_own_drafter_settings():
    maxima = {"window": 1, "guesses": 1, "max_ngram": 2}
    on, off = (js.LookaheadDrafter(ngram=ngram, **maxima) for ngram in (2, 1))
    requests = [PROMPTS[0], js.Request(PROMPTS[0], drafter=off), PROMPTS[0]]
    done = by_index(many(requests, js.SamplingParams(0.0), drafter=on, stop=js.Stop(eos=[])))
    assert done[0].tokens == done[1].tokens
    assert [int(each.output.stats.rounds[0]) < 16 for each in done] == [True, False, True]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1] * 25, r"context of 40 tokens; got 25 \+ 16"),
        ([], "is empty"),
        ([7], "ids from 0 to 4; got 7"),
        ("text", "a tokenizer must encode"),
        (js.Request([1], max_new_tokens=-1), "max_new_tokens must be from 0"),
        (js.Request([1], max_new_tokens=[1, 2]), "max_new_tokens must be a Python integer"),
        (js.Request([1], params=js.SamplingParams([1, 1])), "those of one request"),
        (js.Request([1], processors=[max]), r"processors\[0\] must be a Processor"),
        (js.Request([1], drafter=js.NgramDrafter()), "the call's kind, ModelDrafter; got Ngram"),
        (js.Request([1], drafter=js.ModelDrafter(DRAFTING["drafter"].model, 3)), "static settings"),
        (js.Request([1], drafter=js.ModelDrafter(noisy_copy(MODEL, 1.0), 2)), "the weights of"),
        (js.Request([1], processors=[js.BadWords([[[1]], [[2]]])]), "one a row, 1; got 2 lists"),
        (js.Request([1], stop_strings="x"), "tokenizer must be given"),
    ],
)
def test_a_bad_request_raises_at_once_or_is_flagged_alone(bad, message):
    with pytest.raises((ValueError, TypeError), match=f"request 3: .*{message}"):
        many([*PROMPTS, bad])
    *good, flagged = by_index(many([*PROMPTS, bad], on_invalid="flag"))
    assert [each.tokens for each in good] == generate().to_lists()
    assert (flagged.index, flagged.finish_reason, flagged.tokens) == (3, FinishReason.INVALID, [])
    assert flagged.error


def test_padded_prompts_are_not_taken_for_two_requests():
    tokens = np.array([prompt + [0] * (5 - len(prompt)) for prompt in PROMPTS])
    completions = by_index(many((tokens, np.array([3, 1, 5]))))
    assert [each.tokens for each in completions] == generate().to_lists()


def test_nothing_to_run():
    assert list(many([])) == []
    (only,) = many([[1] * 9], prompt_capacity=8, on_invalid="flag")
    assert only.error == "the prompt's length must be from 1 to 8; got 9"


def test_the_progress_bar_counts_completions(capsys):
    list(many(progress=True))
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "fresh", "message"),
    [
        ([0, 1], init, r"rows must have shape \(3,\)"),
        ([0, 1, 3], init, "rows must be from 0 to 2; got 3"),
        ([0, 1, 1], init, "rows must all differ"),
        ([0, 1, 2], lambda: replace(init(), processor_states=()), "same model, drafter, kinds"),
        ([0, 1, 2], lambda: init(capacity=17), r"same capacity.* \(17,\), not \(16,\)"),
    ],
)
def test_rows_that_do_not_fit_are_refused(rows, fresh, message):
    with pytest.raises(ValueError, match=message):
        js.replace_rows(init(), rows, fresh())


def test_a_stream_that_runs_several_rounds_ahead_yields_the_same_chunks(monkeypatch):
    def chunks():
        return list(stream(max_new_tokens=[16, 0, 9], tokenizer=Letters(), stop_strings="ca"))

    wanted = chunks()
    assert FinishReason.STOP_WORD in [chunk.finish_reason for chunk in wanted]
    monkeypatch.setattr("jaxspec.decoding.stream.on_cpu", lambda: False)
    got = chunks()
    chex.assert_trees_all_equal(*([chunk.output for chunk in each] for each in (got, wanted)))
    assert [replace(c, output=None) for c in got] == [replace(c, output=None) for c in wanted]
