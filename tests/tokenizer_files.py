"""Tiny tokenizers of each kind, as a checkpoint would hold them. They need the `hf` extra."""

import io
import json

import jaxspec as js

CHATML = (
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
UNK, BOS, EOS, START, END = range(5)
_MERGES = [("▁", "g"), ("▁g", "o"), ("▁", "o"), ("▁o", "k"), ("O", "s"), ("▁", "Os")]


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def byte_level():
    """A `tokenizer.json` like GPT-2's, which adds nothing around a text."""
    import tokenizers as t

    alphabet = sorted(t.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*SPECIAL, *alphabet, "Ġb", "12"]
    model = t.models.BPE({x: i for i, x in enumerate(tokens)}, [("Ġ", "b"), ("1", "2")])
    tokenizer = t.Tokenizer(model)
    tokenizer.pre_tokenizer = t.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = t.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return json.loads(tokenizer.to_str())


def byte_fallback(around="<s> $A"):
    """A `tokenizer.json` like Llama 2's."""
    import tokenizers as t

    tokens = [*SPECIAL, *(f"<0x{n:02X}>" for n in range(256)), *"▁gokOs", *map("".join, _MERGES)]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = t.Tokenizer(t.models.BPE(ids, _MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = t.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = t.decoders.Replace("▁", " "), t.decoders.ByteFallback(), t.decoders.Fuse()
    tokenizer.decoder = t.decoders.Sequence([*steps, t.decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = t.processors.TemplateProcessing(
        single=around, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return json.loads(tokenizer.to_str())


def sentencepiece_model(**options):
    """The bytes of a `tokenizer.model`."""
    import sentencepiece

    model, lines = io.BytesIO(), ["go to Oslo, ok", "the others go on to the old town"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=300,
        hard_vocab_limit=False,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


_CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "llama3": '<|end_header_id|>\n\n{"name": "{{ f.name }}", "parameters": {{ f.arguments }}}',
    "mistral": "[TOOL_CALLS] [{{ f | tojson }}]",
    "mistral_args": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "qwen3_xml": "<tool_call>\n<function={{ f.name }}>",
    "gemma4": "<|tool_call>call:{{ f.name }}",
    "gpt_oss": " to=functions.{{ f.name }}<|channel|>",
}
CALL_TEMPLATES = {
    name: CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{% endfor %}",
    )
    for name, call in _CALLS.items()
}
"""Chat templates that print a call as each family does."""
MARKERS = ["</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[/THINK]", "<tool_call|>"]
MARKERS += ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|call|>"]


def with_template(folder, template, make=byte_level, **config):
    """A tokenizer in which the `MARKERS` are special tokens, from id 300 on."""
    added = {300 + i: {"content": text, "special": True} for i, text in enumerate(MARKERS)}
    config |= {"chat_template": template, "added_tokens_decoder": added}
    return js.load_tokenizer(write(folder, tokenizer=make(), tokenizer_config=config))
