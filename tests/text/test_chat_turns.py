"""A template's arguments, and the ids to append for a later turn."""

import pytest

import jaxspec as js
from tests.tokenizer_files import CHATML, END, EOS, byte_fallback, byte_level, write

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


@pytest.fixture
def load(tmp_path):
    def load(template, make=byte_level):
        config = {"chat_template": template}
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
