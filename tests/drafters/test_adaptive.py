"""`Adaptive` chooses by acceptance and cost, and its choice never shows in the text."""

import functools
import re
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.decoding import costs
from jaxspec.decoding.loop import run_on_copy
from jaxspec.decoding.state import as_decoder
from jaxspec.drafters.adaptive import Acceptance, fastest
from tests.compilations import compilations
from tests.decoding.cases import Case, outcomes
from tests.drafters.registry import DRAFT, DRAFTERS, TARGET, drafter
from tests.stats import SIGNIFICANCE, p_value
from tests.tables import BUSHY, table_model

KEY, GREEDY, PROMPTS = jax.random.key(0), js.SamplingParams(0.0), [[3, 1, 4, 1], [2]]
HOPELESS = table_model(np.log([1e-9, 1e-9, 1e-9, 1e-9, 1]))
AVOIDS_4 = replace(TARGET, table=TARGET.table.at[..., 4].set(-30))
RISING = {0: 1.0, 1: 1.3, 2: 1.5, 4: 2.0}


def forced(inner, length, lengths):
    return js.Adaptive(inner, costs={each: 1 if each == length else 1e6 for each in lengths})


def run(draft, costs=RISING, target=AVOIDS_4):
    adaptive = draft and js.Adaptive(js.ModelDrafter(draft), costs=costs)
    return js.generate(KEY, target, PROMPTS, max_new_tokens=200, drafter=adaptive)


@functools.cache
def plain():
    return run(None)


def test_it_drafts_in_full_when_that_pays_and_rests_when_it_does_not():
    right, wrong = run(AVOIDS_4), run(HOPELESS)
    assert right.stats.rounds.tolist() == [40, 40]
    # It tries again now and then, in under a twentieth of the rounds.
    assert 1 < wrong.stats.reached_by_depth[0, 0] < 10
    too_dear = run(AVOIDS_4, {0: 1.0, 1: 2.1, 2: 3.1, 4: 5.1})
    assert not too_dear.stats.reached_by_depth.any()
    for output in (right, wrong, too_dear, run(DRAFT)):
        np.testing.assert_array_equal(output.tokens, plain().tokens)


def test_a_dear_length_gives_way_to_a_shorter_one_and_new_costs_compile_nothing():
    run(AVOIDS_4)
    with compilations() as compiled:
        stats = run(AVOIDS_4, {0: 1.0, 1: 1.3, 2: 1.5, 4: 9.0}).stats
    assert not compiled
    assert stats.accepted_by_depth[0].tolist() == [67, 66, 0, 0]  # The last two tokens need one.


def test_speculation_turns_on_as_a_batch_drains():
    """The slowest row sets a batch's time, unless finished rows are replaced."""
    tried = jnp.full((8, 1), 60.0)
    acceptance, cost = Acceptance(tried, (0.9 * tried).at[0].set(0)), jnp.array([1, 1.5])

    def choice(remaining, refilled=False):
        remaining = jnp.array(remaining)
        yields = acceptance.yields(remaining > 0, (0, 1))
        return fastest(yields, cost, remaining, jnp.array(refilled))

    assert choice([100] * 8) == 0
    assert choice([0] + [100] * 7) == 1
    assert choice([100] * 8, refilled=True) == 1
    assert choice([0] + [1] * 7) == 0


def test_a_rounds_tokens_have_the_mean_and_the_variance_of_a_truncated_geometric_law():
    tried = jnp.full((1, 3), 1e6)
    mean, variance = Acceptance(tried, tried / 2).yields(jnp.ones(1, bool), (0, 1, 3))
    np.testing.assert_allclose(mean, [[1, 3 / 2, 15 / 8]], rtol=1e-4)
    np.testing.assert_allclose(variance, [[0, 1 / 4, 71 / 64]], atol=1e-4)


