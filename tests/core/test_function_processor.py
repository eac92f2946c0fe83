"""Plain functions as processors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.tables import BUSHY, VOCAB, random_model

KEY, MODEL, PROMPTS = jax.random.key(0), random_model(0), [[1, 2, 3], [4]]
GREEDY = js.SamplingParams(0.0)


def by_history(strength, logits, history):
    """Lowers one token, which depends on every token so far and on where the prompt ends."""
    total = history.history(pad=0).sum(axis=1) + 2 * history.lengths + history.last(1)[:, 0]
    return logits - strength * jax.nn.one_hot(total % VOCAB, VOCAB)


def greedy(prompt, count):
    tokens = list(prompt)
    for length in range(count):
        lowered = (sum(tokens) + 2 * length + tokens[-1]) % VOCAB
        tokens.append(int(np.argmax(MODEL.logits_after(tokens) - 9 * np.eye(VOCAB)[lowered])))
    return tokens[len(prompt) :]


def test_it_sees_each_drafts_history_in_every_turn_and_in_score():
    parts = {"drafter": BUSHY, "processors": [jax.tree_util.Partial(by_history, 9.0)]}
    params = js.SamplingParams([0.0, 1.0])
    state = js.init(KEY, MODEL, PROMPTS, params, max_new_tokens=6, logprobs=True, **parts)
    state = js.extend(js.decode(state, MODEL, **parts), MODEL, [[0]] * 2, max_new_tokens=6, **parts)
    out = js.decode(state, MODEL, **parts).output
    first = [*greedy(PROMPTS[0], 6), 0]
    assert out.to_lists()[0] == first + greedy(PROMPTS[0] + first, 6)
    scores = js.score(MODEL, out, params=params, processors=parts["processors"])
    np.testing.assert_allclose(scores.logprobs, out.logprobs, atol=1e-5)


def test_a_request_may_bring_one_and_be_preempted():
    pool = js.Scheduler(KEY, MODEL, GREEDY, max_new_tokens=8, batch_size=2)
    for prompt in PROMPTS:
        pool.add(js.Request(prompt, processors=[lambda *both: by_history(9.0, *both)]))
    pool.step()
    pool.set_model(MODEL)
    done = sorted(pool, key=lambda each: each.index)
    assert [each.tokens for each in done] == [greedy(prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda logits: logits, TypeError, r"or a function of \(logits, history\): too many"),
        (lambda logits, history: None, ValueError, r"shape \(2, 5\); got NoneType"),
        (lambda logits, history: logits[0], ValueError, r"shape \(2, 5\); got \(5,\)"),
        (js.MinLength, TypeError, "must be a pytree"),
    ],
)
def test_a_wrong_function_is_named(function, error, message):
    with pytest.raises(error, match=message):
        js.process_logits([function], js.Sequences.start(PROMPTS, 1), jnp.zeros((2, VOCAB)))
