"""A template's arguments, and the ids to append for a later turn."""

import re
from datetime import datetime

import pytest

import jaxspec as js
from tests.tokenizer_files import CHATML, END, EOS, SPECIAL, byte_fallback, byte_level, write

pytestmark = pytest.mark.hub

USER, ANSWER = {"role": "user", "content": "go"}, {"role": "assistant", "content": "Os"}
NEW = [{"role": "tool", "content": "12"}, {"role": "user", "content": "ok b"}]
INST = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }} </s>"
    "{% else %}<s>[INST] {{ m.content }} [/INST]\n{% endif %}{% endfor %}"
)
PLAIN = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}assistant:\n"
# Only the last answer keeps its reasoning, so an earlier text is no prefix of a later one.
CONTENT = "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
THINKING = CHATML.replace("{{ m.content }}", CONTENT)
THINKING += "{{ '</think>' if enable_thinking is false }}"

TOOL_TOKENS = ["<call>", "</call>", "<result>"]
# Each of these has the habits of one family's template.
TOOL_TEMPLATES = {
    # Results are printed only inside the turn of their calls, and are named by matching ids.
    "gemma4": """
        {% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }} {{ m.content }}
        {% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments }}</call>
        {% endfor %}{% if m.tool_calls %}
        {% for r in messages if r.role == 'tool' %}{% set ns = namespace(name=r.name or '?') %}
        {% for c in m.tool_calls if c.get('id') == r.get('tool_call_id') %}
        {% set ns.name = c.function.name %}{% endfor %}<result>{{ ns.name }}:{{ r.content }};
        {% else %}<result>{% endfor %}{% else %}<|im_end|>{% endif %}{% endfor %}""",
    # A result needs a call, whose name it takes. Calls, last answers and others close differently.
    "gpt_oss": """
        {% set ns = namespace(name=none) %}{% for m in messages %}<|im_start|>
        {% if m.tool_calls %}{% set ns.name = m.tool_calls[0].function.name %}
        to={{ ns.name }} {{ m.tool_calls[0].function.arguments }}</call>
        {% elif m.role == 'tool' %}{{ ns.name + ' ' + m.content }}<|im_end|>
        {% else %}{{ m.content }}{{ '</s>' if loop.last and not add_generation_prompt
         else '<|im_end|>' }}{% endif %}{% endfor %}""",
    # A special token ends each call, before the one that ends the turn.
    "qwen": """
        {% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}
        {% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}
        <|im_end|> {% endfor %}""",
    # Ids are required, and printed after the arguments.
    "mistral": """
        {% for m in messages %}{% if m.tool_calls %}<call>[
        {% for c in m.tool_calls %}{{ c.function | tojson }} {{ c.id + '' }}{% endfor %}]</s>
        {% elif m.role == 'tool' %}<result>{{ m.content + m.tool_call_id }}
        {% else %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endif %}{% endfor %}""",
    # Calls are not printed, and a last answer has another closing token than earlier ones.
    "olmo": """
        {% for m in messages %}<|im_start|>{{ m.content }}
        {{ '</s>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}""",
}
TOOL_TEMPLATES = {name: re.sub(r"\n {8}", "", text) for name, text in TOOL_TEMPLATES.items()}
# The token that closes a turn with a call.
CALL_ENDS = dict.fromkeys(TOOL_TEMPLATES, "<|im_end|>")
CALL_ENDS |= {"gemma4": "<result>", "gpt_oss": "</call>", "mistral": "</s>"}
TOKEN_IDS = {text: i for i, text in [*enumerate(SPECIAL), *enumerate(TOOL_TOKENS, 300)]}
TIME = {"role": "tool", "name": "time", "tool_call_id": "1", "content": "noon"}
RAIN = {"role": "tool", "name": "rain", "tool_call_id": "2", "content": "MARKANSWERKRAM"}


