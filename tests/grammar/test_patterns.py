"""A pattern or a choice allows exactly what `re.fullmatch` would, or gets an error."""

import importlib
import itertools
import json
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec as js
from jaxspec.grammar.automaton import determinize
from jaxspec.grammar.patterns import pattern_regex, search_regex
from tests.grammar.automata import accepts, automaton, of_schema, read, texts

BYTES = js.ByteTokenizer()
# Among them, an Arabic digit, the Kelvin sign, and two that only some libraries call a space or a
# letter.
ALPHABET = "abK\n é\u0663\u212a\x1c\u0301"
TEXTS = ["".join(each) for size in range(4) for each in itertools.product(ALPHABET, repeat=size)]

atoms = st.sampled_from([*"abkÉ.", "", "[ab]", "[^a]", r"\d", r"\s", r"\S", r"[^\Wb]", r"\n"])
patterns = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map("".join),
        st.lists(inner, min_size=2, max_size=3).map(lambda options: f"({'|'.join(options)})"),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{,2}"])),
        st.builds("(?{}:{})".format, st.sampled_from(["i", "s", "a", "ai"]), inner),
    ),
    max_leaves=6,
)


def assert_as_python(pattern):
    built, compiled = automaton(pattern_regex(pattern)), re.compile(pattern)
    assert [text for text in TEXTS if accepts(built, text) != bool(compiled.fullmatch(text))] == []
    assert all(map(compiled.fullmatch, texts(built, 5)))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(patterns)
def test_any_pattern(pattern):
    assert_as_python(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        "(a|ab|b)",
        "a*?",
        "",
        r"^a$|(\Ab)?K\Z",
        r"(?x) a \  b  # A comment",
        r"\w\W?",
        r"(?a)\w(?u:\w)",
        "[]a-]b{,}|{",
        re.compile("k.", re.I | re.S),
        "a$\n|(^b)*",
        "(?m)(^a$\n?)+",
        r"(?a)(\b.)+|\B ",
        "((?!ab).)*",
        r"(?!^[ab]*$)(?=.*K).+(?<!\n)",
        r"(?a).(?!^a|\bb).*",
    ],
)
def test_what_other_libraries_read_otherwise(pattern):
    assert_as_python(pattern)


anchored = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "^", "(^|b)"]),
    patterns,
    st.sampled_from(["", r"\Z", r"(a|\Z)"]),
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(anchored, min_size=1, max_size=2).map("|".join),
    st.integers(0, 2),
    st.sampled_from([2, 3, None]),
)
def test_a_schemas_pattern_is_searched_for_beside_any_lengths(pattern, least, most):
    schema = {"type": ["string", "null"], "pattern": pattern, "minLength": least}
    built = of_schema(schema | ({"maxLength": most} if most else {}))
    for text in ("".join(x) for size in range(5) for x in itertools.product('abK\n"', repeat=size)):
        wanted = least <= len(text) <= (most or 4) and bool(re.search(pattern, text))
        assert accepts(built, json.dumps(text)) == wanted, text


