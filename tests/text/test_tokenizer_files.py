"""A tokenizer is what its files define, whichever version of transformers is installed."""

import dataclasses
import fnmatch
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec as js
from jaxspec.checkpoints.checkpoint import CheckpointSource
from tests.tokenizer_files import (
    BOS,
    CHATML,
    END,
    EOS,
    byte_fallback,
    byte_level,
    sentencepiece_model,
    write,
)

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error::UserWarning")]

NAMES = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
TEXTS = ["a b\nc", " go  ok ", "go 🦩\n\nOslo", "ﬁ 123", ""]
LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": 0}


@pytest.fixture
def load(tmp_path):
    def load(spec=None, **config):
        write(tmp_path, tokenizer=spec or byte_level(), tokenizer_config=NAMES | config)
        return js.load_tokenizer(tmp_path)

    return load


def plain_ids(spec, text):
    from tokenizers import Tokenizer

    return Tokenizer.from_str(json.dumps(spec)).encode(text).ids


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "Own"])
@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_the_class_in_the_config_changes_no_id(load, make, name):
    tokenizer = load(make(), tokenizer_class=name)
    assert [tokenizer.encode(text) for text in TEXTS] == [plain_ids(make(), x) for x in TEXTS]
    assert tokenizer.decode(tokenizer.encode("a b\nc")) == "a b\nc"


def test_settings_for_training_do_not_touch_a_prompt(load):
    spec = byte_level()
    spec["model"]["dropout"] = 1.0
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 0}
    assert load(spec).encode("a b c") == plain_ids(byte_level(), "a b c")


@pytest.mark.parametrize(
    ("around", "config", "before", "after"),
    [
        ("$A", {}, [], []),
        ("$A", {"add_bos_token": True}, [BOS], []),
        ("<s> $A", {}, [BOS], []),
        ("<s> $A", {"add_bos_token": True}, [BOS], []),
        ("<s> $A", {"add_bos_token": False}, [], []),
        ("<s> $A", {"add_eos_token": True}, [BOS], [EOS]),
        ("<s> $A </s>", {"add_eos_token": False}, [BOS], []),
    ],
)
def test_a_text_gets_one_bos_at_most(load, around, config, before, after):
    tokenizer, go = load(byte_fallback(around), **config), plain_ids(byte_fallback("$A"), "go")
    assert tokenizer.encode("go") == before + go + after
    assert tokenizer.encode("<s> go</s>") == [BOS, *go, EOS]


@pytest.mark.parametrize(
    ("config", "eos"),
    [
        ({}, (EOS,)),
        ({"eos_token": None, "bytes_a_token": 4}, ()),
        ({"eos_token": "<|im_end|>"}, (END,)),
        ({"eot_token": "<|im_end|>"}, (EOS, END)),
        ({"extra_special_tokens": {"eot_token": "<|im_end|>"}}, (EOS, END)),
        ({"chat_template": CHATML}, (EOS, END)),
        ({"chat_template": [{"name": "default", "template": CHATML}]}, (EOS, END)),
        ({"chat_template": "{{ raise_exception('never') }}"}, (EOS,)),
    ],
)
def test_it_tells_what_ends_a_turn(load, config, eos):
    assert load(**config).eos == eos


def test_special_tokens_may_be_named_in_the_older_file_or_left_to_the_class(tmp_path):
    write(tmp_path, tokenizer=byte_level(), tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    assert js.load_tokenizer(tmp_path).eos == (EOS,)
    write(tmp_path, special_tokens_map={"eos_token": "<|im_end|>"})
    assert js.load_tokenizer(tmp_path).eos == (END,)


def test_added_tokens_keep_their_ids_across_a_gap(load):
    spec = byte_level()
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 265, "content": "<far>"})
    tokenizer = load(spec, added_tokens_decoder={"267": {"content": "café au lait"}})
    assert tokenizer.encode("<far>café au lait") == [265, 267]
    assert tokenizer.decode([263, 265, 267, 269]) == "café au lait"
    assert (tokenizer.vocab_size, tokenizer.unknown_ids(270)) == (268, [263, 264, 266, 268, 269])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"added_tokens_decoder": {"7": {"content": "<new>"}}}, "adds '<new>' with the id 7, but"),
        ({"eos_token": "<gone>"}, "eos_token '<gone>', which its vocabulary lacks"),
        ({"add_bos_token": True, "bos_token": None}, "needs the bos_token"),
    ],
)
def test_files_that_disagree_give_a_warning(load, config, message):
    with pytest.warns(UserWarning, match=message):
        assert load(**config).vocab_size == 263


