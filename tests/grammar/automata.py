"""Reads and samples an automaton on the host."""

import numpy as np

from jaxspec import ByteTokenizer
from jaxspec.grammar.token_automaton import END, as_spellings, token_automaton


def automaton(regex, tokenizer=None):
    return token_automaton(regex, as_spellings(tokenizer or ByteTokenizer()))


def texts(automaton, count=25):
    """Random matches of an automaton over bytes."""
    rng = np.random.default_rng(0)
    return [bytes(wander(automaton, rng)).decode() for _ in range(count)]


def accepts(automaton, ids):
    state = 0
    for token in ids.encode() if isinstance(ids, str) else ids:
        if (state := automaton.moves[state, automaton.classes[token]]) < 0:
            return False
    return bool(automaton.moves[state, END] >= 0)


def wander(automaton, rng):
    """The ids of a random match. Each next state is as likely as any other, so that it ends."""
    state, ids = 0, []
    while True:
        after = automaton.moves[state, automaton.classes]
        targets = sorted({*after[after >= 0].tolist()})
        if automaton.moves[state, END] >= 0 and rng.integers(len(targets) + 1) == 0:
            return ids
        state = rng.choice(targets)
        ids.append(int(rng.choice((after == state).nonzero()[0])))