@pytest.mark.parametrize(
    ("pattern", "found", "not_found"),
    [
        (r"^\p{Lu}[\p{L}-]*\P{L}$", ["Éa-é1"], ["éa1", "Éa"]),
        (r"^\p{Han}\p{Script=Greek}\P{Letter}$", ["漢λ1"], ["かλ1", "漢l1", "漢λé"]),
        (r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$", ["😀", "👍🏽"], ["a", ""]),
        (r"^(?<year>[^])\u{1F9A9}\cJ$", ["\n🦩\n"], ["🦩\n"]),
        (r"^(?!\.)(?!.*\.\.)[a-z.]+@a$", ["a.b@a"], [".a@a", "a..b@a"]),
        (r"^[\w-.][+-\d]\d-$", ["-+1-", ".-1-"], [",+1-", "a,1-"]),
        (r"^[[\]a]+$", ["[a]"], ["b"]),
    ],
)
def test_a_schemas_pattern_may_have_javascripts_syntax(pattern, found, not_found):
    built = of_schema({"pattern": pattern})
    assert [
        x for x in found + not_found if accepts(built, json.dumps(x, ensure_ascii=False))
    ] == found


@pytest.mark.parametrize("name", ["Klingon", "", "Script=", "L|."])
def test_an_unknown_property_is_refused(name):
    with pytest.raises(ValueError, match="must name a Unicode property"):
        search_regex(rf"\p{{{name}}}")


def test_a_search_forgets_its_partial_matches_once_it_has_a_whole_one():
    assert len(automaton(search_regex("a[ab]{3,50}")).moves) < 100


def test_a_long_count_is_exact():
    built = automaton(pattern_regex('"[^"]{2,300}"'))
    sizes = [size for size in range(310) if accepts(built, f'"{"é" * size}"')]
    assert sizes == [*range(2, 301)]


def test_every_way_to_split_a_text_into_tokens_and_no_dead_end():
    tokens = [b"", b"a", b"b", b"ab", b"ab", b"ba", b"\xc3", b"\xa9", b"\xa9a", b"c", b"x"]
    pattern = "(ab|é)*a?|cd"  # No token has a d.
    built = automaton(pattern_regex(pattern), tokens)
    for ids in (each for size in range(4) for each in itertools.product(range(11), repeat=size)):
        text = b"".join(tokens[each] for each in ids).decode(errors="replace")
        assert accepts(built, ids) == (0 not in ids and bool(re.fullmatch(pattern, text))), ids
    assert built.classes[0] == built.classes[9] == built.classes[10]
    assert built.classes[3] == built.classes[4]


def test_forced_text_is_the_longest_token_that_it_begins_with():
    tokens = [b"a", b"b", b"c", b"d", b"ab", b"abc", b"abcd"]
    built = automaton(pattern_regex("abc[cd]"), tokens)
    assert built.forced[0] == 5
    assert built.forced[read(built, [5])[0][0]] == -1


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", "pattern must be a regex; got '.a': missing"),
        (r"(a)\1", "must not have a backreference"),
        ("(?=(?<=a)b)", "must not have a lookbehind within a lookaround"),
        ("(?=(?=(?=a)))", "nested more than 2 deep"),
        ("a*+a", "must not have a possessive repeat"),
        (r"[^\s\S]", "matches no character"),
        ("\ud800", "matches no character"),
        ("a{70000}", "more than 65535 states"),
        ("(a{300}){300}", "more than 65535 states"),
        ("(a" * 300 + ")*" * 300, "nested too deeply"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_refused_patterns(pattern, message):
    with pytest.raises(ValueError, match=message):
        js.Constraint.regex(pattern, BYTES)


@pytest.mark.parametrize("collides", [False, True])
@pytest.mark.parametrize(
    ("pattern", "size"), [("(a|b)*a(a|b){4}", 32), ("(a{50})*|(a{100})*", 50), ("ab*|cb*|db*", 2)]
)
def test_automata_are_minimal_whatever_the_hashes(monkeypatch, collides, pattern, size):
    if collides:
        monkeypatch.setattr("jaxspec.grammar.automaton._WEIGHTS", np.zeros(1, int))
    assert len(determinize(pattern_regex(pattern)).moves) == size


def test_a_pattern_with_billions_of_states_is_given_up():
    with pytest.raises(ValueError, match="more than 65535 states"):
        js.Constraint.regex("[ab]*a[ab]{40}", BYTES)


def test_a_pattern_whose_states_are_costly_to_find_is_given_up(monkeypatch):
    monkeypatch.setattr("jaxspec.grammar.automaton.MAX_STEPS", 10_000)
    with pytest.raises(ValueError, match="more than 10000 steps"):
        js.Constraint.regex("(a?){200}", BYTES)


def test_characters_at_the_edges_of_utf8s_ranges_and_no_invalid_bytes():
    built = automaton(pattern_regex("(?s)."))
    for code in (0, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF):
        assert accepts(built, chr(code))
    for text in ("80", "c1bf", "e09fbf", "eda080", "edbfbf", "f08fbfbf", "f4908080", "f8888080"):
        assert not accepts(built, bytes.fromhex(text))


def test_pythons_private_parser_is_needed_only_for_a_pattern(monkeypatch):
    monkeypatch.setitem(sys.modules, "re._parser", None)
    for name in ("character_classes", "patterns"):
        monkeypatch.delitem(sys.modules, f"jaxspec.grammar.{name}")
        monkeypatch.delattr(js.grammar, name)
    fresh = importlib.import_module("jaxspec.grammar.patterns")
    with pytest.raises(ImportError, match=r"re\._parser"):
        fresh.search_regex("a")


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("jaxspec.grammar.token_moves.MAX_ENTRIES", 100)
    with pytest.raises(ValueError, match="entries in its table"):
        js.Constraint.regex("abcdefghijk", BYTES)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: js.Constraint.regex(b"a", BYTES), TypeError, "pattern must be a string; got"),
        (lambda: js.Constraint.regex("a", "gpt2"), TypeError, "tokenizer must come from"),
        (lambda: js.Constraint.regex("ab", [b"a"]), ValueError, "cannot spell any text"),
        (lambda: js.Constraint.choice("ab", BYTES), TypeError, "strings must be a list of str"),
        (lambda: js.Constraint.choice([], BYTES), ValueError, "strings must hold at least one"),
        (lambda: js.Constraint.choice(["a", "ab"], [b"a"]), ValueError, "can spell; got 'ab'"),
        (lambda: js.Constraint.stack([None]), TypeError, "must be a list of Constraint"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
