"""`Scheduler`, held to `generate`. Most tests share the compiled programs of `test_slots`."""

import itertools
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.core.processor import ProcessorChain
from jaxspec.scheduling import dispatcher
from jaxspec.scheduling.kinds import Kind
from tests.compilations import compilations
from tests.decoding.cases import Case, outcomes
from tests.decoding.three_prompts import (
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
)
from tests.tables import BUSHY, random_model

GREEDY = js.SamplingParams(0.0)


def scheduler(prompts=PROMPTS, params=None, **options):
    options = {"max_new_tokens": 16, "batch_size": 3} | OPTIONS | options
    pool = js.Scheduler(KEY, MODEL, params, **options)
    assert [pool.add(prompt) for prompt in prompts] == list(range(len(prompts)))
    return pool


def tokens_of(completions):
    return [each.tokens for each in by_index(completions)]


def greedy(model, prompt, count, **controls):
    ((tokens, _),) = outcomes(model, Case(tuple(prompt), count, **controls))
    return list(tokens)


def test_requests_join_while_it_runs_and_after_it_has_emptied():
    pool, done = scheduler(PROMPTS[:1]), []
    assert pool.step() == []
    pool.add(PROMPTS[1])
    for completion in pool:
        done.append(completion)
        if len(done) == 2:
            pool.add(PROMPTS[2])
    assert (len(pool), pool.step(), list(pool)) == (0, [], [])
    for each in done:
        chex.assert_trees_all_equal(each.output, row(generate(), each.index))
    assert pool.add([1]) == 3
    assert [each.index for each in pool] == [3]


def test_prompts_are_prefilled_together_and_once_for_all_their_samples():
    pool = scheduler()
    list(pool)
    assert pool.stats == js.SchedulerStats(0, 0, 6, 0, prefill_passes=1, suspensions=0)
    pool = scheduler(num_samples=3)
    list(pool)
    assert (pool.stats.prefilled_tokens, pool.stats.reused_tokens) == (6, 12)


def test_cancelling_drops_a_request_wherever_it_is():
    quick = js.Request([1], max_new_tokens=1)
    pool = scheduler([PROMPTS[0], quick, quick, [1], PROMPTS[1], [2]])
    assert next(pool).index == 1
    assert (pool.stats.running, pool.stats.waiting, len(pool)) == (3, 1, 5)
    assert [pool.cancel(index) for index in (1, 2, 3, 5, 5)] == [False, True, True, True, False]
    expected = tokens_of(many([PROMPTS[0], [1], [1], [1], PROMPTS[1]]))
    assert tokens_of(pool) == [expected[0], expected[4]]


def test_new_weights_take_over_running_rows_and_compile_nothing():
    other, controls = random_model(2, context_length=40), {"bad_words": ((1, 1),)}

    def run():
        pool = scheduler(params=GREEDY, stop=js.Stop(words=[[1, 1]]))
        assert pool.step() == []
        pool.set_model(other)
        return by_index(pool), pool.stats

    first = generate(params=GREEDY, stop=js.Stop(words=[[1, 1]])).to_lists()
    lengths = decode(init(params=GREEDY), max_rounds=1).output.lengths.tolist()
    done, stats = run()
    for each, prompt, old, count in zip(done, PROMPTS, first, lengths, strict=True):
        rest = greedy(other, prompt + old[:count], 16 - count, **controls)
        assert each.tokens == old[:count] + rest != old
    assert (stats.suspensions, stats.prefilled_tokens) == (3, 12 + sum(lengths))
    with compilations() as compiled:
        run()
    assert compiled == []


def test_a_model_is_taken_apart_once_however_many_rounds_run():
    flattenings = []

    class Counted(type(MODEL)):
        pass

    jax.tree_util.register_pytree_node(
        Counted,
        lambda model: (flattenings.append(model) or [model.table], None),
        lambda _, leaves: Counted(*leaves),
    )
    model = Counted(MODEL.table)
    pool = js.Scheduler(KEY, model, max_new_tokens=8)
    pool.add([1])
    pool.step()
    flattenings.clear()
    assert len(next(pool).tokens) == 8
    assert not flattenings
    for _ in range(2):  # The first call traces.
        flattenings.clear()
        js.generate(KEY, model, [[1]], max_new_tokens=8)
    assert len(flattenings) == 1


@pytest.mark.parametrize("call", [js.stream, js.generate_many])
def test_weights_that_are_changed_in_place_count_from_the_next_round(call):
    config = js.TransformerConfig(
        vocab_size=8, context_length=64, width=8, num_layers=1, num_heads=1, mlp_width=8
    )
    model, options = js.Transformer(config, rngs=nnx.Rngs(0)), {"max_new_tokens": [1, 8]}
    results = call(KEY, model, [[1], [2]], **options)
    assert next(results).finish_reason == js.FinishReason.LENGTH
    model.norm.weight[...] *= jnp.nan
    assert list(results)[-1].finish_reason == js.FinishReason.INVALID


