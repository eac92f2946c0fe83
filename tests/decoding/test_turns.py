"""`extend`, held to a float64 reference that takes each turn's whole history as a new prompt."""

import functools
from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason
from tests.compilations import compilations
from tests.decoding.cases import Case, next_probs, outcomes
from tests.stats import assert_distribution
from tests.tables import BUSHY, random_model, table_model

KEY, GREEDY = jax.random.key(0), js.SamplingParams(0.0)
MODEL = random_model(4, context_length=40)
PROMPTS = [[1, 2, 3], [4], [0, 0, 1, 2, 2], [3, 3]]
TURNS = [
    ([[2, 0, 4], [], None, [1, 1]], [5, 3, 4, 4]),
    ([[], [3, 3, 0], [2], None], [4, 0, 6, 1]),
    ([None, [1], [], [4, 0, 1, 2, 3]], [1, 6, 2, 5]),
]
FIRST_LIMITS = [6, 5, 3, 0]
CASE = Case(
    eos=(0,), stop_words=((3, 3),), min_length=2, frequency=0.6, repetition=1.3, no_repeat=4
)
STOP = js.Stop(CASE.eos, CASE.stop_words)
PROCESSORS = [js.Penalties(1.3, frequency=0.6), js.MinLength(2), js.NoRepeatNgram(4)]
TWIN = js.ModelDrafter(MODEL, 2)
DRAFTERS = {"plain": None, "tree": BUSHY, "twin": TWIN}


def converse(drafter, params, turns=TURNS, processors=PROCESSORS):
    parts = {"drafter": drafter, "processors": processors}
    options = {"capacity": 32, "stop": STOP, "logprobs": True, "max_new_tokens": FIRST_LIMITS}
    state = js.decode(js.init(KEY, MODEL, PROMPTS, params, **options, **parts), MODEL, **parts)
    for given, limits in turns:
        state = js.extend(state, MODEL, given, max_new_tokens=limits, prefill_chunk_size=2, **parts)
        state = js.decode(state, MODEL, **parts)
    return state


@functools.cache
def sampled():
    return converse(BUSHY, js.SamplingParams(0.8, top_k=3)).output


def start(**options):
    return js.init(KEY, MODEL, PROMPTS, GREEDY, **{"max_new_tokens": 3, "capacity": 32} | options)


def turns_of(row):
    turns = [([], FIRST_LIMITS[row]), *((given[row], limits[row]) for given, limits in TURNS)]
    return [turn for turn in turns if turn[0] is not None]


@pytest.mark.parametrize("way", DRAFTERS)
def test_greedy_turns_equal_decoding_the_whole_history_afresh(way):
    out, reasons = jax.device_get(converse(DRAFTERS[way], GREEDY).output), set()
    for row, prompt in enumerate(PROMPTS):
        tokens, mask = [], []
        for given, limit in turns_of(row):
            case = replace(CASE, prompt=(*prompt, *tokens, *given), max_new_tokens=limit)
            ((drawn, reason),) = outcomes(MODEL, case)
            tokens += [*given, *drawn]
            mask += [False] * len(given) + [True] * len(drawn)
            reasons.add(reason)
        assert out.to_lists(include_eos=True)[row] == tokens
        assert out.mask[row].tolist() == mask + [False] * (32 - len(mask))
        assert out.finish_reason[row] == reason
        assert out.lengths[row] == len(tokens) - (reason == FinishReason.EOS)
    assert reasons == {FinishReason.EOS, FinishReason.STOP_WORD, FinishReason.LENGTH}
    if way == "twin":  # So its cache has kept up, also where a turn ended with it behind.
        assert out.stats.acceptance_rate == 1
    if way == "plain":
        assert out.tokens_per_round == 1


def test_the_logprobs_of_all_turns_are_the_references_when_drawn_rescored_and_scored():
    out, params = sampled(), js.SamplingParams(0.8, top_k=3)
    expected, logits = np.zeros((3, 4, 32)), np.full((4, 32, 5), np.nan, np.float32)
    for row, tokens in enumerate(out.to_lists(include_eos=True)):
        starts = np.flatnonzero(np.asarray(out.turn_limits[row]) >= 0)
        for place in np.flatnonzero(out.mask[row]):
            first = starts[starts <= place].max()
            case = replace(CASE, prompt=(*PROMPTS[row], *tokens[:first]), temperature=0.8, top_k=3)
            probs = next_probs(MODEL, case, tokens[first:place])
            expected[:, row, place] = [np.log(p[tokens[place]]) for p in probs]
            logits[row, place] = MODEL.logits_after(PROMPTS[row] + tokens[:place])
    controls = {"params": params, "processors": PROCESSORS, "stop": STOP}
    scores = js.score(MODEL, out, **controls)
    np.testing.assert_array_equal(scores.mask, out.mask)
    for got in (out, js.rescore(logits, out, **controls), scores):
        kinds = got.logprobs, got.tempered_logprobs, got.raw_logprobs
        np.testing.assert_allclose(kinds, expected, atol=1e-5)


