"""Random schemas and patterns against `jsonschema` and `re`, in both directions.

`FUZZ_SEEDS=40:1000 pytest tests/grammar/test_fuzz.py` runs more than this slice.
"""

import itertools
import json
import os
import random
import re

import jsonschema
import pytest

from jaxspec.grammar.automaton import determinize
from jaxspec.grammar.patterns import pattern_regex, search_regex
from tests.grammar.automata import accepts, dumps, of_schema, texts

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:40").split(":")))
SCALARS = [None, True, 0, 1, 2, 3, -1, 6, 0.5, 1.5, "", "a", "b", "ab", "ba", "é\n", "aab"]
KEYS, TYPES = (
    ["a", "b", "ab"],
    ["null", "boolean", "integer", "number", "string", "array", "object"],
)
TEXTS = ["".join(x) for size in (1, 2, 3) for x in itertools.product("ab \n", repeat=size)]
REFUSALS = "too large|not supported under|could repeat|uniqueItems needs|leads back"


def random_value(rng, depth=2):
    size, kind = rng.randrange(2 + depth), rng.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(size)]
    if kind == 2:
        return {key: random_value(rng, depth - 1) for key in rng.sample([*KEYS, "c"], size)}
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    def inner():
        return {"$ref": "#"} if rng.random() < 0.05 else random_schema(rng, depth - 1)

    def by_key(keys):
        return {key: inner() for key in rng.sample(keys, 2)}

    counts = [x + y for x in ("min", "max") for y in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    flat = [
        *[lambda: {"type": rng.sample(TYPES, rng.randint(1, 2))}] * 3,
        lambda: {"enum": [random_value(rng, 1), *rng.sample(SCALARS, 2)]},
        *[lambda: {rng.choice(counts): rng.randrange(3)}] * 2,
        lambda: {rng.choice(bounds): rng.choice([0, 1, 1.5])},
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(a|b)*$"])},
        lambda: {"required": rng.sample(KEYS, rng.randint(1, 2))},
        lambda: {"dependentRequired": {rng.choice(KEYS): [rng.choice(KEYS)]}},
    ]
    nested = [
        *[lambda: {"properties": by_key(KEYS)}] * 3,
        *[lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]}] * 4,
        *[lambda: {rng.choice(["not", "items", "contains", "propertyNames"]): inner()}] * 3,
        lambda: {
            rng.choice(["additionalProperties", "unevaluatedProperties"]): rng.choice(
                [False, inner()]
            )
        },
        lambda: {"patternProperties": by_key(["^a", "b$", "c"])},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    makers = rng.choices(flat + nested * (depth > 0), k=rng.randint(1, 3))
    return {name: value for make in makers for name, value in make().items()}


def layouts(value):
    """`value` with its keys in every order."""
    if isinstance(value, list):
        return map(list, itertools.product(*map(layouts, value)))
    if isinstance(value, dict):
        options = itertools.product(*map(layouts, value.values()))
        pairs = (zip(value, each, strict=True) for each in options)
        return (dict(order) for each in pairs for order in itertools.permutations(each))
    return [value]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_schema(seed):
    rng = random.Random(seed)
    schema = {"type": TYPES} | random_schema(rng)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    values = [random_value(rng) for _ in range(60)]
    try:
        built = of_schema(schema)
        valid = [*filter(is_valid, values)]
    except RecursionError:  # A `$ref` leads back to its own schema, which jsonschema cannot check.
        return
    except ValueError as error:
        if not re.search(REFUSALS, str(error)) and any(map(is_valid, values)):
            raise
        return
    for value in values:
        is_allowed = any(accepts(built, dumps(each)) for each in layouts(value))
        assert is_allowed == any(value is x for x in valid), (dumps(schema), value, is_allowed)
    for text in texts(built, 8):
        assert is_valid(json.loads(text)), (dumps(schema), text)


def random_pattern(rng, depth=3, is_outside=True):
    """Lookarounds stand only outside others."""
    if not depth or rng.random() < 0.2:
        anchors = ["^", "$", r"\Z", r"\b", r"\B", *["(?<=a)", "(?<![ab])"] * is_outside]
        return rng.choice(anchors if rng.random() < 0.25 else [*"ab .", "[^a]", r"\w", r"\s", ""])
    forms = ["{}{}"] * 4 + ["({}|{})", "({})*", "({})+?", "({}){{1,2}}"]
    form = rng.choice(forms + ["(?={}){}", "(?!{}){}"] * is_outside)
    one = random_pattern(rng, depth - 1, is_outside and "(?" not in form)
    return form.format(one, random_pattern(rng, depth - 1, is_outside))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pattern(seed):
    pattern = "(?a)" + random_pattern(random.Random(seed))
    whole, found = determinize(pattern_regex(pattern)), determinize(search_regex(pattern))
    for text in TEXTS:
        assert whole.accepts(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
        is_found = bool(re.search(pattern, text))
        # Only in Python does `$` match before a last newline, so there the text may be banned.
        wanted = {is_found, False} if "$" in pattern and text[-1] == "\n" else {is_found}
        assert found.accepts(text) in wanted, (pattern, text)
