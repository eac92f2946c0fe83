"""A real model thinks within a budget, calls a tool, takes its result, and answers in JSON."""

import json

import jax
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.hub

CITY = {"properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Today's weather in a city.", "parameters": CITY}]
ANSWER = {"const": {"umbrella": True}}, {"const": {"umbrella": False}}
QUESTION = {"role": "user", "content": "Look up the weather in Oslo. Do I need an umbrella?"}


def converse(model, tokenizer, prompt, budget, call_format=None, drafter=None):
    """The output, the message of each turn, and where the second turn begins."""
    thinking = js.ThinkingBudget(budget, "</think>", tokenizer)
    options = {"required": True, "after": "</think>", "call_format": call_format}
    calls = js.Constraint.tools(TOOLS, tokenizer, **options)
    schema = js.Constraint.json({"anyOf": ANSWER}, tokenizer, after="</think>")
    calling, answering = (
        {"processors": [thinking, x], "drafter": drafter} for x in (calls, schema)
    )
    key, params, limit = jax.random.key(0), js.SamplingParams(0.6), budget + 100
    sizes = {"max_new_tokens": limit, "capacity": 2 * limit + 32}

    state = js.init(key, model, [prompt], params, logprobs=True, **sizes, **calling)
    state = js.decode(state, model, **calling)
    assert state.output.finish_reason[0] == js.FinishReason.EOS
    call = tokenizer.parse_reply(state.output.to_lists()[0], call_format=call_format)
    turn = tokenizer.encode_turn([{"role": "tool", "content": "Heavy rain all day."}])
    state = js.extend(state, model, [turn], max_new_tokens=limit, **answering)
    start = int(state.output.lengths[0])
    out = js.decode(state, model, **answering).output
    assert out.finish_reason[0] == js.FinishReason.EOS
    return out, call, tokenizer.parse_reply(out.to_lists()[0][start:]), start


def test_a_small_model_thinks_calls_and_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = js.load_model(name), js.load_tokenizer(name)
    prompt, end = tokenizer.encode_chat([QUESTION]), tokenizer.encode("</think>")
    out, call, answer, start = converse(model, tokenizer, prompt, 6, "hermes")

    wanted = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
    assert call["tool_calls"][0]["function"] in wanted
    assert json.loads(answer["content"]) in [each["const"] for each in ANSWER]
    assert call["reasoning_content"]
    assert answer["reasoning_content"]
    forced = np.add.outer([6, start + 6], np.arange(len(end)))
    assert np.asarray(out.tokens)[0, forced].tolist() == [end, end]
    assert not np.asarray(out.logprobs)[0, forced].any()
