"""The kernel that walks a constraint's automaton gives what its twin does."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.grammar.stack import MAX_NESTING
from jaxspec.ops.backend import backend_scope, insisting
from pallas_kernels.support import interpreting, obstacle

pytestmark = pytest.mark.kernels

PIECES = ['{"', '":', '": ', '",', '"}', '"]}', '"}}', "},", "]]", "[[", '[{"', "]]]]]", ' "', "1,"]
PIECES += [x + y for x in "abcdefghijklm" for y in "nopqrstuvwxyz"]
TOKENS = [bytes([x]) for x in range(256)] + [x.encode() for x in PIECES] + [b""]
SHORT = {"type": "string", "maxLength": 3}
# "name" is remembered in the sign bit of a word, and "z" in the third word.
KEYS = {f"{x}{n}": False for x in "lo" for n in range(1 + 28 * (x == "l"), 58)}
KEYS |= {"ab": SHORT, "kids": {"$ref": "#"}, "name": SHORT, "z": {"items": SHORT, "maxItems": 2}}
# Each schema with the tokens of a text, which are parted by "|".
CASES = [
    (
        {"properties": KEYS, "additionalProperties": False},
        '{"|n|a|m|e|":| "|an|a|",| "|k|i|d|s|": |{"|z|": |[|"|",| "|"]}|,| "|a|b|":| "|"}',
    ),
    ({}, "[[|" * (MAX_NESTING // 2 - 1) + '[{"|an|": |[|]|,| "|": |1|}|]]|]]|]|,| |1,'),
]


def assert_as_the_twin(places, paths):
    """At these `places` from each text's end, on its next tokens and on `paths` that stray."""
    rng, rows, texts = np.random.default_rng(0), [], []
    for schema, text in CASES:
        ids = [TOKENS.index(each.encode()) for each in text.split("|")]
        for start in (len(ids) - place for place in places):
            rows.append(js.Constraint.json(schema, TOKENS))
            texts.append(np.pad(ids, (99 - start, 99), constant_values=-1)[:103])
    constraint, (before, after) = js.Constraint.stack(rows), np.split(np.int32(texts), [99], 1)
    tokens = after[:, None].repeat(1 + paths, axis=1)
    strays = rng.random(tokens[:, 1:].shape) < 0.4
    tokens[:, 1:][strays] = rng.choice([-1, *b'ank,"[', *range(256, 272)], strays.sum())
    start, stop = js.Sequences.start([[1]] * len(rows), 1), js.Stop(len(TOKENS) - 1)

    @jax.jit
    def walks(state):
        results = [state.walk(tokens, each) for each in ("stack", "amended", "allowed")]
        return *results, state.walk(tokens[:, :1, :0], "allowed")

    with backend_scope("xla"):
        first = constraint.init(start, stop.broadcast(len(rows)), len(TOKENS))
        state = dataclasses.replace(first, stack=first.walk(before[:, None], "stack")[:, 0])
        wanted = walks(state)
    assert (wanted[1] != tokens).any()
    assert (wanted[0][..., -1, 0] >= 0).any(), "no stack is full"
    with interpreting(obstacle(1) is not None), insisting():
        for got, own in zip(walks(state), wanted, strict=True):
            np.testing.assert_array_equal(got, own)


def test_a_few_paths():
    assert_as_the_twin([17], paths=1)


@pytest.mark.gpu
def test_every_place_in_the_texts():
    assert_as_the_twin(range(23), paths=40)