def test_a_token_renamed_in_only_half_of_the_file_gives_a_warning(load):
    spec = byte_level()
    spec["added_tokens"][END]["content"] = "<new>"
    with pytest.warns(UserWarning, match=f"adds '<new>' with the id {END}, but"):
        load(spec)


@pytest.mark.parametrize(
    "options", [LLAMA, {"model_type": "unigram"}, LLAMA | {"add_dummy_prefix": False}]
)
def test_a_sentencepiece_model_alone_gives_its_own_ids(tmp_path, options):
    from sentencepiece import SentencePieceProcessor

    model = sentencepiece_model(user_defined_symbols=["\n\n"], **options)
    (tmp_path / "tokenizer.model").write_bytes(model)
    ours, theirs = js.load_tokenizer(tmp_path), SentencePieceProcessor(model_proto=model)
    for text in [*TEXTS, "o", "the others go to town"]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert (ours.eos, ours.vocab_size) == ((EOS,), theirs.vocab_size())
    assert pickle.loads(pickle.dumps(ours)).encode("go") == ours.encode("go")


@pytest.mark.parametrize(("legacy", "text"), [(True, "go go  go"), (False, "gogo go")])
def test_sentencepiece_spaces_text_after_a_special_token_only_if_legacy(tmp_path, legacy, text):
    write(tmp_path, tokenizer_config={"legacy": legacy}, added_tokens={"<x>": 400})
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**LLAMA))
    tokenizer = js.load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode("go</s>go</s> go")) == text
    assert tokenizer.encode("<x></s>") == [BOS, 400, EOS]


@pytest.mark.parametrize(("model_type", "digits"), [("gpt2", 1), ("qwen2", 2)])
def test_a_vocabulary_and_its_merges_are_cut_into_words_as_the_model_does(
    tmp_path, model_type, digits
):
    write(tmp_path, vocab=byte_level()["model"]["vocab"], config={"model_type": model_type})
    (tmp_path / "merges.txt").write_bytes("#version: 0.2\r\nĠ b\r\n1 2\r\n".encode())
    tokenizer = js.load_tokenizer(tmp_path)
    assert tokenizer.encode("a b\nc") == plain_ids(byte_level(), "a b\nc")
    assert (len(tokenizer.encode("12")), tokenizer.vocab_size) == (digits, 263)


def test_every_file_may_have_a_byte_order_mark(tmp_path):
    write(tmp_path, tokenizer=byte_level(), tokenizer_config=NAMES, config={"model_type": "llama"})
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}")
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert js.load_tokenizer(tmp_path).encode_chat([{"role": "user", "content": ""}]) == [BOS]


def test_an_empty_template_file_gives_a_warning(load, tmp_path):
    (tmp_path / "chat_template.jinja").touch()
    with pytest.warns(UserWarning, match="chat_template.jinja is empty"):
        assert not load().has_chat_template


