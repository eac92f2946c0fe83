"""Replies as messages, in each family's format."""

import pytest

import jaxspec as js
from tests.tokenizer_files import CALL_TEMPLATES, CHATML, byte_fallback, byte_level, with_template

pytestmark = pytest.mark.hub

# The second call's argument spells the markers that end a call.
ARGUMENTS = [{"city": "Oslo", "days": 2}, {"city": 'a"}</tool_call>[TOOL_CALLS]'}]
FIRST, SECOND = '{"city": "Oslo", "days": 2}', r'{"city": "a\"}</tool_call>[TOOL_CALLS]"}'
CALL = '{"name": "rain", "arguments": '
TOOLS = [{"name": "rain", "parameters": {"properties": {"days": {"type": "integer"}}}}]
REPLIES = {
    "hermes": f"<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{CALL}{FIRST}}}\n</tool_call>\n"
    f"<tool_call>{CALL}{SECOND}}}</tool_call><|im_end|>",
    "llama3": f'<think>Hm.</think>Wait.<|python_tag|>{{"name": "rain", "parameters": {FIRST}}}',
    "mistral": f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS] [{CALL}{FIRST}}}, {CALL}{SECOND}}}]</s>",
    "mistral_args": f"Hm.[/THINK]Wait.[TOOL_CALLS]rain[ARGS]{FIRST}[TOOL_CALLS]rain[ARGS]{SECOND}",
    "qwen3_xml": "Hm.\n</think>\n\nWait.\n\n<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n"
    "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:rain{city:<|"|>Oslo<|"|>,'
    "days:2}<tool_call|>",
    "gpt_oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
    "<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.rain "
    f"<|constrain|>json<|message|>{FIRST}<|call|>",
}


def parsed(tokenizer, text, **options):
    ids = [token for token in tokenizer.encode(text) if token not in tokenizer.encode("")]
    return tokenizer.parse_reply(ids, **options)


def call(arguments, **more):
    return {"type": "function", "function": {"name": "rain", "arguments": arguments}, **more}


@pytest.mark.parametrize("family", REPLIES)
def test_a_reply_is_read_in_the_format_of_the_chat_template(tmp_path, family):
    tokenizer = with_template(tmp_path, CALL_TEMPLATES[family])
    assert tokenizer.call_format == family
    assert parsed(tokenizer, REPLIES[family], tools=TOOLS) == {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Wait.",
        "tool_calls": [*map(call, ARGUMENTS[: 1 + (SECOND in REPLIES[family])])],
    }


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_special_tokens_can_be_kept_and_part_the_channels(tmp_path, make):
    tokenizer = with_template(tmp_path, CALL_TEMPLATES["gpt_oss"], make)
    text = (
        "<|channel|>analysis<|message|>Add é.<|end|><|start|>assistant<|channel|>final<|message|>7"
    )
    ids = tokenizer.encode(text + "</s>")
    assert tokenizer.decode(ids) == "analysisAdd é.assistantfinal7"
    assert tokenizer.decode(ids, skip_special_tokens=False).removeprefix("<s>") == text + "</s>"
    wanted = {"role": "assistant", "reasoning_content": "Add é.", "content": "7"}
    assert parsed(tokenizer, text + "</s>") == wanted


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("llama3", '{"type": "function", "name": "rain", "parameters": {}}', [call({})]),
        ("mistral", f'[TOOL_CALLS][{CALL}{{}}, "id": "a1"}}]', [call({}, id="a1")]),
        ("mistral_args", "[TOOL_CALLS]rain[CALL_ID]a1[ARGS]{}", [call({}, id="a1")]),
        ("gpt_oss", " to=functions.rain<|channel|>commentary json<|message|>{}", [call({})]),
        ("llama3", '{"name": "Ada", "age": 36}', None),
        ("hermes", f'So: <tool_call>\n{CALL}{{"city": "Os', None),
        ("hermes", "<tool_call>[3]</tool_call>", None),
    ],
)
def test_ids_are_kept_and_what_is_no_call_stays_text(family, text, calls):
    rest = {"content": "", "tool_calls": calls} if calls else {"content": text}
    assert parsed(js.ByteTokenizer(), text, call_format=family) == {"role": "assistant", **rest}


def test_the_prompt_tells_a_thought_that_was_cut_short():
    for prompt, key in [(b"<think>\n", "reasoning_content"), (b"<think></think>\n", "content")]:
        assert parsed(js.ByteTokenizer(), "So", prompt=prompt)[key] == "So"


def test_a_tokenizers_own_response_template_comes_first(tmp_path):
    fields = {"plan": {"open": "(", "close": ")"}, "content": {"close": "<|im_end|>"}}
    own = {"start_anchor": "assistant\n", "fields": fields}
    tokenizer = with_template(tmp_path, CHATML, response_template=own)
    prompt = tokenizer.encode_chat([{"role": "user", "content": "(a)"}]) + tokenizer.encode("(")
    message = parsed(tokenizer, "b)c<|im_end|>", prompt=prompt, tools=TOOLS)
    assert message == {"role": "assistant", "plan": "b", "content": "c"}


def test_a_format_that_is_not_known_is_an_error_where_calls_are_expected(tmp_path):
    tokenizer = with_template(tmp_path, CHATML)
    assert parsed(tokenizer, "ok")["content"] == "ok"
    with pytest.raises(ValueError, match=r"call_format must be one of .* shows none of them"):
        parsed(tokenizer, "ok", tools=TOOLS)
    with pytest.raises(ValueError, match="got 'qwen'"):
        parsed(tokenizer, "ok", call_format="qwen")