def calls_for(results):
    functions = ({"name": each["name"], "arguments": {"in": "Oslo"}} for each in results)
    calls = [
        {"id": r["tool_call_id"], "function": f} for r, f in zip(results, functions, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.fixture
def load(tmp_path):
    def load(template, make=byte_level):
        added = {300 + i: {"content": text, "special": True} for i, text in enumerate(TOOL_TOKENS)}
        config = {"chat_template": template, "added_tokens_decoder": added}
        return js.load_tokenizer(write(tmp_path, tokenizer=make(), tokenizer_config=config))

    return load


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    ("template", "eos"), [(CHATML, END), (THINKING, END), (INST, EOS), (PLAIN, None)]
)
def test_the_ids_to_append_are_all_that_follows_the_answer(load, make, template, eos):
    tokenizer = load(template, make)
    whole = tokenizer.encode_chat([USER, ANSWER, *NEW], enable_thinking=False)
    cut_off, ended = (
        tokenizer.encode_turn(NEW, after_eos=after_eos, enable_thinking=False)
        for after_eos in (False, True)
    )
    assert whole[-len(cut_off) :] == cut_off
    assert tokenizer.decode(whole[: -len(cut_off)]).endswith("\nOs")
    assert ended == (cut_off if eos is None else cut_off[cut_off.index(eos) + 1 :])
    assert tokenizer.decode(ended).endswith("</think>") == (template == THINKING)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
@pytest.mark.parametrize("results", [[TIME], [TIME, RAIN]])
@pytest.mark.parametrize("family", TOOL_TEMPLATES)
def test_results_follow_their_calls_as_in_the_whole_conversation(load, make, family, results):
    tokenizer, end = load(TOOL_TEMPLATES[family], make), TOKEN_IDS[CALL_ENDS[family]]
    whole = tokenizer.encode_chat([USER, calls_for(results), *results])
    closing = whole.index(end, len(tokenizer.encode_chat([USER])))
    assert tokenizer.encode_turn(results) == whole[closing + 1 :]
    assert tokenizer.encode_turn(results, after_eos=False) == whole[closing:]


@pytest.mark.parametrize("family", ["gpt_oss", "olmo"])
def test_an_eos_stands_for_the_other_token_that_closes_earlier_answers(load, family):
    tokenizer = load(TOOL_TEMPLATES[family])
    assert END not in tokenizer.eos
    assert tokenizer.encode_turn([USER]) == tokenizer.encode_chat([USER])
    assert tokenizer.encode_turn([USER], after_eos=False) == [END, *tokenizer.encode_chat([USER])]


def test_a_token_that_opens_the_next_turn_is_kept(load):
    roles = "{{ '<s>' if m.role == 'user' else '<call>' }}"
    tokenizer = load("{% for m in messages %}" + roles + "{{ m.content }}{% endfor %}")
    assert tokenizer.encode_turn([USER]) == tokenizer.encode_chat([USER])


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_a_result_is_named_by_itself_or_by_the_only_tool(load, family):
    def time():
        """Tells the time."""

    tokenizer, unnamed = load(TOOL_TEMPLATES[family]), {"role": "tool", "content": "noon"}
    ids, tool = tokenizer.encode_turn([TIME]), {"type": "function", "function": {"name": "time"}}
    assert tokenizer.encode_turn([unnamed | {"name": "time"}]) == ids
    for tools in ([tool], [tool["function"]], [time]):
        assert tokenizer.encode_turn([unnamed], tools=tools) == ids
    for tools in (None, [tool, tool]):
        with pytest.raises(ValueError, match='needs the "name" of its tool'):
            tokenizer.encode_turn([unnamed | {"tool_call_id": "1"}], tools=tools)


def test_results_with_names_and_no_ids_keep_their_own_names(load):
    tokenizer = load(TOOL_TEMPLATES["gemma4"])
    without_ids = [result | {"tool_call_id": None} for result in (TIME, RAIN)]
    assert tokenizer.encode_turn(without_ids) == tokenizer.encode_turn([TIME, RAIN])


@pytest.mark.parametrize(
    ("condition", "dropped"),
    [
        ("m.role != 'tool'", TIME),
        ("m.content is string", TIME | {"content": {"hour": 12}}),
        ("m.role != 'system' or loop.first", {"role": "system", "content": "Be brief"}),
    ],
)
def test_a_message_that_the_template_drops_is_refused(load, condition, dropped):
    tokenizer = load(CHATML.replace("{{ m.content }}", "{{ m.content if " + condition + " }}"))
    with pytest.raises(ValueError, match=r"leaves out messages\[0\]"):
        tokenizer.encode_turn([dropped, USER])
    with pytest.raises(ValueError, match=r"leaves out messages\[2\]"):
        tokenizer.encode_chat([USER, ANSWER, dropped, USER])


def test_a_system_message_may_change_later_turns(load):
    tokenizer = load(CHATML + "{{ 'quick' if '/no_think' in messages[0].content }}")
    whole = tokenizer.encode_chat([{"role": "system", "content": "/no_think"}, USER, ANSWER, USER])
    ids = tokenizer.encode_turn([USER], system="/no_think")
    assert ids == whole[-len(ids) :]
    assert tokenizer.decode(ids) == "\nuser\ngo\nassistant\nquick"


def test_a_system_message_that_the_template_moves_is_not_repeated(load):
    tokenizer = load(CHATML + "{{ messages[0].content if messages[0].role == 'system' }}")
    assert tokenizer.encode_turn([USER], system="Be brief") == tokenizer.encode_turn([USER])


def test_the_date_that_a_template_prints_can_be_fixed(load):
    tokenizer = load("""{{ strftime_now("%d %b") + strftime_now( '/%Y' ) if strftime_now }}""")
    dated = tokenizer.with_date(datetime(2001, 2, 3))
    assert dated.decode(dated.encode_chat([USER])) == "03 Feb/2001"
    assert "2001" not in tokenizer.decode(tokenizer.encode_chat([USER]))


def test_a_final_message_can_be_left_open(load):
    tokenizer = load(CHATML)
    ids = tokenizer.encode_chat([USER, ANSWER], continue_final_message=True)
    assert tokenizer.decode(ids) == "user\ngo\nassistant\nOs"
    assert tokenizer.encode_turn([USER, ANSWER], continue_final_message=True)[1:] == ids


def test_tools_reach_the_template_that_is_meant_for_them(load):
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    templates = {"default": "a", "tool_use": "{{ tools[0].function.name }}"}
    tokenizer = load([{"name": name, "template": each} for name, each in templates.items()])
    assert tokenizer.decode(tokenizer.encode_chat([USER])) == "a"
    assert tokenizer.decode(tokenizer.encode_chat([USER], tools=[weather])) == "weather"


def test_templates_are_read_where_transformers_saves_them(load, transformers, tmp_path):
    load(None)
    templates = {"default": "a", "tool_use": "{{ tools[0].name }}", "rag": "b"}
    file = str(tmp_path / "tokenizer.json")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=file, chat_template=templates)
    theirs.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved/additional_chat_templates/tool_use.jinja").is_file()
    tokenizer = js.load_tokenizer(tmp_path / "saved")
    assert tokenizer.decode(tokenizer.encode_chat([USER])) == "a"
    assert tokenizer.decode(tokenizer.encode_chat([USER], tools=[{"name": "f"}])) == "f"

    (tmp_path / "saved/chat_template.jinja").unlink()
    tokenizer = js.load_tokenizer(tmp_path / "saved")
    assert tokenizer.decode(tokenizer.encode_chat([USER], tools=[{"name": "f"}])) == "f"
    with pytest.raises(ValueError, match="only chat template is for conversations with `tools`"):
        tokenizer.encode_chat([USER])


def test_tools_that_the_template_does_not_print_are_not_lost_in_silence(load):
    with pytest.warns(UserWarning, match="does not print `tools`"):
        load(CHATML).encode_chat([USER], tools=[{"name": "f"}])


def test_what_has_no_later_turn_is_refused(load):
    with pytest.raises(ValueError, match="does not show what the assistant said"):
        load("{{ messages[-1].content }}").encode_turn(NEW)
    with pytest.raises(ValueError, match="messages must be a list"):
        load(CHATML).encode_turn("hi")
    for tokenizer in (load(None), js.ByteTokenizer()):
        with pytest.raises(ValueError, match="has no chat template"):
            tokenizer.encode_turn(NEW)


def test_a_turn_of_smollm2():
    tokenizer = js.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    drawn = [*tokenizer.encode("Os"), *tokenizer.eos]
    turns = tokenizer.encode_chat([USER]) + drawn + tokenizer.encode_turn(NEW)
    assert turns == tokenizer.encode_chat([USER, ANSWER, *NEW])