def test_the_hub_is_asked_for_no_file_that_transformers_would_not_cache(load, monkeypatch):
    asked = []
    monkeypatch.setattr(
        CheckpointSource, "fetch", lambda self, names: asked.extend(names) or self.folder
    )
    assert load().vocab_size == 263
    assert "additional_chat_templates/tool_use.jinja" in asked
    for absent in ("trainer_state.json", "vocab.json", "merges.txt", "tokenizer.model"):
        assert not any(fnmatch.fnmatch(absent, pattern) for pattern in asked)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("tokenizer.json", "{}", 'must have a "model"'),
        pytest.param("tokenizer.json", "[" * 10**5, "nested too deeply", id="deep"),
        pytest.param("tokenizer_config.json", '{"a":' * 10**5, "nested too", id="deep config"),
        ("tokenizer_config.json", '{"add_bos_token": "false"}', "add_bos_token must be a bool"),
        ("tokenizer_config.json", '{"eos_token": 2}', "eos_token must give a token as text"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, file, text, message):
    (write(tmp_path, tokenizer=byte_level()) / file).write_text(text)
    with pytest.raises(ValueError, match=f"cannot load the tokenizer of .*{message}"):
        js.load_tokenizer(tmp_path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama"), tokenizer=byte_fallback())


@pytest.fixture(scope="module", params=["ours", "theirs"])
def decoder(request, llama):
    """Ours, and a user's own object, in which one bad byte spoils all the bytes around it."""
    from tokenizers import Tokenizer

    if request.param == "ours":
        return js.load_tokenizer(llama)
    return Tokenizer.from_file(str(llama / "tokenizer.json"))


def streamed(tokenizer, tokens, prompt=()):
    text = js.TextStream(tokenizer, prompt=prompt)
    return "".join(map(text.push, tokens)) + text.flush()


@pytest.mark.parametrize("prompt", ["go 🦩", "🦩" * 9 + "\n", "go</s>", "go\ufffd", "go "])
def test_text_goes_on_from_any_prompt(decoder, prompt):
    ids, spec = plain_ids(byte_fallback(), prompt), byte_fallback("$A")
    assert streamed(decoder, plain_ids(spec, "ok"), ids) == " ok"
    assert streamed(decoder, plain_ids(spec, "🦩")[1:], ids) == "🦩"


def test_a_cut_character_spoils_no_other(decoder, llama):
    cut = plain_ids(byte_fallback("$A"), "🦩🦩")[1:7]
    assert js.load_tokenizer(llama).decode(cut) == "🦩\ufffd"
    assert streamed(decoder, cut) in ("🦩\ufffd", "🦩\ufffd\ufffd")
    ok = plain_ids(byte_fallback("$A"), "ok")
    assert streamed(decoder, cut + ok) in ("🦩\ufffd ok", "🦩\ufffd\ufffd ok")


def test_any_ids_stream_to_the_text_that_they_decode_to(llama):
    tokenizer = js.load_tokenizer(llama)
    ids = st.lists(st.sampled_from([*tokenizer.encode("go 🦩€ ok\n</s>"), 999]), max_size=30)

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(ids, ids)
    def check(prompt, tokens):
        prompt = [*prompt, *tokenizer.encode("ok")]
        text = tokenizer.decode(prompt) + streamed(tokenizer, tokens, prompt)
        assert text == tokenizer.decode(prompt + tokens)
        assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)

    check()


PARTS = [{"type": "text", "text": "hi"}, {"type": "text", "text": " there"}]
EACH_PART = "{% for p in m.content %}({{ p.text or p.type }}){% endfor %}"


@dataclasses.dataclass
class Message:
    role: str
    content: str


@pytest.mark.parametrize(
    ("body", "message", "text"),
    [
        ("{{ m.content }}", {"content": PARTS}, "hi there"),
        ("{{ m.content }}", {"content": ["hi", " there"]}, "hi there"),
        ("{{ m.content }}", {"content": []}, ""),
        ("{{ '>' + m.content }}", {"content": PARTS}, ">hi there"),
        ("this {{ m.content if m.content is string }}", {"content": PARTS[:1]}, "this hi"),
        (EACH_PART, {"content": [*PARTS, {"type": "image"}]}, "(hi)( there)(image)"),
        ("{{ m.content }}{{ m.tool_calls[0] }}", {"tool_calls": ["f"]}, "f"),
        ("{{ m.content }}{{ m.tool_calls[0] }}", {"content": None, "tool_calls": ["f"]}, "f"),
        ("{{ m.content | tojson }}", {"role": "tool", "content": ["a", 1]}, '["a", 1]'),
        ("{{ m.value }}{{ tools[0].name }}", {"value": "hi"}, "hif"),
        ("{{ m.content }}", Message("user", "hi"), "hi"),
    ],
)
def test_messages_of_every_form_are_rendered(load, body, message, text):
    tokenizer = load(chat_template="{% for m in messages %}" + body + "{% endfor %}")
    tools = [{"name": "f"}] if "tools" in body else None
    assert tokenizer.decode(tokenizer.encode_chat([message], tools=tools)) == text


def test_what_a_template_cannot_show_is_not_lost_in_silence(load):
    tokenizer = load(chat_template=CHATML)
    with pytest.raises(ValueError, match="chat template failed on these messages: No robots"):
        tokenizer.encode_chat([{"role": "robot", "content": "hi"}])
    with pytest.raises(ValueError, match=r'takes only parts with "text"; got .*image'):
        tokenizer.encode_chat([{"role": "user", "content": [*PARTS, {"type": "image"}]}])
    with pytest.warns(UserWarning, match=r'messages\[0\] has no "content"'):
        tokenizer.encode_chat([{"role": "user", "text": "hi"}])


def test_a_stop_string_is_found_when_its_ids_are_not_the_encoders():
    tokenizer = js.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    generated = [*tokenizer.encode("\n") * 2, *tokenizer.encode("More")]
    assert tokenizer.encode("\n\n") != generated[:2]
    text = js.TextStream(tokenizer, "\n\n")
    assert [text.push(token) for token in generated] == ["\n", "\n", ""]
