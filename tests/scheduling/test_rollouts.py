"""Rollouts through a `Scheduler`: turns held to `extend`, versions, samples and one batch."""

import functools
import pickle
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.compilations import compilations
from tests.decoding import three_prompts
from tests.decoding.three_prompts import KEY, PROMPTS, Letters, by_index, many, row
from tests.tables import BUSHY, KeyedModel, random_model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoisyEcho:
    """Takes keys, and keeps all of its prompts, whose last token it makes likelier."""

    def init(self, sequences, stop, vocab_size, keys):
        noise = jax.vmap(lambda key: jax.random.normal(key, (vocab_size,)))(keys)
        return noise, sequences.prompts, sequences.prompt_lengths

    def advance(self, state, token):
        return state

    def apply(self, state, logits, params):
        noise, prompts, lengths = state
        last = prompts[jnp.arange(len(lengths)), lengths - 1]
        return logits + noise + jax.nn.one_hot(last, logits.shape[1]), params


MODEL = KeyedModel(random_model(4).table, context_length=40)
OTHER = random_model(2, context_length=40)
PARTS = {
    "drafter": BUSHY,
    "processors": [js.Penalties(frequency=0.6), js.MinLength(2), NoisyEcho()],
}
RECORDS = {"num_samples": 2, "top_logprobs": 2, "entropy": True, "kept_tokens": 3}
PARAMS, STOP = js.SamplingParams(0.8, top_k=3), js.Stop(eos=0)
OPTIONS = {"max_new_tokens": 5, "stop": STOP, "capacity": 24, "prompt_capacity": 5}
TURNS = [([2, 0, 4], 6), ([], 0), ([1], 4)]


def converse(disturb=lambda pool: None):
    """Each sample's last turn, in order, and the scheduler."""
    options = {"batch_size": 3, "page_size": 2, "verifier": "match"} | OPTIONS | RECORDS | PARTS
    pool, last = js.Scheduler(KEY, MODEL, **options), []
    for prompt in PROMPTS:
        pool.add(js.Request(prompt, PARAMS))
    while pool:
        for done in pool.step():
            if done.turn == len(TURNS):
                last.append(done)
                continue
            ids, limit = TURNS[done.turn]
            pool.add(js.Request(ids, max_new_tokens=limit), after=pickle.loads(pickle.dumps(done)))
        disturb(pool)
    return sorted(last, key=lambda done: (done.first_index, done.sample)), pool


@functools.cache
def extended():
    state = js.init(KEY, MODEL, PROMPTS, PARAMS, **OPTIONS, **RECORDS, **PARTS)
    state = js.decode(state, MODEL, verifier="match", **PARTS)
    for ids, limit in TURNS:
        state = js.extend(state, MODEL, [ids] * 6, max_new_tokens=limit, **PARTS)
        state = js.decode(state, MODEL, verifier="match", **PARTS)
    return jax.device_get(state.output)


@pytest.mark.parametrize("is_preempted", [False, True])
def test_turns_give_every_record_that_extend_gives(is_preempted):
    last, pool = converse(lambda pool: is_preempted and pool.set_model(MODEL))
    expected = extended()
    assert np.any(expected.mask & (expected.tokens == 0))  # Some turn ends with an EOS.
    for index, done in enumerate(last):
        chex.assert_trees_all_close(done.output, row(expected, index), atol=1e-5)
        start = np.flatnonzero(expected.turn_limits[index] >= 0)[-1]
        assert done.tokens == expected.to_lists()[index][start:]
    assert bool(pool.stats.suspensions) == is_preempted


def test_a_stack_of_turns_scores_as_it_was_drawn_and_a_second_step_compiles_nothing():
    def step():
        batch = js.Generation.stack(converse()[0], group_size=2)
        return batch, js.score(
            MODEL, batch, params=PARAMS, processors=PARTS["processors"], stop=STOP
        )

    step()
    with compilations() as compiled:
        batch, scores = step()
    assert (compiled, batch.group_size) == ([], 2)
    np.testing.assert_allclose(scores.logprobs, extended().logprobs, atol=1e-5)
    np.testing.assert_array_equal(batch.versions, np.where(extended().mask, 0, -1))


def scheduler(prompts=PROMPTS, **options):
    options = {"max_new_tokens": 16, "batch_size": 3} | three_prompts.OPTIONS | options
    pool = js.Scheduler(KEY, three_prompts.MODEL, **options)
    for prompt in prompts:
        pool.add(prompt)
    return pool


def first_turn(**options):
    return next(scheduler([js.Request([1], max_new_tokens=2)], **options))


def test_a_stack_pads_and_cuts_rows_of_any_lengths():
    whole = three_prompts.generate()
    short = js.Generation.stack([first_turn()], capacity=2, prompt_capacity=1)
    batch = js.Generation.stack([short, whole, first_turn()], prompt_capacity=16)
    assert short.tokens.shape == short.versions.shape == (1, 2)
    assert batch.versions is None
    for name in vars(whole):
        wanted = [getattr(each, name) for each in (first_turn().output, whole, first_turn().output)]
        if wanted[0] is not None:
            joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *wanted)
            chex.assert_trees_all_equal(getattr(batch, name), joined)


