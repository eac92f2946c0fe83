"""The tables over tokens, and the device that reads them, agree with the automaton over bytes."""

import json

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import jaxspec as js
from jaxspec.grammar.stack import MAX_NESTING
from tests.grammar.automata import START, after, of_schema, wander
from tests.tables import table_model

PIECES = ['{"', '":', '": ', '",', '"}', '"]}', "},", "]]", "[[", '[{"', "}]}", ' "', ' "ab', "1,"]
PIECES += ["1]", "12", "ab", "abc", 'b",', "name", "na", "kids", "true", "é", "éa", '\\"', ", "]
PIECES += ['""', "[]", "{}", '["a",', '{"a":', 'b": "', '", "ab"']
# With so many words, the states within strings have rows and not lists.
WORDS = [x + y for x in "abcdefghijklm" for y in "nopqrstuvwxyz"]
TOKENS = [bytes([x]) for x in range(256)] + [x.encode() for x in PIECES + WORDS] + [b""]
EOS = len(TOKENS) - 1
LONGEST = MAX_NESTING // 2 + 2
NAME = {"type": "string", "maxLength": 3}
TREE = {
    "type": "object",
    "properties": {"name": NAME, "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}},
    "required": ["name"],
}
SCHEMAS = [
    TREE,
    {"type": "array", "maxItems": 3},
    {"type": "integer", "maximum": 120},
    {
        "anyOf": [
            {"type": "array", "items": x} for x in (NAME, {"pattern": "^a"}, {"type": "boolean"})
        ]
    },
]


def stepped(by_bytes, stack, token):
    for byte in TOKENS[token] or [None]:
        stack = stack and after(by_bytes, stack, byte)
    return stack


@jax.jit
def masks_along(constraint, tokens):
    """The tokens that are allowed before each of `tokens`, as the nodes of one tree."""
    state = constraint.init(js.Sequences.start([[1]], 1), js.Stop([[EOS]]), len(TOKENS))
    paths = jnp.where(jnp.tri(len(tokens), k=-1, dtype=bool), tokens, -1)
    logits = jnp.zeros((1, len(tokens), len(TOKENS)))
    return constraint.apply_to_tree(state, paths[None], logits, js.SamplingParams())[0][0] == 0


def masks(schema, ids):
    padded = np.pad(ids, (0, LONGEST - len(ids)), constant_values=EOS)
    return np.asarray(masks_along(js.Constraint.json(schema, TOKENS), padded))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_the_device_allows_the_tokens_whose_bytes_can_be_read(schema):
    by_bytes, by_tokens, rng = (
        of_schema(schema),
        of_schema(schema, TOKENS),
        np.random.default_rng(0),
    )
    for ids in sorted((wander(by_tokens, rng) or [] for _ in range(5)), key=len)[-2:]:
        stack, ids = START, [*ids, EOS][:LONGEST]
        for token, mask in zip(ids, masks(schema, ids), strict=False):
            wanted = [x for x in range(len(TOKENS)) if stepped(by_bytes, stack, x)]
            assert np.flatnonzero(mask).tolist() == wanted, ids
            stack = stepped(by_bytes, stack, token)


def test_the_device_remembers_each_objects_keys():
    """The keys lie in three words of the mask, and "name" in the sign bit of one."""
    unused = [f"{first}{n}" for first in "lo" for n in range(29)] + ["p1", "p2", "p3"]
    inner = {"properties": dict.fromkeys(["a", "ab"], NAME), "additionalProperties": False}
    properties = dict.fromkeys(unused, False) | {"ab": NAME, "kids": inner, "name": NAME, "z": NAME}
    schema = {"properties": properties, "additionalProperties": False}
    text = '{"|name|":| "|",| "|kids|": |{"|ab|":| "|",| "|a|": |""|},| "ab|": |""|, |"|z|":| "|"}'
    ids, stack = [TOKENS.index(x.encode()) for x in text.split("|")], START
    by_bytes = of_schema(schema)
    assert 31 in by_bytes.keys.values()
    for token, mask in zip([*ids, EOS], masks(schema, ids), strict=False):
        assert mask[token]
        assert mask.tolist() == [bool(stepped(by_bytes, stack, x)) for x in range(len(TOKENS))]
        stack = stepped(by_bytes, stack, token)


def test_the_device_stops_at_the_greatest_depth():
    found = masks({}, [TOKENS.index(b"[[")] * (MAX_NESTING // 2) + [ord("[")])[:, :256]
    assert found[MAX_NESTING // 2, ord("1")]
    assert np.flatnonzero(found[MAX_NESTING // 2 + 1]).tolist() == [ord("]")]


def test_speculation_and_score_follow_the_stack():
    bias = np.where([each[:1] in b"[{," or each[-1:] in b'"]}' for each in TOKENS], 5.0, 0.0)
    model, key = table_model(bias, eos=(EOS,)), jax.random.key(0)
    options = {"processors": [js.Constraint.json(TREE | {"additionalProperties": False}, TOKENS)]}
    out = js.generate(
        key,
        model,
        [[1]] * 8,
        max_new_tokens=64,
        logprobs=True,
        drafter=js.NgramDrafter(2),
        **options,
    )
    assert out.tokens_per_round > 1
    np.testing.assert_allclose(js.score(model, out, **options).logprobs, out.logprobs, atol=1e-5)
    ended = [
        x
        for x, y in zip(out.to_lists(), out.finish_reason, strict=True)
        if y == js.FinishReason.EOS
    ]
    assert max(map(len, ended)) > 20
    for ids in ended:
        jsonschema.validate(json.loads(b"".join(TOKENS[x] for x in ids)), TREE)
