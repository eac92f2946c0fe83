"""What the loop promises to a user's own drafter, verifier and `jit`."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason
from jaxspec.decoding import loop
from tests.decoding.cases import Case, outcomes
from tests.tables import BUSHY, VOCAB, FixedDrafter, random_model

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)
MODEL = random_model(4, eos=(0,), context_length=24)


def greedy_tokens(model, prompt, count, eos=()):
    ((tokens, _),) = outcomes(model, Case(tuple(prompt), count, eos=eos))
    return list(tokens)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recorder(FixedDrafter):
    """Writes down, by position, what the target shows it of each committed token."""

    target_layers = (7,)

    def init(self, target, sequences):
        return jnp.zeros((len(sequences.tokens), sequences.total_capacity, 2 + 2 * VOCAB))

    def prefill(self, state, target, seen):
        rows = jnp.arange(len(state))[:, None]
        logits = target.head(seen.hidden) if seen.logits is None else seen.logits
        pairs = jnp.stack([seen.tokens[rows, seen.path], seen.next_tokens], axis=-1)
        notes = jnp.concatenate(
            [pairs, logits[rows, seen.path], seen.layers[0][rows, seen.path]], -1
        )
        committed = jnp.arange(seen.path.shape[1]) < seen.count[:, None]
        return state.at[rows, seen.positions[rows, seen.path]].add(notes * committed[..., None])

    def update(self, state, target, tree, seen):
        return self.prefill(state, target, seen)


def follow_the_argmax(key, tree, logits, params, *, position):
    """A user's greedy verifier, which knows nothing of inactive rows."""
    best, rows = logits.argmax(axis=-1), jnp.arange(len(position))
    path = [jnp.zeros_like(position)]
    for _ in range(tree.max_depth):
        node = path[-1][:, None]
        agrees = tree.in_use & (tree.parents == node) & (tree.tokens == best[rows[:, None], node])
        path.append(jnp.where(agrees.any(axis=1) & (path[-1] >= 0), agrees.argmax(axis=1), -1))
    path = jnp.stack(path, axis=1)
    tokens = jnp.where(path >= 0, best[rows[:, None], path], -1)
    return js.Verdict(tokens, (path > 0).sum(axis=1), jnp.ones(len(rows), bool), path)


def test_a_drafter_sees_each_committed_token_once_under_a_users_verifier():
    prompts, limits = [[1], [2, 3, 4, 1, 1, 2, 3, 3], [4, 4, 2]], [9, 3, 6]
    drafter, no_eos = Recorder(**vars(BUSHY)), js.Stop([])
    state = js.init(
        KEY,
        MODEL,
        prompts,
        max_new_tokens=limits,
        drafter=drafter,
        stop=no_eos,
        prefill_chunk_size=3,
    )
    while np.any(state.output.running):
        running = np.asarray(state.output.running)
        state, tree, verdict = js.step(state, MODEL, drafter=drafter, verifier=follow_the_argmax)
        np.testing.assert_array_equal(tree.num_nodes, running * BUSHY.num_nodes)
        np.testing.assert_array_equal(verdict.num_emitted > 0, running)
    assert state.output.tokens_per_round > 1.5
    for notes, prompt, limit, tokens in zip(
        np.asarray(state.drafter_state), prompts, limits, state.output.to_lists(), strict=True
    ):
        assert tokens == greedy_tokens(MODEL, prompt, limit)
        history, expected = prompt + tokens, np.zeros_like(notes)
        for index in range(len(history) - 1):
            logits = MODEL.logits_after(history[: index + 1])
            expected[index] = [*history[index : index + 2], *logits, *logits + 7]
        np.testing.assert_allclose(notes, expected, atol=1e-5)


def silent(key, tree, logits, params, *, position):
    nothing = jnp.full((len(position), 1), -1)
    return js.Verdict(nothing, 0 * position, position >= 0, nothing)


def test_a_verifier_that_emits_nothing_cannot_hang_the_loop():
    out = js.generate(KEY, MODEL, [[1]], max_new_tokens=4, verifier=silent)
    assert (out.to_lists(), out.finish_reason.tolist()) == ([[]], [FinishReason.INVALID])