def test_a_request_that_was_waiting_gets_only_the_new_weights():
    other, quick = random_model(2, context_length=40), js.Request([1], max_new_tokens=1)
    pool = scheduler([quick] * 3 + [PROMPTS[0]], GREEDY, stop=js.Stop(words=[[1, 1]]))
    next(pool)
    pool.set_model(other)
    expected = greedy(other, PROMPTS[0], 16, bad_words=((1, 1),))
    assert tokens_of(pool)[-1] == expected
    assert expected[0] != greedy(MODEL, PROMPTS[0], 1)[0]


def test_running_ahead_changes_nothing_where_only_some_requests_have_stop_strings(monkeypatch):
    strings = [Letters().decode(row[8:12]) for row in generate().to_lists()]
    requests = [
        js.Request(PROMPTS[n % 3], stop_strings=strings if n in (1, 5) else (), key=key)
        for n, key in enumerate([*js.request_keys(KEY, 3)] * 3)
    ]
    expected = by_index(many(requests, tokenizer=Letters()))
    assert {expected[n].finish_reason for n in (1, 5)} == {js.FinishReason.STOP_WORD}
    monkeypatch.setattr("jaxspec.scheduling.dispatcher.on_cpu", lambda: False)
    for got, wanted in zip(by_index(many(requests, tokenizer=Letters())), expected, strict=True):
        assert got.text == wanted.text
        chex.assert_trees_all_equal(got.output, wanted.output)


def test_suspending_rows_changes_no_token_record_or_text():
    string = Letters().decode(generate().to_lists()[0][8:12])
    options = {"tokenizer": Letters(), "stop_strings": string}
    pool, done = scheduler(**options), []
    while pool:
        done += pool.step()
        pool.set_model(MODEL)
    assert js.FinishReason.STOP_WORD in [each.finish_reason for each in done]
    for got, expected in zip(by_index(done), by_index(many(**options)), strict=True):
        assert got.text == expected.text
        chex.assert_trees_all_equal(got.output, expected.output)


def test_the_batch_grows_for_a_longer_request():
    pool = scheduler(PROMPTS[:2])
    pool.step()
    pool.add(js.Request(PROMPTS[2], max_new_tokens=20))
    assert [tokens[:16] for tokens in tokens_of(pool)] == generate().to_lists()
    assert pool.stats.suspensions == 2


def test_an_interrupted_call_loses_nothing(monkeypatch):
    def interrupt(decoder, state, *_):
        jax.tree.map(lambda leaf: leaf.delete(), state)
        raise KeyboardInterrupt

    pool = scheduler()
    pool.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("jaxspec.scheduling.batch.run_in_place", interrupt)
        next(pool)
    assert tokens_of(pool) == generate().to_lists()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ban:
    """A user's processor that keeps its setting out of its state."""

    token: Any

    def init(self, sequences, stop, vocab_size):
        return ()

    def advance(self, state, token):
        return state

    def apply(self, state, logits, params):
        return jnp.where(jnp.arange(logits.shape[1]) == self.token, -jnp.inf, logits), params


def test_each_request_has_processors_of_its_own_kinds(monkeypatch):
    monkeypatch.setattr(dispatcher, "_MOST_KINDS", 4)
    chains = [
        ([js.Penalties(frequency=0.9)], {"frequency": 0.9}),
        ([], {}),
        ([Ban(2), js.NoRepeatNgram(2)], {"bad_words": ((2,),), "no_repeat": 2}),
        ([Ban(3), js.NoRepeatNgram(2)], {"bad_words": ((3,),), "no_repeat": 2}),
        ([js.Penalties(frequency=-0.9)], {"frequency": -0.9}),
        ([Ban(4)], {"bad_words": ((4,),)}),  # One kind too many, so it waits for the others.
    ]
    requests = [js.Request([1, 2], processors=chain) for chain, _ in chains]
    pool = js.Scheduler(KEY, MODEL, GREEDY, max_new_tokens=10, batch_size=3, drafter=BUSHY)
    for request in requests:
        pool.add(request)
    pool.step()
    pool.set_model(MODEL)  # The processors' states are then made again from the tokens.
    expected = [greedy(MODEL, [1, 2], 10, **controls) for _, controls in chains]
    assert tokens_of(pool) == expected
    assert len(set(map(tuple, expected))) == len(chains)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: js.LogitBias({n: float(n)}),
        lambda n: js.Penalties(1.0 + n, n, n),
        lambda n: js.BadWords([[1] * 4 * n]),
        lambda n: js.TopPDecay(n / 4, n / 8, n),
        js.MinLength,
    ],
)
def test_the_librarys_processors_are_of_one_kind_whatever_their_settings(make):
    first, second = (Kind.of(ProcessorChain((make(n),)), 5) for n in (1, 2))
    assert first == second