def test_each_token_records_the_weights_that_drew_it():
    pool, lengths = scheduler(), []
    for model in (OTHER, three_prompts.MODEL):
        pool.step()
        lengths.append([len(pool.peek(index)[0].tokens) for index in range(3)])
        pool.set_model(model)
    assert pool.version == 2
    for done, first, second in zip(by_index(pool), *lengths, strict=True):
        assert 0 < first < second < 16
        assert done.versions == [0] * first + [1] * (second - first) + [2] * (16 - second)


def test_running_requests_may_finish_on_the_old_weights_even_if_they_were_preempted():
    pool = scheduler([*PROMPTS, [1]])
    pool.step()
    pool.set_model(three_prompts.MODEL)
    pool.set_model(OTHER, finish_running=True)
    *running, waiting = by_index(pool)
    assert [done.tokens for done in running] == three_prompts.generate().to_lists()
    assert [set(done.versions) for done in (*running, waiting)] == [{0, 1}] * 3 + [{2}]


def test_a_request_sets_its_own_number_of_samples():
    requests = [js.Request(PROMPTS[0], num_samples=1), PROMPTS[1], js.Request([1], num_samples=4)]
    got = by_index(many(requests, num_samples=2))
    prompts = [*PROMPTS[:2], [1]]
    for index, count in enumerate((1, 2, 4)):
        expected = [
            x.tokens for x in by_index(many(prompts, num_samples=count)) if x.index == index
        ]
        assert [each.tokens for each in got if each.index == index] == expected
    pool = scheduler(requests)
    assert (len(pool), pool.cancel(2), len(pool)) == (6, True, 2)


def test_a_turn_branches_into_samples_that_no_other_rollout_shares():
    pool = scheduler([js.Request([1], max_new_tokens=0, num_samples=2)])
    for done in list(pool):
        pool.add(js.Request([2], max_new_tokens=15, num_samples=3), after=done)
    branches = by_index(pool)
    assert [(each.first_index, each.sample) for each in branches] == [(0, 0), (0, 1), (0, 2)] * 2
    assert len({tuple(each.tokens) for each in branches}) == 6


@pytest.mark.parametrize("stops", [False, True])
def test_peek_gives_the_start_of_a_turns_tokens_and_text(stops):
    def second_turn(**settings):
        pool = scheduler([], tokenizer=Letters())
        pool.add(js.Request([3], max_new_tokens=13, **settings), after=first_turn())
        return pool

    whole = next(second_turn()).text
    string = whole[8:12]
    pool = second_turn(stop_strings=[string] * stops, include_stop_string=False)
    seen = []
    while not (finished := pool.step()):
        seen += pool.peek(0)
    (done,) = finished
    assert done.text == whole[: whole.index(string) if stops else None]
    assert len(done.tokens) == (whole.index(string) + 4 if stops else 13)
    assert done.versions == [0, 0, -1] + [0] * len(done.tokens)
    assert len({each.text for each in seen}) > 1
    for each in seen:
        assert (each.finish_reason, each.output) == (js.FinishReason.RUNNING, None)
        assert done.text.startswith(each.text)
        assert done.tokens[: len(each.tokens)] == each.tokens
    assert pool.peek(0) == []


def refused():
    return next(scheduler([[7]], on_invalid="flag"))


def test_a_refused_turn_is_flagged_as_its_rollouts():
    pool = scheduler([[1], [1]], on_invalid="flag")
    pool.add([7], after=by_index(pool)[1])
    (done,) = pool
    assert (done.index, done.first_index, done.turn, done.output) == (2, 1, 1, None)
    assert "ids must be ids from 0 to 4" in done.error


def add_turn(request, **options):
    scheduler([], **options).add(request, after=first_turn())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scheduler().add([1], after=0), "after must be a Completion"),
        (lambda: scheduler().add([1], after=refused()), "finish_reason is INVALID"),
        (lambda: scheduler().add([1], after=scheduler().peek(0)[0]), "finish_reason is RUNNING"),
        (lambda: add_turn([1], entropy=True), "from a scheduler of entropy=True; got False"),
        (lambda: add_turn([1] * 3, capacity=6), r"capacity=6; got 2 \+ 3 \+ 2"),
        (lambda: add_turn([1] * 40), r"context of 40 tokens; got 43 \+ 2"),
        (lambda: add_turn("text"), "got text, which needs encoding"),
        (lambda: add_turn(js.Request([], key=KEY, processors=[NoisyEcho()])), "must keep its key"),
        (lambda: scheduler([js.Request([1], num_samples=0)]), "num_samples must be from 1"),
        (lambda: scheduler(include_stop_string="no"), "include_stop_string must be True or"),
        (lambda: js.Generation.stack([]), "must hold at least one"),
        (lambda: js.Generation.stack(first_turn()), "must be a list of Completions"),
        (lambda: js.Generation.stack([refused()]), r"completions\[0\] .* refused: prompts must"),
        (lambda: js.Generation.stack([first_turn()], capacity=1), "longest row, of 2 tokens"),
        (lambda: js.Generation.stack([first_turn(), extended()]), "difference in .*top_tokens"),
        (lambda: extended().grouped(4), "must divide the number of rows, 6; got 4"),
        (lambda: extended().grouped(3), "different ones in rows 0 and 2"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