def test_a_large_batch_drafts_less_since_some_row_will_be_unlucky():
    """On average 11 drafts give 1.53 times the tokens of 5. The slowest of 64 rows gains 1.4."""

    def choice(rows, remaining=256):
        tried = jnp.full((rows, 11), 1e3)
        yields = Acceptance(tried, 0.9 * tried).yields(jnp.ones(rows, bool), (0, 5, 11))
        return fastest(
            yields, jnp.array([1.1, 1, 1.46]), jnp.full(rows, remaining), jnp.array(False)
        )

    assert [choice(1), choice(64), choice(64, remaining=0)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("drafter", "rounds"),
    [
        (None, 12),
        (js.ModelDrafter(AVOIDS_4, 5), 8),  # A draft is taken to cost a tenth of a plain round.
        (js.Adaptive(js.ModelDrafter(AVOIDS_4), costs={0: 2.0, 4: 4.0}), 6),
        (js.Adaptive(js.ModelDrafter(AVOIDS_4), costs={0: 2.0, 4: 60.0}), 12),
    ],
)
def test_a_stride_takes_the_same_time_at_any_length(drafter, rounds):
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=[1, 200], drafter=drafter)
    decoder = as_decoder(AVOIDS_4, drafter, ())
    assert run_on_copy(decoder, state, True, 99, stride=12).output.stats.rounds[1] == rounds


@pytest.mark.parametrize("rounds", [3, 11])
def test_a_rest_ends_with_the_call(rounds):
    adaptive = forced(js.ModelDrafter(DRAFT), 0, [0, 4])
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=[5, 200], drafter=adaptive)
    decode = functools.partial(js.decode, state, AVOIDS_4, drafter=adaptive)
    assert decode(max_rounds=rounds).output.lengths.tolist() == [min(rounds, 5), rounds]
    assert decode(until_any=True).output.lengths.tolist() == [5, 5]


def test_confidences_speak_for_the_depths_past_a_rejection():
    after = Acceptance.empty(2, 4).after(jnp.array([2, 0]), 3, jnp.array([[0.1, 0.9, 0.5]] * 2))
    assert after.tried.tolist() == [[1, 1, 0.5, 0], [0] * 4]
    assert after.passed.tolist() == [[1, 0, 0.25, 0], [0] * 4]


@pytest.mark.parametrize("name", ["model", "recurrent", "eagle3", "dspark"])
def test_after_a_rest_and_a_turn_a_drafter_proposes_what_it_would_have(name):
    inner, lengths = drafter(name), (0, drafter(name).max_depth)
    sizes = {"max_new_tokens": 6, "prefill_chunk_size": 3}

    def second_turn(drafter, last):
        state = js.init(KEY, TARGET, PROMPTS, drafter=drafter, capacity=16, **sizes)
        while state.output.running.any():
            state = js.step(state, TARGET, drafter=drafter, verifier="match").state
        state = js.extend(state, TARGET, [[0, 2, 2, 1], []], drafter=drafter, **sizes)
        return js.step(state, TARGET, drafter=last, verifier="match")

    rested = second_turn(forced(inner, 0, lengths), forced(inner, lengths[1], lengths))
    busy = second_turn(inner, inner)
    assert rested.state.output.stats.rounds.tolist() == [7, 7]
    assert not rested.state.drafter_state.backlog.missed.any()
    np.testing.assert_array_equal(rested.tree.tokens, busy.tree.tokens)
    if name != "model":  # Whose cache lags a token after a whole chain.
        inner_states = rested.state.drafter_state.inner, busy.state.drafter_state
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *inner_states)


@pytest.mark.parametrize("name", sorted(DRAFTERS.keys() - {"lookahead", "eagle", "medusa"}))
def test_a_shortened_drafter_runs_on_the_same_state(name):
    whole = drafter(name)
    state = jax.eval_shape(
        lambda: js.init(KEY, TARGET, PROMPTS, max_new_tokens=4, drafter=js.Adaptive(whole))
    )
    short = js.Adaptive(whole, costs={1: 1.0})
    after = jax.eval_shape(lambda state: js.step(state, TARGET, drafter=short), state)
    assert whole.shortened(1).max_depth == 1
    assert jax.tree.flatten(after.state) == jax.tree.flatten(state)


def test_a_step_pads_a_short_round_of_a_tree():
    heads = drafter("medusa").heads
    short = forced(js.MedusaDrafter(heads, [(0,), (1,), (0, 0), (1, 0)]), 1, (1, 2))
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=short)
    _, tree, verdict = js.step(state, AVOIDS_4, drafter=short)
    assert (tree.parents[0].tolist(), tree.num_nodes[0]) == ([-1, 0, 0, -1, -1], 3)
    count = int(verdict.num_emitted[0])
    assert verdict.tokens[0].tolist() == [*plain().tokens[0, :count], *[-1] * (3 - count)]