def test_lazy_reads_an_endless_iterator_as_it_goes():
    count = itertools.count()
    done = many((PROMPTS[next(count) % 3] for _ in itertools.count()), lazy=True)
    first = {each.index: each.tokens for each in itertools.islice(done, 9)}
    assert next(count) <= 9 + 2 * 3
    assert first.items() <= dict(enumerate(tokens_of(many(PROMPTS * 5)))).items()


def test_lazy_finishes_the_requests_before_a_bad_one():
    done = many(iter([*PROMPTS, [7], [1]]), lazy=True)
    assert tokens_of(itertools.islice(done, 3)) == generate().to_lists()
    with pytest.raises(ValueError, match=r"request 3: .*ids from 0 to 4"):
        next(done)


def test_keys_go_by_index_however_many_requests_came_before(monkeypatch):
    monkeypatch.setattr("jaxspec.scheduling.requests._KEYS_AT_ONCE", 2)
    pool = scheduler([])
    with pytest.raises(ValueError, match=r"request 0: .*is empty"):
        pool.add([])
    assert [pool.add(prompt) for prompt in PROMPTS] == [0, 1, 2]
    assert tokens_of(pool) == generate().to_lists()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Repeats:
    """A user's drafter: `init` stores `stored` for each row, but `propose` reads `read` itself."""

    stored: int = 0
    read: float = 0.0
    both: int = 0
    max_depth = 1

    def init(self, target, sequences):
        return jnp.full(len(sequences.tokens), self.stored + self.both)

    def prefill(self, state, target, seen):
        return state

    def propose(self, state, context):
        draft = jnp.int32(state + self.read + self.both) % 5
        return js.DraftTree.chain(context.root, draft[:, None])

    def update(self, state, target, tree, seen):
        return state


@pytest.mark.parametrize(
    ("make", "ignored"),
    [
        (lambda n: js.SuffixDrafter(rollouts=[[n, 2]]), "rollouts"),
        (lambda n: js.Adaptive(js.NgramDrafter(), costs={4: n}), "costs"),
        (lambda n: Repeats(read=float(n)), "read"),
        (lambda n: Repeats(both=n), "both"),
        (lambda n: Repeats(stored=n), None),
        (lambda n: js.RecyclingDrafter([(0,)], table=[[n]] * 5), None),
        (lambda n: js.Adaptive(js.LookaheadDrafter(n, 2, 1, max_window=2)), None),
    ],
)
def test_a_requests_drafter_may_differ_only_where_that_takes_effect(make, ignored):
    pool = scheduler([js.Request([1], drafter=make(1))], drafter=make(1))
    if ignored is None:
        assert pool.add(js.Request([1], drafter=make(2))) == 1
        return
    with pytest.raises(ValueError, match=f"got another drafter.{ignored}"):
        pool.add(js.Request([1], drafter=make(2)))


def test_pairs_to_skip_may_come_in_any_collection():
    for skip in ([[1, 0]], np.array([[1, 0]])):
        assert [each.index for each in by_index(many(skip=skip))] == [0, 2]


def with_two_keys():
    pool = js.Scheduler(js.request_keys(KEY, 2), MODEL, max_new_tokens=1)
    return [pool.add(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scheduler().cancel(3), "index must be one that add has returned, so below 3"),
        (lambda: scheduler().cancel(None), "index must be a Python integer"),
        (lambda: scheduler().set_model(None), "model must be a Model"),
        (lambda: scheduler().set_model(random_model(1)), "the class and the settings of"),
        (
            lambda: scheduler().set_model(random_model(1, 6, vocab_size=5, context_length=40)),
            r"model.table must be float32\[7, 5, 5\].* got float32\[7, 6, 6\]",
        ),
        (lambda: scheduler(max_new_tokens=[1, 2]), "max_new_tokens must be shared; got 2"),
        (lambda: many(lazy=True, max_new_tokens=[1, 2, 3]), "max_new_tokens must be shared"),
        (lambda: many(lazy="no"), "lazy must be True or False"),
        (lambda: scheduler(temperature=1), r"^Scheduler.* pass SamplingParams"),
        (lambda: many(progress="no"), "progress must be True or False"),
        (lambda: many(skip={1}), r"skip must be a set of pairs .* got the entry 1"),
        (lambda: many(page_size=16, paged=False), "page_size needs paged=True"),
        (lambda: scheduler(tokenizer="gpt2"), "tokenizer must have decode"),
        (lambda: scheduler(backend="cuda"), "backend must be"),
        (with_two_keys, "request 2: key must be one key or one a request; got only 2"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