def test_several_rounds_for_each_test_of_the_loop_change_nothing(monkeypatch):
    monkeypatch.setattr(loop, "_tests_are_costly", lambda decoder: True)

    def verifier(*args, **kwargs):  # A new function, so the loop is traced afresh.
        return follow_the_argmax(*args, **kwargs)

    state = js.init(KEY, MODEL, [[1], [2]], max_new_tokens=[7, 9], stop=js.Stop([]))
    for options, rounds in [
        ({}, [7, 9]),
        ({"max_rounds": 5}, [5, 5]),
        ({"until_any": True}, [7, 7]),
    ]:
        out = js.decode(state, MODEL, verifier=verifier, **options).output
        assert out.stats.rounds.tolist() == rounds
        assert out.to_lists()[1] == greedy_tokens(MODEL, [2], rounds[1])


def test_under_jit_bad_traced_input_flags_its_own_row():
    @jax.jit
    def run(model, tokens, lengths, limits, temperature):
        params = js.SamplingParams(temperature)
        return js.generate(
            KEY, model, (tokens, lengths), params, max_new_tokens=limits, capacity=23
        )

    healthy = ([1, 3, -7], 2, 12, 0.0)
    rows = [
        healthy,
        ([1, 2, 3], 0, 4, 0.0),
        ([1, 2, 3], 4, 4, 0.0),
        ([1, VOCAB, 3], 3, 4, 0.0),
        ([1, 2, 3], 3, -1, 0.0),
        ([1, 2, 3], 3, 22, 0.0),
        ([1, 2, 3], 3, 4, -1.0),
    ]
    out = run(MODEL, *map(np.array, zip(*rows, strict=True)))
    assert (
        out.to_lists(include_eos=True) == [greedy_tokens(MODEL, [1, 3], 12, MODEL.eos)] + [[]] * 6
    )
    assert out.finish_reason.tolist() == [FinishReason.EOS] + [FinishReason.INVALID] * 6


def test_a_sweep_over_weights_settings_and_lengths_compiles_once():
    def fn(table, tokens):
        traces.append(tokens.shape)
        return table[tokens]

    traces, texts, counts = [], set(), []
    for step in range(5):
        out = js.generate(
            KEY,
            js.FunctionModel(fn, VOCAB, random_model(step).table[0]),
            [[1] * (1 + 3 * step), [2]],
            js.SamplingParams([0, 1, 0.5, 2, 1][step], top_k=step or None, top_p=1 - step / 10),
            max_new_tokens=16 - step,
            processors=[
                js.Penalties(1 + step / 10, frequency=step),
                js.BadWords([[4], [step] * (1 + step // 2)]),
            ],
            stop=js.Stop(eos=[4] * step, words=[[4] * (4 - step // 2)]),
        )
        texts.add(str(out.to_lists()))
        counts.append(len(traces))
    assert len(set(counts)) == 1
    assert len(texts) == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"verifier": "rejection"}, ValueError, "exact only for a chain"),
        ({"verifier": lambda *args, position: None}, TypeError, "must return a Verdict"),
        ({"verifier": silent}, ValueError, r"shape \(1, 6\); got \(1, 1\)"),
        ({"drafter": None}, ValueError, "drafter must be the one that init was given"),
        ({"drafter": replace(BUSHY, max_depth=2)}, ValueError, "got one of max_depth 2"),
        ({"processors": [js.MinLength(1)]}, ValueError, "must be the 0 that init was given; got 1"),
        ({"active": [True, False]}, ValueError, r"active must .* \(1,\); got shape \(2,\)"),
    ],
)
def test_parts_that_do_not_fit_are_refused(options, error, message):
    def run():
        state = js.init(KEY, MODEL, [[1]], max_new_tokens=4, drafter=BUSHY)
        return js.step(state, MODEL, **{"drafter": BUSHY} | options)

    with pytest.raises(error, match=message):
        jax.eval_shape(run)


def test_a_state_without_the_batch_first_is_refused():
    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class Shared(FixedDrafter):
        def init(self, target, sequences):
            return {"table": jnp.zeros((VOCAB, 2))}

    with pytest.raises(ValueError, match=r"drafter's state .* got shape \(5, 2\) at \['table'\]"):
        js.init(KEY, MODEL, [[1]], max_new_tokens=4, drafter=Shared(**vars(BUSHY)))


@pytest.mark.parametrize("drafter", [None, js.ModelDrafter(MODEL, 2)])
def test_prefill_computes_no_logits(drafter, monkeypatch):
    def refuse(model, hidden):
        raise AssertionError("prefill called the head")

    monkeypatch.setattr(type(MODEL), "head", refuse)
    # A shape of its own, so that prefill is traced here.
    state = js.init(KEY, MODEL, [[1, 2, 3]], max_new_tokens=1, prompt_capacity=7, drafter=drafter)
    with pytest.raises(AssertionError, match="called the head"):
        js.step(state, MODEL, drafter=drafter)
