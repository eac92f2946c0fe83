"""The harness gives the same results with our model as with its own `hf`."""

import json

import numpy as np
import pytest

import jaxspec as js
from tests.checkpoints.families import random_model

pytestmark = pytest.mark.hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small dog"], "label": 0},
    {"question": "One, two, three,", "choices": ["nine", "four"], "label": 1},
    {"question": "The colour of grass is", "choices": ["purple", "green"], "label": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[label]}}",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": " {{choices[label]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
    },
}


@pytest.fixture(scope="module")
def ours():
    from jaxspec.integrations.lm_eval import JaxspecLM

    return JaxspecLM


@pytest.fixture(scope="module")
def theirs(torch):
    from lm_eval.models.huggingface import HFLM

    return lambda name, **options: HFLM(str(name), device="cpu", dtype="float32", **options)


@pytest.fixture
def tasks(tmp_path):
    """A folder of tasks. JSON is YAML too."""
    (tmp_path / "docs.jsonl").write_text("\n".join(map(json.dumps, DOCS)))
    files = {"data_files": {"test": str(tmp_path / "docs.jsonl")}, "cache_dir": str(tmp_path)}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    return tmp_path


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, torch, transformers):
    """A random byte-level model with 16 learned positions, which the texts below exceed."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("gpt2")
    sizes = {"vocab_size": 256, "max_position_embeddings": 16, "num_hidden_layers": 1}
    absent = {"num_key_value_heads": None, "intermediate_size": None}
    random_model(torch, transformers, "gpt2", **sizes, **absent).save_pretrained(source)
    js.export_model(js.load_model(source), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="~")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_the_scores_of_a_hub_model(ours, theirs, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    options = {"tasks": [*TASKS], "task_manager": manager, "bootstrap_iters": 0}
    got = simple_evaluate("jaxspec", f"pretrained={SMOLLM}", batch_size=4, **options)
    wanted = simple_evaluate(theirs(SMOLLM, batch_size=4), **options)
    for task in TASKS:
        metrics = {key: x for key, x in wanted["results"][task].items() if not isinstance(x, str)}
        assert {key: got["results"][task][key] for key in metrics} == pytest.approx(metrics, 1e-4)
        mine, others = ([x["resps"] for x in each["samples"][task]] for each in (got, wanted))
        if task == "write":
            assert mine == others
        else:
            np.testing.assert_allclose(mine, others, atol=1e-3)
    assert got["results"]["choose"]["acc,none"] == pytest.approx(2 / 3)
    assert got["results"]["write"]["exact_match,none"] > 0


def test_texts_past_the_context_are_cut_as_hf_cuts_them(ours, theirs, gpt2):
    mine, other, long = ours(gpt2, batch_size="2"), theirs(gpt2), "a text of over sixteen bytes"
    pairs = requests((long, " and more"), ("", "bare"), ("a", "sixteen bytes ok"), ("gap ", "here"))
    np.testing.assert_allclose(mine.loglikelihood(pairs), other.loglikelihood(pairs), atol=1e-4)
    texts = requests((long * 2,), ("short",))
    wanted = other.loglikelihood_rolling(texts)
    np.testing.assert_allclose(mine.loglikelihood_rolling(texts), wanted, atol=1e-4)
    prompts = requests(
        (long, {"until": ["T"], "max_gen_toks": 6}),
        ("a", {"max_gen_toks": 6, "repetition_penalty": 5.0}),
    )
    assert mine.generate_until(prompts) == other.generate_until(prompts)
    chat = [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "It is"}]
    for is_new_turn in (True, False):
        wanted = other.apply_chat_template(chat, is_new_turn)
        assert mine.apply_chat_template(chat, is_new_turn) == wanted


def test_a_loaded_model_samples_anew_for_each_repeat(ours, gpt2):
    model, prompts = js.load_model(gpt2), requests(("a", {"temperature": 1, "max_gen_toks": 6})) * 2
    first, again = (ours(model, gpt2, seed=1) for _ in range(2))
    texts = first.generate_until(prompts)
    assert texts == again.generate_until(prompts)
    assert len({*texts, *first.generate_until(prompts)}) == 4


def test_refusals(ours, gpt2):
    model = js.load_model(gpt2)
    with pytest.raises(ValueError, match="a loaded model needs a tokenizer"):
        ours(model)
    with pytest.raises(ValueError, match="max_length must be"):
        ours(model, gpt2, max_length=17)
    with pytest.raises(ValueError, match="device must be"):
        ours(model, gpt2, device="cuda:1")
    with pytest.raises(ValueError, match=r"gen_kwargs must be among .* got num_beams"):
        ours(model, gpt2).generate_until(requests(("a", {"max_gen_toks": 2, "num_beams": 2})))
    with pytest.raises(ValueError, match="a continuation's length must be"):
        ours(model, gpt2).loglikelihood(requests(("a", "b" * 17)))
