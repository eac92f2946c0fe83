"""Constraints with free text: a thought before the answer, and prose around tool calls."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.tables import random_model
from tests.tokenizer_files import CALL_TEMPLATES, CHATML, EOS, with_template

BYTES = js.ByteTokenizer()
CITY = {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": CITY}}, {"name": "time"}]


@jax.jit
def _all_allowed(constraint, prompts, tokens, eos):
    def read(state, token):
        logits, _ = constraint.apply(state, jnp.zeros((1, 310)), js.SamplingParams())
        return constraint.advance(state, token[None]), (logits[0, token] == 0) | (token < 0)

    def of_row(prompt, tokens):  # Rows that are mapped share one copy of the tables.
        prompt = jax.tree.map(lambda leaf: leaf[None], prompt)
        state = constraint.init(prompt, js.Stop(eos[None]).broadcast(1), 310)
        return jax.lax.scan(read, state, tokens)[1].all()

    return jax.vmap(of_row)(prompts, tokens)


def accepted(constraint, rows, eos=0, prompts=None):
    """For each row of ids, whether it is allowed and may end."""
    width = 200 if len(rows) == 1 else max(map(len, rows)) + 1
    tokens = np.array([[*row, eos, *[-1] * (width - 1 - len(row))] for row in rows])
    prompts = js.Sequences.start(prompts or [[1]] * len(rows), 1)
    return _all_allowed(constraint, prompts, tokens, eos).tolist()


def accepts(constraint, text, prompt="?"):
    return accepted(constraint, [text.encode()], prompts=[list(prompt.encode())])[0]


@pytest.mark.optimised
def test_every_split_of_the_marker_and_every_end_of_a_prompt():
    tokens = [b"", b"a", b"b", b"  ", b"aab\n", b"b 1", b" 1", b"\xffa"]
    rows = [row for size in range(5) for row in itertools.product(range(1, 8), repeat=size)]
    prompts = [[2], [1], [7, 1], [4], [4, 3, 3, 3], [4, 2]]
    cases = [*itertools.product(prompts, rows)][::3]

    def matches(prompt, row):
        before, text = (b"".join(tokens[each] for each in ids) for ids in (prompt, row))
        if before.rstrip().endswith(b"aab"):
            spaces = max(4 - len(before) + len(before.rstrip()), 0)
            return bool(re.fullmatch(rb"\s{0,%d} 1" % spaces, text))
        _, marker, rest = (before[-2:] + text).partition(b"aab")
        return bool(marker and re.fullmatch(rb"\s{0,4} 1", rest))

    constraint = js.Constraint.regex(" 1", tokens, after="aab")
    got = accepted(constraint, [row for _, row in cases], prompts=[each for each, _ in cases])
    assert got == [matches(*case) for case in cases]
    assert sum(got) > 50


@pytest.mark.parametrize(
    "make",
    [
        lambda **after: js.Constraint.json(CITY, BYTES, **after),
        lambda **after: js.Constraint.choice(['{"city": "Oslo"}'], BYTES, **after),
    ],
)
def test_an_answer_follows_the_first_marker(make):
    constraint, answer = make(after="</think>"), '{"city": "Oslo"}'
    assert accepts(constraint, f"{{ </thin</think> \r\n\t{answer}")
    assert accepts(constraint, answer, prompt="</think>\n\n")
    for wrong in (answer, "Hm.", f"</think>     {answer}", f"</think>a</think>{answer}"):
        assert not accepts(constraint, wrong)


HERMES = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
CALLS = {
    "hermes": HERMES,
    "llama3": '<|python_tag|>{"name": "%s", "parameters": %s}',
    "mistral": '[TOOL_CALLS] [{"name": "%s", "arguments": %s, "id": "abcdefgh1"}]',
    "mistral_args": "[TOOL_CALLS]%s[ARGS]%s",
}
OSLO = '{"city": "Oslo"}'
WRONG = [("snow", OSLO), ("time", OSLO), ("rain", "{}"), ("rain", '"Oslo"')]
WRONG += [("rain", '{"city": "Rome"}'), ("rain", '{"city": "Oslo", "day": 1}')]


@pytest.mark.optimised
@pytest.mark.parametrize("family", CALLS)
def test_text_is_free_and_a_call_fits_its_tool(family):
    free, required, answering = (
        js.Constraint.tools(TOOLS, BYTES, call_format=family, **options)
        for options in ({}, {"required": True}, {"answer": CITY})
    )
    call = CALLS[family]
    replies = {
        call % ("rain", OSLO): [True, True, True],
        call % ("time", "{}") + "\n": [True, True, True],
        "Wait. " + call % ("rain", OSLO): [True, False, False],
        'No <tool [TOOL {"name": 1': [True, False, False],
        OSLO: [True, False, True],
        call % ("time", "{}") * 2: [family in ("hermes", "mistral_args"), False, False],
        (call % ("rain", OSLO))[:-1]: [False] * 3,
        **{call % wrong: [False] * 3 for wrong in WRONG},
    }
    for reply, wanted in replies.items():
        assert [accepts(each, reply) for each in (free, required, answering)] == wanted, reply


@pytest.mark.optimised
def test_the_habits_of_each_format():
    rain, bare = HERMES % ("rain", OSLO), '{"name": "%s", "parameters": {}}'
    listed = '{"name": "time", "arguments": {}}'
    replies = {
        "hermes": {f"{rain}\n{rain} So.": True, f"{rain}<tool_call>": False},
        "llama3": {bare % "time": True, "\n" + bare % "snow": False, '{ "name": 1}': False},
        "mistral": {f"[TOOL_CALLS][{listed}, {listed}]": True, "[TOOL_CALLS][]": False},
        "mistral_args": {"[TOOL_CALLS]time[CALL_ID]123456789[ARGS]{}" * 2: True},
    }
    for family, wanted in replies.items():
        constraint = js.Constraint.tools(TOOLS, BYTES, call_format=family)
        assert {reply: accepts(constraint, reply) for reply in wanted} == wanted
        single = js.Constraint.tools(TOOLS, BYTES, call_format=family, parallel=False)
        assert accepts(single, CALLS[family] % ("time", "{}"))
        assert accepts(single, next(iter(wanted))) == (family == "llama3")


def test_required_calls_may_be_several():
    several = js.Constraint.tools(TOOLS, BYTES, call_format="hermes", required=True, parallel=True)
    assert accepts(several, "\n".join([HERMES % ("time", "{}")] * 2))


def test_a_call_in_a_thought_is_free():
    constraint = js.Constraint.tools(TOOLS, BYTES, call_format="hermes", after="</think>")
    assert accepts(constraint, "<tool_call>?</think>\n\n" + HERMES % ("rain", OSLO))
    assert not accepts(constraint, "</think><tool_call>?")


@pytest.mark.hub
def test_markers_may_be_special_tokens_which_an_answer_never_holds(tmp_path):
    # The last of its special tokens lies beyond the model's 310 ids.
    tokenizer = with_template(tmp_path, CALL_TEMPLATES["mistral_args"])

    def allows(constraint, text):
        constraint.check(310)
        return accepted(constraint, [tokenizer.encode(text)], EOS)[0]

    anything = js.Constraint.regex(".*", tokenizer, after="</think>")
    assert allows(anything, "<|start|>a</think>b")
    assert not allows(anything, "a</think><|start|>")
    channel = js.Constraint.choice(["7"], tokenizer, after="<|channel|>final<|message|>")
    assert allows(channel, "<|channel|>analysis<|message|>a<|channel|>final<|message|>7")

    def note(text: str):
        """Takes a note.

        Args:
            text: What to note.
        """

    calls = js.Constraint.tools([note], tokenizer)
    assert allows(calls, 'a[TOOL_CALLS]note[ARGS]{"text": "b"}')
    assert not allows(calls, 'a[TOOL_CALLS]note[ARGS]{"text": "[ARGS]"}')
    assert not allows(calls, "a[TOOL_CALLS]b")
    for template in (CHATML, CALL_TEMPLATES["gemma4"]):
        with pytest.raises(ValueError, match="call_format must be one of hermes, llama3"):
            js.Constraint.tools(TOOLS, with_template(tmp_path, template))


def test_score_replays_a_stack_of_thoughts_that_was_drafted():
    tokens, model = [b"", b"<", b">", b"\n1", b">1"], random_model(1)
    rows = [js.Constraint.regex("1(\n1)?", tokens, after="<>"), js.Constraint.regex("<+", tokens)]
    budget = js.ThinkingBudget(3, [1, 2], tokens)
    parts = {"processors": [js.Constraint.stack(rows * 16), budget], "stop": js.Stop(0)}
    prompts = [[3], [3], [1, 2], [3]] * 8
    options = {"max_new_tokens": 9, "logprobs": True, "drafter": js.NgramDrafter(2)}
    out = js.generate(jax.random.key(0), model, prompts, **options, **parts)
    assert out.stats.accepted_by_depth.any()
    patterns = itertools.cycle([rb"(?s).*?<>\n?1(\n1)?", b"<+", rb"\n1(\n1)?", b"<+"])
    for ids, pattern in zip(out.to_lists(), patterns, strict=False):
        assert re.fullmatch(pattern, b"".join(tokens[each] for each in ids))
    np.testing.assert_allclose(js.score(model, out, **parts).logprobs, out.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    ("tools", "options", "error", "message"),
    [
        ([], {}, TypeError, "tools must be a list of at least one"),
        ([{"name": "a"}] * 2, {}, ValueError, r'tools\[1\] must have a "name" of its own'),
        ([{"name": "a", "parameters": {"type": "null"}}], {}, ValueError, "the tool 'a'"),
        ([{"name": "a", "parameters": {"required": 3}}], {}, ValueError, "the tool 'a'"),
        (TOOLS, {"required": True, "answer": CITY}, ValueError, "answer must be None"),
        (TOOLS, {"after": ""}, ValueError, "after must have from 1 to 64 bytes"),
        (TOOLS, {"after": [3]}, TypeError, "after must be a string"),
    ],
)
def test_bad_arguments(tools, options, error, message):
    with pytest.raises(error, match=message):
        js.Constraint.tools(tools, BYTES, call_format="hermes", **options)
