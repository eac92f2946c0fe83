"""A thinking budget, against a reference that reads the text."""

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.processor import as_processors
from tests.tables import BUSHY, random_model

TOKENS = [b"<", b">", b"\n", b"<>\n", b"a<"]  # The marker is `<>`, which these split in many ways.
END, KEY, MODEL = [0, 1], jax.random.key(0), random_model(3)
PROMPTS = [[4, 2], [0, 1, 2, 2], [3, 4], [3, *[2] * 7], [1, 4], [0]] * 16
BUDGETS = np.arange(len(PROMPTS)) // 6 % 4


def text(ids):
    return b"".join(TOKENS[token] for token in ids)


def forced(prompt, output, budget):
    """The token that the budget must force after `output`, or None."""
    whole = text(prompt + output)
    is_closed = text(prompt).rstrip().endswith(b"<>") or b"<>" in whole[len(text(prompt)) - 1 :]
    return None if is_closed or len(output) < budget else END[(prompt + output)[-1] == 0]


def test_the_marker_is_forced_where_it_is_due_and_score_replays_it():
    parts = {"processors": [js.ThinkingBudget(BUDGETS, END, TOKENS), js.Penalties(1.1)]}
    params = js.SamplingParams(0.7, top_p=0.999)
    out = js.generate(
        KEY, MODEL, PROMPTS, params, max_new_tokens=8, logprobs=True, drafter=BUSHY, **parts
    )
    logprobs, counts = np.asarray(out.logprobs), {True: 0, False: 0}
    for row, (prompt, output) in enumerate(zip(PROMPTS, out.to_lists(), strict=True)):
        for place, token in enumerate(output):
            due = forced(prompt, output[:place], BUDGETS[row])
            assert due in (None, token)
            assert (logprobs[row, place] == 0) == (due is not None)
            counts[due is None] += 1
    assert min(counts.values()) > 50

    def total(model, chosen):
        scores = js.score(model, out, params=params, **parts).logprobs
        return (scores * chosen).sum(), scores

    gradient, scores = jax.jit(jax.grad(total, has_aux=True))(MODEL, logprobs == 0)
    np.testing.assert_allclose(scores, logprobs, atol=1e-5)
    assert not np.asarray(gradient.table).any()


def chain(*processors):
    return js.ProcessorChain(processors)


@pytest.mark.parametrize("nested", [False, True], ids=["listed", "nested"])
def test_forced_tokens_add_nothing_to_a_beams_score(nested):
    budget = chain(js.ThinkingBudget(0, END)) if nested else js.ThinkingBudget(0, END)
    beams = js.beam_search(MODEL, [[4]], num_beams=2, max_new_tokens=3, processors=[budget])
    logprobs = jax.nn.log_softmax(MODEL.logits_after([4, *END]))
    best = np.argsort(-logprobs)[:2].tolist()
    assert beams.to_lists()[0] == [[*END, token] for token in best]
    np.testing.assert_allclose(beams.scores[0], np.array(logprobs)[best] / 3, atol=1e-5)


def next_tokens(processors, *rows):
    """The token that is certain after each prompt and output, or None."""
    start = js.Sequences.start([prompt for prompt, _ in rows], 16)
    tokens = np.array([[*output, *[-1] * (16 - len(output))] for _, output in rows], np.int32)
    lengths = (tokens >= 0).sum(axis=1, dtype=np.int32)
    history = js.Sequences(**vars(start) | jax.device_put({"tokens": tokens, "lengths": lengths}))
    logits, _ = js.process_logits(processors, history, np.zeros((len(rows), 6)), stop=js.Stop(5))
    return [int(p.argmax()) if p.max() == 1 else None for p in np.array(jax.nn.softmax(logits))]


def test_without_a_tokenizer_it_goes_by_the_ids():
    rows = {
        ((4,), (2,)): None,
        ((4,), (2, 2)): 0,
        ((4,), (2, 0)): 1,
        ((4,), (0, 1, 2)): None,
        ((0, 1, 2, 2, 2, 2), (2, 2)): None,
        ((0, 1, 2, 2, 2, 2, 4), (2, 2)): 0,
        ((0, 1, 5, 2), (2, 2)): 0,  # An EOS has ended that turn.
    }
    assert next_tokens([js.ThinkingBudget(2, END)], *rows) == list(rows.values())


def test_white_space_around_the_marker_is_written_but_not_awaited():
    rows = {(4,): 2, (4, 2): 0, (4, 2, 0, 1): 2, (4, 2, 0, 1, 2): None, (3, 4): None}
    budget = js.ThinkingBudget(1, [2, *END, 2], TOKENS)
    assert next_tokens([budget], *(([1], output) for output in rows)) == list(rows.values())


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b, c: [a, b, c],
        lambda a, b, c: [chain(a, b, c)],
        lambda a, b, c: [chain(a, b), c],
        lambda a, b, c: [a, b, chain(c)],
        lambda a, b, c: chain(chain(a, chain(b)), chain(), chain(c)),
    ],
    ids=["listed", "all", "constraint", "budget", "deep"],
)
def test_it_lifts_earlier_bans_but_waits_for_a_constraint(nest):
    budget, constraint = js.ThinkingBudget(0, 1), js.Constraint.regex(r"\n[<>]", TOKENS)
    processors = nest(js.BadWords([[1]]), constraint, budget)
    assert next_tokens(processors, ([4], []), ([4], [2])) == [2, 1]
    once = as_processors(processors, 6)
    assert as_processors(once, 6).processors == once.processors


def test_requests_bring_their_own_budgets_and_markers():
    def request(budget, end, answer):
        after = js.Constraint.regex(answer, TOKENS, after=text(end).decode())
        newlines = js.LogitBias({2: 50})
        return js.Request([2], processors=[newlines, after, js.ThinkingBudget(budget, end, TOKENS)])

    requests = [request(2, END, ">+"), request(1, [4] * 9, "<+"), js.Request([2], max_new_tokens=1)]
    done = js.generate_many(KEY, MODEL, requests, max_new_tokens=11, batch_size=3)
    first, second, _ = (each.tokens for each in sorted(done, key=lambda each: each.index))
    assert first == [2, 2, *END, 2, 2, 2, 2, 1, 1, 1]
    assert second == [2, *[4] * 9, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1, END), ValueError, "max_tokens must be at least 0"),
        ((1, []), ValueError, "end must be one list of at least one id"),
        ((1, [-1]), ValueError, "not negative"),
        ((1, "</think>"), TypeError, "end must be ids, unless a tokenizer"),
        ((1, [9], TOKENS), ValueError, "end must hold ids from 0 to 4"),
    ],
)
def test_bad_settings(arguments, error, message):
    with pytest.raises(error, match=message):
        js.ThinkingBudget(*arguments)
