"""A `Constraint` in the loop. `tests/drafters/registry.py` runs one under every drafter."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.compilations import compilations
from tests.tables import BUSHY, random_model

# The model has one more id, which has no text.
TOKENS, EOS = [b"a", b"b", b"ab", b""], 3
MODEL, KEY = random_model(3, eos=(EOS,)), jax.random.key(0)


def regex(pattern):
    return js.Constraint.regex(pattern, TOKENS)


def text(ids):
    return b"".join(TOKENS[each] for each in ids).decode()


def allowed(constraint, outputs, eos=EOS):
    sequences = js.Sequences.start([[1]] * len(outputs), 8)
    for column in zip(*outputs, strict=True):
        sequences = js.forward_tokens(sequences, list(column))
    logits = np.zeros((len(outputs), 5), np.float32)
    logits, _ = js.process_logits([constraint], sequences, logits, stop=js.Stop(eos))
    return [np.flatnonzero(row == 0).tolist() for row in np.asarray(logits)]


def test_a_rows_own_eos_ids_are_allowed_where_its_text_may_end_and_only_there():
    choice = js.Constraint.choice(["a", "ab", "bab"], TOKENS)
    assert allowed(choice, [[0], [1], [2]]) == [[1, 3], [0, 2], [3]]
    assert allowed(choice, [[0], [1], [2]], [[4], [0], [3, 4]]) == [[1, 4], [2], [3, 4]]


def test_rows_may_differ_and_one_may_be_free():
    rows = js.Constraint.stack([regex("a+"), js.Constraint(), regex("(ab){3000}")])
    assert allowed(rows, [[0]] * 3) == [[0, 3], [0, 1, 2, 3, 4], [1]]
    with pytest.raises(ValueError, match="must be shared or one a row, 2; got 3"):
        allowed(rows, [[0]] * 2)


def test_each_node_of_a_tree_is_masked_as_a_position_at_a_time_would_be():
    constraint, drafts = regex("(ab|ba)*"), jnp.array([[[-1, -1], [0, -1], [0, 1], [2, 1], [0, 0]]])
    root = constraint.init(js.Sequences.start([[1]], 4), js.Stop(EOS).broadcast(1), 5)
    masked, _ = constraint.apply_to_tree(root, drafts, jnp.zeros((1, 5, 5)), js.SamplingParams())
    for node, path in enumerate(drafts[0]):
        state = root
        for token in path[path >= 0]:
            state = constraint.advance(state, jnp.array([token]))
        alone, _ = constraint.apply(state, jnp.zeros((1, 5)), js.SamplingParams())
        np.testing.assert_array_equal(masked[:, node], alone)


def test_each_request_has_its_own_and_a_new_one_compiles_nothing():
    def run(*patterns):
        requests = [js.Request([1], processors=[regex(each)]) for each in patterns]
        options = {"processors": [js.Constraint()], "drafter": BUSHY, "num_samples": 3}
        for each in js.generate_many(
            KEY, MODEL, requests, max_new_tokens=9, batch_size=2, **options
        ):
            assert each.finish_reason == js.FinishReason.EOS
            assert re.fullmatch(patterns[each.index], text(each.tokens))

    run("a{3}", "b(a|b)b")
    with compilations() as compiled:
        run("(ab){1,3}|bb", "")
    assert compiled == []
    run("ba{2}b?", "b{2}|ab{4}|c{3000}", "(ab){2}")  # The second outgrows the batch's tables.


def test_rescoring_gives_the_recorded_logprobs():
    options = {"processors": [regex("(a|bb){2,4}")], "stop": js.Stop(EOS)}
    out = js.generate(KEY, MODEL, [[1]] * 8, max_new_tokens=9, logprobs=True, **options)
    logits = np.zeros((*out.tokens.shape, 5), np.float32)
    for row, ids in enumerate(out.to_lists(include_eos=True)):
        logits[row, : len(ids)] = [MODEL.logits_after([1, *ids[:n]]) for n in range(len(ids))]
    scores = js.rescore(logits, out, None, **options)
    chex.assert_trees_all_close(scores.logprobs, out.logprobs, atol=1e-5)
    with pytest.raises(ValueError, match="stop must name the ids that Constraint bans"):
        js.rescore(logits, out, None, processors=options["processors"])


EOS_BANS = [
    js.MinLength(8),
    js.BadWords([[EOS]]),
    js.LogitBias({EOS: -np.inf}),
    js.NoRepeatNgram(1),
]


@pytest.mark.parametrize("ban", EOS_BANS, ids=lambda ban: type(ban).__name__)
@pytest.mark.parametrize("order", [1, -1])
def test_a_ban_of_eos_holds_until_nothing_else_can_follow(ban, order):
    sequences = js.forward_tokens(js.Sequences.start([[EOS]] * 2, 8), [0, 1])
    processors, logits = [regex("ab?|b"), ban][::order], np.zeros((2, 5), np.float32)
    logits, _ = js.process_logits(processors, sequences, logits, stop=js.Stop(EOS))
    assert [np.flatnonzero(row > -np.inf).tolist() for row in np.asarray(logits)] == [[1], [EOS]]


def test_a_finished_row_takes_an_eos_that_is_not_banned_if_it_has_one():
    sequences, logits = js.Sequences.start([[1]], 8), np.full((1, 5), -50, np.float32)
    processors = [regex(""), js.BadWords([[3]])]
    logits, _ = js.process_logits(processors, sequences, logits, stop=js.Stop([3, 4]))
    assert jax.nn.softmax(logits).tolist() == [[0, 0, 0, 0, 1]]


@pytest.mark.parametrize(("order", "drafter"), [(1, BUSHY), (-1, None)])
def test_a_finished_row_ends_by_eos_under_min_length(order, drafter):
    options = {"processors": [regex("a{1,2}|bab"), js.MinLength(8)][::order], "stop": js.Stop(EOS)}
    out = js.generate(
        KEY, MODEL, [[1]] * 8, max_new_tokens=9, drafter=drafter, logprobs=True, **options
    )
    assert (out.finish_reason == js.FinishReason.EOS).all()
    assert {text(ids) for ids in out.to_lists()} <= {"aa", "bab"}
    assert not out.logprobs[np.arange(8), out.lengths].any()


def test_a_finished_request_ends_by_eos_under_min_length():
    requests = [
        js.Request([1], processors=[regex("ab"), js.MinLength(8)]),
        js.Request([1], processors=[regex("b")]),
    ]
    done = js.generate_many(KEY, MODEL, requests, max_new_tokens=9, batch_size=2)
    assert [each.finish_reason for each in done] == [js.FinishReason.EOS] * 2


def test_beams_follow_it():
    choice = js.Constraint.choice(["aa", "bab"], TOKENS)
    beams = js.beam_search(MODEL, [[1]], num_beams=3, max_new_tokens=4, processors=[choice])
    assert sorted(beams.to_lists()[0]) == [[0, 0], [1, 0, 1], [1, 2]]


def test_another_models_tokenizer_is_refused():
    with pytest.raises(ValueError, match="with ids below 5; got one that allows 97"):
        allowed(js.Constraint.regex("a", js.ByteTokenizer()), [[0]])