def test_rejection_sampling_stays_exact_while_the_length_changes():
    case = Case((0, 1, 2, 0, 1), max_new_tokens=4, temperature=1.3)
    expected = {tokens: chance for (tokens, _), chance in outcomes(TARGET, case).items()}
    # Alone in its batch, a row's own luck decides its next length.
    adaptive = js.Adaptive(js.ModelDrafter(DRAFT, 2), costs={0: 1.0, 1: 1.5, 2: 1.9})
    options = {"max_new_tokens": 4, "drafter": adaptive, "verifier": "rejection"}

    def alone(key):
        out = js.generate(key, TARGET, [case.prompt], js.SamplingParams(1.3), **options)
        return out.tokens[0, :4], out.stats.rounds[0] - out.stats.reached_by_depth[0, 0]

    tokens, rests = jax.jit(jax.vmap(alone))(jax.random.split(KEY, 20_000))
    bins = {tokens: index for index, tokens in enumerate(expected)}
    seen = [bins[tuple(row)] for row in tokens.tolist()]
    assert p_value(seen, list(expected.values())) > SIGNIFICANCE
    assert len(np.unique(rests)) > 2


def fake_clock(monkeypatch, seconds):
    """Each timed call takes `seconds(rounds, index of its length)`. Returns those indices."""
    now, timed, measure = [0.0], [], costs._measure

    def with_clock(decoder, state, loop):
        def run(decoder, state, active, rounds, *limits):
            timed.append(np.argmin(decoder.drafter.costs))
            now[0] += seconds(rounds, timed[-1])
            return loop(decoder, state, active, rounds, *limits)

        return measure(decoder, state, run)

    monkeypatch.setattr(costs, "_measured", {})
    monkeypatch.setattr(costs, "_measure", with_clock)
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    return timed


@pytest.fixture
def clock(monkeypatch):
    """A call takes 5 ms, and 1 ms more for each round and each step up in length."""
    return fake_clock(monkeypatch, lambda rounds, index: 0.005 + 0.001 * rounds * (1 + index))


def test_rounds_without_rows_run_at_the_cheapest_length_and_change_nothing():
    depths = []

    def verifier(keys, tree, *arguments, **options):
        jax.debug.callback(lambda: depths.append(tree.max_depth))
        return js.verify_match(keys, tree, *arguments, **options)

    adaptive = js.Adaptive(js.NgramDrafter(2), lengths=[0, 2])
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=adaptive)
    for made_up in ([1, 2], [2, 1]):
        decoder = as_decoder(AVOIDS_4, replace(adaptive, costs=made_up), (), verifier)
        after = run_on_copy(decoder, state, False, 4, min_rounds=4)
        jax.tree.map(np.testing.assert_array_equal, after.output, state.output)
    jax.effects_barrier()
    assert depths == [0] * 4 + [2] * 4


def test_the_model_runs_the_unfinished_rows_of_a_timed_round(monkeypatch):
    """The kernels skip attention and experts for nodes that are not in use."""
    in_use, forward = [], type(TARGET).forward

    def spy(model, cache, block, **options):
        jax.debug.callback(lambda nodes: in_use.append(nodes.tolist()), block.in_use)
        return forward(model, cache, block, **options)

    adaptive = js.Adaptive(js.NgramDrafter(1), costs={0: 2, 1: 1})
    state = js.init(KEY, AVOIDS_4, [[1], [2], [3]], max_new_tokens=[9, 0, 9], drafter=adaptive)
    monkeypatch.setattr(type(TARGET), "forward", spy)
    run = functools.partial(run_on_copy, as_decoder(AVOIDS_4, adaptive, ()), state)
    after = run(False, 1, min_rounds=1)
    run(np.array([False, True, True]), 1)
    jax.effects_barrier()
    assert in_use[0] == [[True, True], [False, False], [True, True]]
    assert [any(nodes) for nodes in in_use[1]] == [False, False, True]
    chex.assert_trees_all_equal(after, state)


def test_a_scheduler_times_its_requests_and_not_the_padding_that_it_compiles_with(clock):
    adaptive = js.Adaptive(js.NgramDrafter(1), lengths=[0, 1])
    sizes = {"max_new_tokens": 8, "capacity": 8, "prompt_capacity": 8, "batch_size": 1}
    pool = js.Scheduler(KEY, AVOIDS_4, drafter=adaptive, **sizes)
    pool.compile()
    assert not clock
    with compilations() as compiled:
        pool.add(PROMPTS[0])
        assert next(pool).tokens == plain().to_lists()[0][:8]
    assert set(clock) == {0, 1}
    assert not compiled


