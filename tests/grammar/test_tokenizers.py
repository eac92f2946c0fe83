"""Constraints over real tokenizers, and JSON from a real model."""

import json
import re

import jax
import jsonschema
import numpy as np
import pytest

import jaxspec as js
from jaxspec.grammar.patterns import pattern_regex
from tests.grammar.automata import accepts, automaton, of_schema, wander
from tests.tables import table_model
from tests.tokenizer_files import EOS, byte_fallback, byte_level, sentencepiece_model, write

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 16},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog", "émeu"]}, "maxItems": 2},
    },
    "required": ["city", "age", "pets"],
    "additionalProperties": False,
}


@pytest.fixture(params=["byte level", "byte fallback", "tokenizer.model"])
def tokenizer(request, tmp_path):
    if request.param == "tokenizer.model":
        model = sentencepiece_model(normalization_rule_name="identity")
        (tmp_path / request.param).write_bytes(model)
    else:
        write(tmp_path, tokenizer=byte_level() if "level" in request.param else byte_fallback())
    return js.load_tokenizer(tmp_path)


def test_tokens_spell_what_they_decode_to_in_the_middle_of_a_text(tokenizer):
    pattern, rng = "x( go| ok|Oslo|é|🦩|\n| b|12){1,6}", np.random.default_rng(0)
    built = automaton(pattern_regex(pattern), tokenizer)
    for ids in (wander(built, rng) for _ in range(50)):
        assert re.fullmatch(pattern, tokenizer.decode(ids))
    assert not any(tokenizer.token_bytes[index] for index in tokenizer.special_tokens)
    ids = tokenizer.encode("x go ok🦩 b12")
    assert b"".join(tokenizer.token_bytes[each] for each in ids).strip() == "x go ok🦩 b12".encode()


def test_a_model_that_knows_nothing_writes_valid_json(tokenizer):
    done = js.generate_many(
        *(jax.random.key(0), table_model(np.zeros(320), eos=(EOS,)), [[1]] * 16),
        max_new_tokens=128,
        processors=[js.Constraint.json(SCHEMA, tokenizer)],
        tokenizer=tokenizer,
    )
    for each in done:
        assert each.finish_reason == js.FinishReason.EOS
        jsonschema.validate(json.loads(each.text), SCHEMA)


@pytest.mark.optimised
def test_smollm2_writes_valid_json_with_forced_text_in_runs():
    model, tokenizer = js.load_model(SMOL), js.load_tokenizer(SMOL)
    built, usual = (
        of_schema(SCHEMA, tokenizer),
        {"city": "Köln", "age": 7, "pets": []},
    )
    assert accepts(built, tokenizer.encode(json.dumps(usual, ensure_ascii=False)))
    assert built.entries.nbytes + built.classes.nbytes < 300_000

    question = "Ada is 36, and lives in Oslo with a cat. Describe her in JSON."
    out = js.generate(
        *(
            jax.random.key(0),
            model,
            [tokenizer.encode_chat([{"role": "user", "content": question}])],
        ),
        max_new_tokens=64,
        num_samples=2,
        drafter=js.NgramDrafter(3),
        processors=[js.Constraint.json(SCHEMA, tokenizer)],
    )
    for ids in out.to_lists():
        jsonschema.validate(json.loads(tokenizer.decode(ids)), SCHEMA)
    assert out.tokens_per_round > 1.2