def test_process_logits_replays_only_the_latest_turn():
    out = sampled()
    logits, _ = js.process_logits([js.Penalties(frequency=1.0)], out, np.zeros((4, 5), np.float32))
    for row, tokens in enumerate(out.to_lists(include_eos=True)):
        first = np.flatnonzero(np.asarray(out.turn_limits[row]) >= 0).max()
        np.testing.assert_array_equal(logits[row], -np.bincount(tokens[first:], minlength=5))


@pytest.mark.parametrize("verifier", ["match", "block"])
def test_sampled_turns_share_no_noise_even_after_an_eos(verifier):
    p = np.array([0.4, 0.25, 0.35])
    model, draft = table_model(np.log(p), eos=(0,)), table_model(np.log([0.2, 0.7, 0.1]))
    parts = {"drafter": js.ModelDrafter(draft, 2)}
    state = js.init(KEY, model, [[1]], max_new_tokens=1, capacity=3, num_samples=4096, **parts)
    state = js.decode(state, model, verifier=verifier, **parts)
    for _ in range(2):
        state = js.extend(state, model, np.full((4096, 1), -1), max_new_tokens=1, **parts)
        state = js.decode(state, model, verifier=verifier, **parts)
    codes = np.asarray(state.output.tokens) @ [9, 3, 1]
    assert_distribution(codes, np.einsum("i,j,k->ijk", p, p, p).ravel())


