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


def walks_of_both(state, tokens):
    """Each kind of result, once the kernel and its twin are seen to agree on it."""

    @jax.jit
    def walks(state):
        results = [state.walk(tokens, each) for each in ("stack", "amended", "allowed")]
        return *results, state.walk(tokens[:, :1, :0], "allowed")

    with backend_scope("xla"):
        wanted = walks(state)
    with interpreting(obstacle(1) is not None), insisting():
        for got, own in zip(walks(state), wanted, strict=True):
            np.testing.assert_array_equal(got, own)
    return wanted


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

    with backend_scope("xla"):
        first = constraint.init(start, stop.broadcast(len(rows)), len(TOKENS))
        state = dataclasses.replace(first, stack=first.walk(before[:, None], "stack")[:, 0])
    stacks, amended, *_ = walks_of_both(state, tokens)
    assert (amended != tokens).any()
    assert (stacks[..., -1, 0] >= 0).any(), "no stack is full"


def test_a_few_paths():
    assert_as_the_twin([17], paths=1)


def test_qwen3s_count_of_ids_with_more_classes_than_the_kernel_takes_at_once():
    vocabulary = TOKENS[:256] + [b"%d" % n for n in range(151_689, 10, -1)] + [b""]
    numbers = np.random.default_rng(0).choice(np.arange(100_000, 151_000), 1500, replace=False)
    constraint = js.Constraint.regex("|".join(f"{n}-{n}" for n in numbers), vocabulary)
    start, stop = js.Sequences.start([[1]], 1), js.Stop(len(vocabulary) - 1)
    state = constraint.init(start, stop.broadcast(1), len(vocabulary))
    tokens = np.int32([[[vocabulary.index(b"%d" % n), ord("-")] for n in (numbers[0], 99_999)]])
    *_, at_the_start = walks_of_both(state, tokens)
    assert at_the_start[..., 2048:].any()
    assert not at_the_start[..., 2048:].all()


@pytest.mark.gpu
def test_every_place_in_the_texts():
    assert_as_the_twin(range(23), paths=40)
