"""Requests with every control, run by the library and by a one-token float64 reference.

All cases share one shape, so each way of drafting compiles once.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from jaxspec import FinishReason
from tests import oracle
from tests.tables import VOCAB

BATCH = 2048
CAPACITY = 10
PROMPT_CAPACITY = 6


@dataclass(frozen=True)
class Case:
    prompt: tuple = (1,)
    max_new_tokens: int = 8
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    eos: tuple = ()
    stop_words: tuple = ()
    bias: tuple = (0.0,) * VOCAB
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    include_prompt: bool = False
    min_length: int = 0
    bad_words: tuple = ()
    no_repeat: int = 0
    decay: float = 1.0
    floor: float = 0.0
    reset_token: int = -1
    brackets: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Brackets:
    """A user's grammar: 3 opens a bracket and 4 closes one, which must be open."""

    enabled: Any

    def init(self, sequences, stop, vocab_size):
        return {"enabled": self.enabled, "open": jnp.zeros_like(sequences.lengths)}

    def advance(self, state, token):
        return state | {"open": state["open"] + (token == 3) - (token == 4)}

    def apply(self, state, logits, params):
        banned = state["enabled"] & (state["open"] <= 0)
        return logits.at[:, 4].set(jnp.where(banned, -jnp.inf, logits[:, 4])), params


def arguments(cases):
    """The keyword arguments of `generate` for a batch that repeats `cases` over and over."""

    def tiled(table):
        return np.resize(table, (BATCH, *np.shape(table)[1:]))

    def column(name):
        return tiled([getattr(case, name) for case in cases])

    def table(name):
        rows = np.full((len(cases), 4, 4), -1)
        for row, case in zip(rows, cases, strict=True):
            for slot, word in zip(row, getattr(case, name), strict=False):
                slot[4 - len(word) :] = word
        return tiled(rows)

    def padded(name, width, value):
        return tiled([[*getattr(case, name), *[value] * width][:width] for case in cases])

    return {
        "prompts": (padded("prompt", PROMPT_CAPACITY, 99), tiled([len(c.prompt) for c in cases])),
        "params": js.SamplingParams(*map(column, ("temperature", "top_k", "top_p", "min_p"))),
        "max_new_tokens": column("max_new_tokens"),
        "stop": js.Stop(padded("eos", 4, -1), table("stop_words")),
        "processors": [
            js.LogitBias(column("bias")),
            js.Penalties(*map(column, ("repetition", "presence", "frequency", "include_prompt"))),
            js.MinLength(column("min_length")),
            js.BadWords(table("bad_words")),
            js.NoRepeatNgram(column("no_repeat")),
            js.TopPDecay(*map(column, ("decay", "floor", "reset_token"))),
            Brackets(column("brackets")),
        ],
        "logprobs": True,
        "capacity": CAPACITY,
        "prompt_capacity": PROMPT_CAPACITY,
        "prefill_chunk_size": 2,
    }


def run(model, cases, seed=0, **options):
    """The library's output for `cases`, on the host."""
    out = js.generate(jax.random.key(seed), model, **arguments(cases), **options)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(cases)], out)


def processed(logits, case, output):
    """The logits and the top-p for the token after `output`."""
    history = [*case.prompt, *output]
    logits = logits + np.asarray(case.bias)
    for token in set(history):
        logits[token] *= case.repetition if logits[token] < 0 else 1 / case.repetition
    for token, count in Counter(history if case.include_prompt else output).items():
        logits[token] -= case.presence + case.frequency * count
    n = case.no_repeat
    ngrams = [history[i : i + n] for i in range(len(history) - n + 1)] if n else []
    banned = [word[-1] for word in (*case.bad_words, *ngrams) if ends_with(history, word[:-1])]
    if len(output) < case.min_length:
        banned += case.eos
    if case.brackets and output.count(3) <= output.count(4):
        banned.append(4)
    logits[banned] = -np.inf
    top_p = case.top_p
    for token in output:
        shrunk = min(max(top_p * case.decay, case.floor), case.top_p)
        top_p = case.top_p if token == case.reset_token else shrunk
    return logits, top_p


def ends_with(tokens, word):
    return len(word) <= len(tokens) and list(tokens[len(tokens) - len(word) :]) == list(word)


def next_probs(model, case, output):
    """The filtered, tempered and raw distributions; None if every token is banned."""
    raw = model.logits_after([*case.prompt, *output])
    logits, top_p = processed(raw, case, output)
    if np.isnan(logits).any() or logits.max() == -np.inf:
        return None
    filtered = oracle.probs(logits, case.temperature, case.top_k, top_p, case.min_p)
    return filtered, oracle.probs(logits, case.temperature), oracle.probs(raw)


def outcomes(model, case, output=()):
    """The probability of each possible pair of drawn tokens and finish reason."""
    if output and output[-1] in case.eos:
        return {(output, FinishReason.EOS): 1.0}
    if output and any(ends_with(case.prompt + output, word) for word in case.stop_words):
        return {(output, FinishReason.STOP_WORD): 1.0}
    if len(output) == case.max_new_tokens:
        return {(output, FinishReason.LENGTH): 1.0}
    probs = next_probs(model, case, output)
    if probs is None:
        return {(output, FinishReason.INVALID): 1.0}
    return {
        outcome: probs[0][token] * rest
        for token in np.flatnonzero(probs[0]).tolist()
        for outcome, rest in outcomes(model, case, (*output, token)).items()
    }


def assert_logprobs(model, case, out, row):
    """All three kinds of log-prob in `row` are the reference's, and 0 past its end."""
    tokens = tuple(out.to_lists(include_eos=True)[row])
    expected = np.zeros((3, CAPACITY))
    for index, token in enumerate(tokens):
        expected[:, index] = [np.log(p[token]) for p in next_probs(model, case, tokens[:index])]
    got = [out.logprobs[row], out.tempered_logprobs[row], out.raw_logprobs[row]]
    np.testing.assert_allclose(got, expected, atol=2e-5)
    np.testing.assert_allclose(out.cumulative_logprobs[row], expected[0].sum(), atol=1e-4)