def test_none_leaves_a_running_row_as_it_is():
    parts = {"drafter": TWIN, "processors": PROCESSORS}
    before = start(max_new_tokens=9, stop=STOP, logprobs=True, **parts)
    before = js.decode(before, MODEL, max_rounds=1, **parts)
    options = {"max_new_tokens": [2] * 4, "prefill_chunk_size": 2, **parts}
    after = js.extend(before, MODEL, [None, [1], None, [2]], **options)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    rows = [jax.tree.map(lambda x: x[::2], replace(each, keys=None)) for each in (after, before)]
    chex.assert_trees_all_equal(*rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Echo:
    """A user's processor, whose state is as wide as the prompts. It recites them backwards."""

    def init(self, sequences, stop, vocab_size):
        return sequences.prompts, sequences.prompt_lengths - 1, sequences.max_new_tokens

    def advance(self, state, token):
        return state[0], state[1] - 1, state[2] - 1

    def apply(self, state, logits, params):
        prompts, place, left = state
        token = jnp.where(left == 1, 0, prompts[jnp.arange(len(place)), place])
        return logits + 99 * jax.nn.one_hot(token, logits.shape[1]), params


def test_a_users_processor_sees_all_earlier_tokens_as_its_prompt_and_the_turns_limit():
    parts = {"processors": [Echo()]}
    state = js.decode(start(**parts), MODEL, max_rounds=1, **parts)
    state = js.extend(state, MODEL, [[4, 1], [2], None, []], max_new_tokens=4, **parts)
    out = js.decode(state, MODEL, **parts).output
    assert out.to_lists() == [[3, 4, 1, 1, 4, 3, 0], [4, 2, 2, 4, 4, 0], [2, 2, 0], [3, 3, 3, 3, 0]]
    np.testing.assert_allclose(js.score(MODEL, out, **parts).tempered_logprobs, 0, atol=1e-6)


def test_each_turn_has_a_constraint_of_its_own():
    spellings, stop = [b"", b"a", b"b", b"c", b"d"], js.Stop(0)
    first, second = ([js.Constraint.choice([text], spellings)] for text in ("ab", "d"))
    state = js.decode(start(stop=stop, processors=first), MODEL, processors=first)
    for given, processors in (([[3]] * 4, first), ([[]] * 4, second)):
        state = js.extend(state, MODEL, given, max_new_tokens=3, processors=processors)
        state = js.decode(state, MODEL, processors=processors)
    assert state.output.to_lists() == [[1, 2, 0, 3, 1, 2, 0, 4]] * 4


def test_lookahead_takes_given_tokens_into_its_pool():
    drafter, prompts = js.LookaheadDrafter(1, 3, 1), [[1, 2], [4]]
    sizes = {"max_new_tokens": 0, "drafter": drafter, "prefill_chunk_size": 2}
    state = js.extend(js.init(KEY, MODEL, prompts, **sizes), MODEL, [[3, 0, 1], [2, 2]], **sizes)
    whole = js.init(KEY, MODEL, [[1, 2, 3, 0, 1], [4, 2, 2]], **sizes)
    chex.assert_trees_all_equal(state.drafter_state.pool, whole.drafter_state.pool)
    chex.assert_trees_all_equal(state.cache, whole.cache)


def test_a_model_that_was_put_on_a_device_compiles_its_loop_once():
    model = jax.device_put(MODEL, jax.devices()[0])
    state = js.decode(js.init(KEY, model, PROMPTS, max_new_tokens=4), model, max_rounds=1)
    with compilations() as compiled:
        js.decode(state, model, max_rounds=1)
    assert compiled == []


def test_turns_run_in_a_scan_on_traced_tokens():
    def turn(state, given):
        return js.decode(js.extend(state, MODEL, given, max_new_tokens=2), MODEL), None

    given = np.array([[[1, 2], [3, -1], [-1, -1], [0, 0]]] * 2)
    traced = jax.lax.scan(turn, start(), given)[0]
    eager = turn(start(), [[1, 2], [3], [], [0, 0]])[0]
    with compilations() as compiled:
        eager = turn(eager, [[1, 2], [3], [], [0, 0]])[0]
    assert compiled == []
    chex.assert_trees_all_equal(traced.output, eager.output)


def test_traced_faults_flag_their_own_rows_and_append_nothing():
    @jax.jit
    def extend(state, given, limits):
        return js.extend(state, MODEL, given, max_new_tokens=limits)

    before = js.decode(start(stop=js.Stop([0, 1, 2, 3])), MODEL)
    after = extend(before, [[5], [1], [1, 2], [1]], np.array([1, 32, 2, -1]))
    assert after.output.running.tolist() == [False, False, True, False]
    expected = before.output.to_lists(include_eos=True)
    expected[2] += [1, 2]
    assert after.output.to_lists() == expected
    again = extend(after, [[1], [1], [1, 2], [1]], np.ones(4, int)).output
    assert (again.finish_reason == FinishReason.INVALID).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1]], {}, "tokens must have an entry for each row, 4; got 1"),
        ([1, 2, 3, 4], {}, r"tokens must be a list of lists .* tokens\[0\] is 1"),
        (["a"] * 4, {}, r"tokens\[0\] must be token ids; got text"),
        (None, {}, "tokens must be a list of lists .* got None"),
        ([[5]] * 4, {}, "tokens must be ids from 0 to 4; got 5"),
        (np.array([[-1, 1]] * 4), {}, "tokens must be ids from 0 to 4; got -1"),
        ((np.ones((4, 1), int), np.full(4, 2)), {}, "lengths of tokens must be from 0 to 1; got 2"),
        ([[]] * 4, {"max_new_tokens": -1}, "max_new_tokens must be from 0"),
        ([[]] * 4, {"max_new_tokens": [1, 2]}, "max_new_tokens must be a scalar or have one"),
        (
            [None, [1] * 32, [], []],
            {},
            r"capacity=32 that .*; got 0 \+ 32 \+ 1 in row 1",
        ),
        ([[]] * 4, {"drafter": BUSHY}, "drafter must be None"),
    ],
)
def test_bad_arguments(tokens, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.extend(start(), MODEL, tokens, **{"max_new_tokens": 1} | options)


def test_a_turn_must_fit_the_context():
    state = start(capacity=64)
    with pytest.raises(ValueError, match=r"context of 40 tokens; got 5 \+ 1 \+ 35 in row 2"):
        js.extend(state, MODEL, [[1]] * 4, max_new_tokens=35)


def test_a_recurrent_state_takes_in_the_given_tokens_and_no_padding():
    pytest.importorskip("flax")
    from tests.models.tiny import tiny_hybrid

    model, parts = tiny_hybrid(), {"drafter": js.NgramDrafter(2), "max_new_tokens": 5}
    state = js.init(KEY, model, PROMPTS, capacity=16, logprobs=True, **parts)
    state = js.decode(state, model, drafter=parts["drafter"])
    state = js.extend(state, model, [[7, 8, 9], [], None, [5]], prefill_chunk_size=2, **parts)
    out = js.decode(state, model, drafter=parts["drafter"]).output
    assert out.lengths.tolist() == [13, 10, 5, 11]
    np.testing.assert_allclose(out.raw_logprobs, js.score(model, out).raw_logprobs, atol=1e-4)
