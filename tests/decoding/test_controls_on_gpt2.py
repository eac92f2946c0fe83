"""Greedy output under each control, plain and with a draft, against transformers on GPT-2."""

import jax
import pytest

import jaxspec as js

pytestmark = pytest.mark.hub

TARGET, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
PROMPT = "The cat sat on the mat. The cat sat on"
PERIOD, THE, MAT, CAT, BOX = 13, 262, 2603, 3797, 7624
NEW_TOKENS = 10
# In transformers' words. Each is one row of one batch here.
SETTINGS = [
    {},
    {"repetition_penalty": 1.5},
    {"bad_words_ids": [[THE, MAT], [CAT]]},
    {"no_repeat_ngram_size": 3},
    {"eos_token_id": [PERIOD]},
    {"eos_token_id": [PERIOD], "min_new_tokens": 6},
    {"repetition_penalty": 1.2, "bad_words_ids": [[BOX]], "no_repeat_ngram_size": 2},
]


def column(name, default):
    return [settings.get(name, default) for settings in SETTINGS]


@pytest.fixture(scope="module")
def prompt():
    return js.load_tokenizer(TARGET).encode(PROMPT)


@pytest.fixture(scope="module")
def expected(prompt):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    outputs = [
        model.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, **settings
        )
        for settings in SETTINGS
    ]
    tokens = [output[0, len(prompt) :].tolist() for output in outputs]
    assert len(set(map(tuple, tokens))) == len(SETTINGS), "each control must change the output"
    return tokens


@pytest.mark.parametrize("with_draft", [False, True])
def test_greedy_output_under_each_control(prompt, expected, with_draft):
    model = js.load_model(TARGET)
    out = js.generate(
        jax.random.key(0),
        model,
        [prompt] * len(SETTINGS),
        js.SamplingParams(temperature=0),
        max_new_tokens=NEW_TOKENS,
        drafter=js.ModelDrafter(js.load_model(DRAFT), length=3) if with_draft else None,
        processors=[
            js.Penalties(column("repetition_penalty", 1.0)),
            js.BadWords(column("bad_words_ids", [])),
            js.NoRepeatNgram(column("no_repeat_ngram_size", 0)),
            js.MinLength(column("min_new_tokens", 0)),
        ],
        stop=js.Stop(column("eos_token_id", model.eos)),
    )
    assert out.to_lists(include_eos=True) == expected
    assert (out.stats.accepted_by_depth.sum() > 0) == with_draft