def test_a_step_times_nothing(clock):
    adaptive = js.Adaptive(js.NgramDrafter(2), lengths=[0, 2])
    state = js.init(KEY, AVOIDS_4, [[3, 1, 3, 1]], max_new_tokens=200, drafter=adaptive)
    assert js.step(state, AVOIDS_4, drafter=adaptive).tree.num_nodes[0] == 3
    assert not clock


def test_costs_are_measured_once_by_the_program_that_then_runs(clock):
    run(AVOIDS_4)
    with compilations() as compiled:
        output = run(AVOIDS_4, costs=None)
    assert set(clock) == {0, 1, 2, 3}
    assert set(compiled) <= {"jit(prefill)"}
    np.testing.assert_array_equal(output.tokens, plain().tokens)
    clock.clear()
    run(DRAFT, costs=None)
    assert not clock


def test_slow_first_rounds_do_not_make_drafts_look_cheap(monkeypatch):
    def seconds(rounds, index):
        return 0.004 + 0.002 * (rounds > 0) + 0.0004 * rounds * (1 + 2 * index)

    fake_clock(monkeypatch, seconds)
    adaptive = js.Adaptive(js.NgramDrafter(2), lengths=[0, 2])
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=adaptive)
    assert js.measure_costs(state, AVOIDS_4, drafter=adaptive)[2] == pytest.approx(3, rel=0.06)


def test_measured_costs_serve_under_jit(clock):
    adaptive = js.Adaptive(js.NgramDrafter(2), lengths=[0, 2])
    state = js.init(KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=adaptive)
    decode = jax.jit(lambda state, drafter: js.decode(state, AVOIDS_4, drafter=drafter))
    with pytest.raises(ValueError, match="Adaptive needs costs= under jit"):
        decode(state, adaptive)
    measured = js.measure_costs(state, AVOIDS_4, drafter=adaptive)
    assert measured == {0: 1, 2: pytest.approx(2)}
    output = decode(state, replace(adaptive, costs=measured)).output
    np.testing.assert_array_equal(output.tokens, plain().tokens)


def test_streams_and_slots_give_the_plain_text():
    wanted, adaptive = plain().to_lists(), js.Adaptive(js.ModelDrafter(DRAFT, 1), lengths=[0, 1])
    priced = replace(adaptive, costs=[1.0, 1.5])
    chunks = list(js.stream(KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=priced))
    assert [[t for c in chunks if c.row == row for t in c.tokens] for row in (0, 1)] == wanted
    done = js.generate_many(
        KEY, AVOIDS_4, PROMPTS, max_new_tokens=200, drafter=adaptive, batch_size=1
    )
    assert [each.tokens for each in done] == wanted


def test_a_constraint_holds_through_rests_and_drafts():
    constraint = js.Constraint.regex("(ab[cd])+", [b"a", b"b", b"c", b"d"])
    adaptive = js.Adaptive(js.NgramDrafter(1), costs={0: 1.0, 1: 1.5})
    options = {"max_new_tokens": 30, "drafter": adaptive, "processors": [constraint]}
    out = js.generate(KEY, AVOIDS_4, PROMPTS, **options)
    assert all(re.fullmatch("(01[23]){10}", "".join(map(str, row))) for row in out.to_lists())
    assert out.stats.accepted_by_depth.any()


@pytest.mark.parametrize(
    ("inner", "options", "error", "message"),
    [
        (TARGET, {}, TypeError, r"Pass ModelDrafter\(model\)"),
        (js.Adaptive(BUSHY), {}, TypeError, "got an Adaptive"),
        (BUSHY, {"lengths": [0, 2]}, ValueError, "0 or 5, as FixedDrafter has no shortened"),
        (js.NgramDrafter(), {"lengths": [0, 5]}, ValueError, "each of lengths must be"),
        (js.NgramDrafter(), {"lengths": [2, 1]}, ValueError, "numbers that rise"),
        (js.NgramDrafter(), {"lengths": []}, ValueError, "one or more numbers"),
        (js.NgramDrafter(), {"lengths": 3}, TypeError, "lengths must be a list"),
        (js.NgramDrafter(), {"costs": [1, 2]}, ValueError, r"for each of \(0, 1, 2, 4\)"),
        (js.NgramDrafter(), {"costs": {0: 1}, "lengths": [0, 1]}, ValueError, "for each of"),
        (js.NgramDrafter(), {"costs": {0: 1, 4: 0}}, ValueError, "positive and finite"),
    ],
)
def test_bad_arguments_are_named(inner, options, error, message):
    with pytest.raises(error, match=message):
        js.Adaptive(inner, **options)
