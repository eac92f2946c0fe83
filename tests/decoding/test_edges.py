"""Promises of the loop, the slots and `rescore` that only unusual input puts to the test."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason
from tests.models.tiny import tiny_model
from tests.tables import VOCAB, FixedDrafter, random_model, table_model

KEY, GREEDY = jax.random.key(0), js.SamplingParams(0.0)
COUNTING = table_model(9 * np.roll(np.eye(VOCAB), 1, axis=1))  # 0, 1, 2, 3, 4, 0, ...


def start(prompts, drafter):
    return js.init(KEY, COUNTING, prompts, GREEDY, max_new_tokens=4, drafter=drafter)


@pytest.mark.parametrize(("length", "has_loop"), [(16, False), (17, True)])
def test_prompts_of_one_chunk_are_prefilled_without_a_loop(length, has_loop):
    # On a GPU the host waits for each test of a loop, and could start nothing else meanwhile.
    def init(model):
        return js.init(KEY, model, [[0] * length], max_new_tokens=4, prefill_chunk_size=16)

    assert ("while" in str(jax.make_jaxpr(init)(COUNTING))) == has_loop


def test_the_compiler_does_not_attend_to_an_empty_cache_itself():
    """It would take seconds to fold such a product into a constant."""

    def products(length):
        def init(model, prompts):
            return js.init(KEY, model, prompts, max_new_tokens=4, prefill_chunk_size=16)

        lowered = jax.jit(init).lower(tiny_model(), np.ones((7, length), int))
        return lowered.compile().as_text().count(" dot(")

    assert products(16) == products(17) > 0


def test_a_drafter_that_proposes_no_node_cannot_hold_a_row_back():
    drafter = replace(FixedDrafter.of([1]), num_nodes=np.int32(0))
    out = js.step(start([[0]], drafter), COUNTING, drafter=drafter).state.output
    assert out.to_lists() == [[1]]
    assert out.stats.acceptance_rate == 0


def test_a_verifier_that_emits_an_unknown_id_flags_the_row():
    def too_high(key, tree, logits, params, *, position):
        return js.Verdict(position[:, None] + VOCAB, position, position == 0, position[:, None])

    out = js.step(start([[0]], None), COUNTING, verifier=too_high).state.output
    assert (out.to_lists(), out.finish_reason.tolist()) == ([[]], [FinishReason.INVALID])


@pytest.mark.parametrize(("row", "prompt"), [(-1, 0), (0, 3), (1, 0)])
def test_a_traced_row_out_of_range_is_skipped(row, prompt):
    state = jax.jit(js.replace_rows)(start([[0]], None), row, start([[3]], None))
    assert state.output.prompts[0, 0] == prompt


def test_a_chunk_does_not_count_a_drafted_eos_among_its_tokens():
    options = {"max_new_tokens": 4, "drafter": FixedDrafter.of([1, 2]), "stop": js.Stop(2)}
    (chunk,) = js.stream(KEY, COUNTING, [[0]], GREEDY, **options)
    assert (chunk.tokens, chunk.num_accepted) == ([1], 1)


def test_each_prompt_of_generate_many_may_have_its_own_eos():
    stop = js.Stop(eos=[[2], [3]])
    done = js.generate_many(KEY, COUNTING, [[0]] * 2, GREEDY, max_new_tokens=4, stop=stop)
    assert {each.index: each.tokens for each in done} == {0: [1], 1: [1, 2]}


def test_every_sample_of_a_refused_request_is_reported():
    done = js.generate_many(KEY, COUNTING, [[]], max_new_tokens=4, num_samples=3, on_invalid="flag")
    assert [(each.sample, bool(each.error)) for each in done] == [(0, True), (1, True), (2, True)]


def test_rescore_drops_padding_and_follows_a_processor_that_changes_parameters():
    model = random_model(0, width=VOCAB + 2, vocab_size=VOCAB)
    processors = [js.TopPDecay(0.7, 0.2)]
    out = js.generate(KEY, model, [[1]], max_new_tokens=6, processors=processors, logprobs=True)
    history = out.history(pad=0)
    block = js.Block(
        history, jnp.arange(history.size)[None], jnp.tri(history.size, dtype=bool)[None]
    )
    logits = out.align(model.forward(model.init_cache(1, 0), block).hidden)
    scores = js.rescore(logits, out, js.SamplingParams(), processors=processors, vocab_size=VOCAB)
    np.testing.assert_allclose(scores.logprobs, out.logprobs, atol=1e-5)
    np.testing.assert_allclose(scores.raw_logprobs, out.raw_logprobs, atol=1e-5)
