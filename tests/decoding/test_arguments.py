"""Bad input is refused at once, by an error that names it."""

import jax
import numpy as np
import pytest

import jaxspec as js
from tests.tables import random_model

pytestmark = pytest.mark.quick

MODEL = random_model(0, context_length=40)
IDS = np.ones((2, 3), np.int32)
GOOD = {"key": jax.random.key(0), "model": MODEL, "prompts": [[1, 2], [3]], "max_new_tokens": 4}


class NotAPytree:
    init = advance = apply = None


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must come from jax.random.key"),
        (
            {"key": np.zeros((3, 2), np.uint32)},
            ValueError,
            r"key must be one key .* got shape \(3,\)",
        ),
        ({"model": "gpt2"}, TypeError, "model must be a Model; got str"),
        ({"prompts": "Hello"}, TypeError, "prompts must be a list of lists .* got str"),
        ({"prompts": ["Hello"]}, TypeError, r"prompts\[0\] is text, which a tokenizer must encode"),
        ({"prompts": [1, 2]}, TypeError, r"list of lists .* prompts\[0\] is 1"),
        ({"prompts": IDS[0]}, TypeError, r"prompts must be .* got shape \(3,\)"),
        ({"prompts": []}, ValueError, "prompts must hold from 1 to 16777216 prompts; got 0"),
        ({"prompts": [[1], []]}, ValueError, r"prompts\[1\] is empty"),
        ({"prompts": [[1.5]]}, TypeError, r"prompts\[0\] must hold integers"),
        ({"prompts": [[1], [1, 5]]}, ValueError, r"ids from 0 to 4; got 5 at index \[1, 1\]"),
        ({"prompts": [[-1]]}, ValueError, "ids from 0 to 4; got -1"),
        ({"prompts": [[2**32 + 1]]}, ValueError, "within the range of int32"),
        ({"prompts": (IDS, [3, 0])}, ValueError, "prompt lengths must be from 1 to 3; got 0"),
        ({"prompts": (IDS, [3])}, ValueError, r"prompt lengths must have shape \(2,\)"),
        ({"prompts": [range(2**24 + 1)]}, ValueError, "from 1 to 16777216 tokens; got 16777217"),
        ({"prompts": [[1], [1] * 37]}, ValueError, r"context of 40 tokens; got 37 \+ 4 in row 1"),
        ({"prompt_capacity": 1}, ValueError, "prompt_capacity must be from 2 to"),
        ({"params": {"top_k": 2}}, TypeError, "params must be a SamplingParams"),
        (
            {"params": js.SamplingParams([1, 1, 1])},
            ValueError,
            r"temperature must .* got shape \(3,\)",
        ),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be from 0 to 16777216; got -1"),
        ({"max_new_tokens": 10**9}, ValueError, "max_new_tokens must be from 0 to 16777216"),
        ({"max_new_tokens": 2.5}, TypeError, "max_new_tokens must hold integers; got 2.5"),
        ({"max_new_tokens": [1, 2, 3]}, ValueError, r"max_new_tokens must .* got shape \(3,\)"),
        ({"capacity": 3}, ValueError, "max_new_tokens must be at most capacity=3; got 4"),
        ({"drafter": MODEL}, TypeError, r"got a model. Pass ModelDrafter\(model\)"),
        (
            {"drafter": "ngram"},
            TypeError,
            "drafter must be a Drafter; got str, which lacks max_depth",
        ),
        (
            {"verifier": "fast"},
            ValueError,
            "verifier must be a function or one of 'auto', .*'fast'",
        ),
        ({"backend": "cuda"}, ValueError, "backend must be 'auto', 'xla' or 'pallas'; got 'cuda'"),
        ({"processors": js.MinLength(2)}, TypeError, "processors must be a list; got MinLength"),
        ({"processors": [len]}, TypeError, r"processors\[0\] must be a Processor"),
        ({"processors": [NotAPytree()]}, TypeError, r"processors\[0\] must be a pytree"),
        (
            {"processors": [js.BadWords([[5]])]},
            ValueError,
            "words must hold ids from 0 to 4; got 5",
        ),
        (
            {"processors": [js.LogitBias({5: 1})]},
            ValueError,
            "bias must hold ids from 0 to 4; got 5",
        ),
        ({"processors": [js.LogitBias([0.0])]}, ValueError, "one value a token, 5; got 1"),
        (
            {"processors": [js.TopPDecay(1, 0, 5)]},
            ValueError,
            "reset_token must hold ids from 0 to 4",
        ),
        ({"processors": [js.MinLength([1] * 3)]}, ValueError, r"min_new_tokens must .* \(3,\)"),
        ({"stop": ["\n"]}, TypeError, "stop must be a Stop or None; got list"),
        ({"stop": js.Stop(5)}, ValueError, "stop.eos must hold ids from 0 to 4; got 5"),
        ({"stop": js.Stop([[1]] * 3)}, ValueError, "eos must be one list .* a row, 2; got 3"),
        ({"num_samples": 0}, ValueError, "num_samples must be from 1 to 16777216; got 0"),
        ({"num_samples": 2**24}, ValueError, "num_samples must be from 1 to 8388608; got 16777216"),
        ({"top_logprobs": 6}, ValueError, "top_logprobs must be from 0 to 5; got 6"),
        ({"prefill_chunk_size": 0}, ValueError, "prefill_chunk_size must be from 1 to"),
        ({"temperature": 1}, TypeError, r"^generate.* 'temperature'; pass SamplingParams"),
        ({"stop_strings": "."}, TypeError, "stream and generate_many take it"),
        ({"logprobs": 5}, TypeError, "logprobs must be True or False; got 5. .* top_logprobs=N"),
        ({"entropy": "no"}, TypeError, "entropy must be True or False; got 'no'"),
    ],
)
def test_generate(changes, error, message):
    with pytest.raises(error, match=message):
        js.generate(**GOOD | changes)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: js.Stop(words=[7, 8]), TypeError, "words must be a list of words, each a list"),
        (lambda: js.Stop(words=["end"]), TypeError, "words must be a list of words, each a list"),
        (lambda: js.Stop(words=[[7], 8]), TypeError, "words must be nested evenly; got 8"),
        (lambda: js.Stop(words=[[7], []]), ValueError, "got an empty word"),
        (lambda: js.Stop(words=[[1] * 1025]), ValueError, "at most 1024 tokens a word; got 1025"),
        (lambda: js.Stop(eos=range(2**16 + 1)), ValueError, "at most 65536 entries a row"),
        (lambda: js.Stop(eos=-2), ValueError, "eos must be token ids, which are not negative"),
        (lambda: js.Stop(eos="</s>"), TypeError, "eos must hold integers"),
        (lambda: js.ModelDrafter(MODEL, 0), ValueError, "length must be from 1 to 256; got 0"),
        (lambda: js.ModelDrafter("gpt2"), TypeError, "model must be a Model; got str"),
        (
            lambda: js.Sequences.start([[1]], 2).cumulative_logprobs,
            ValueError,
            "needs logprobs=True",
        ),
        (lambda: jax.jit(js.Sequences.start)(IDS, 2), ValueError, "capacity must be given when"),
    ],
)
def test_constructors(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"prompts": "Hello"}, TypeError, "prompts must be an iterable of id lists or Requests"),
        ({"batch_size": 0}, ValueError, "batch_size must be from 1 to"),
        ({"on_invalid": "skip"}, ValueError, "on_invalid must be 'raise' or 'flag'; got 'skip'"),
        ({"max_new_tokens": [1, 2, 3]}, ValueError, "max_new_tokens must .* a prompt, 2; got 3"),
        ({"max_new_tokens": -1, "on_invalid": "flag"}, ValueError, "max_new_tokens must be from 0"),
        ({"stop": js.Stop(5), "on_invalid": "flag"}, ValueError, "stop.eos must hold ids"),
        ({"stop_strings": "x", "on_invalid": "flag"}, ValueError, "tokenizer must be given"),
        ({"prefill_chunk_size": 0}, ValueError, "prefill_chunk_size must be from 1 to"),
        ({"processors": [js.MinLength([1, 2])], "on_invalid": "flag"}, ValueError, "s Request"),
        ({"prefill_chunk_size": 1.5}, TypeError, "prefill_chunk_size must be a Python integer"),
        ({"temperature": 1}, TypeError, "^generate_many.* keyword argument 'temperature'"),
    ],
)
def test_generate_many(changes, error, message):
    with pytest.raises(error, match=message):
        next(js.generate_many(**GOOD | changes))


@pytest.mark.parametrize(
    "prompts", [[[1, 1, 1], [1]], ([1, 1, 1], (1,)), [IDS[0], IDS[0, :1]], (IDS, [3, 1])]
)
def test_every_form_of_prompts_means_the_same(prompts):
    padded = js.Sequences.start(prompts, 4).prompts
    assert padded.tolist() == [[1] * 3 + [-1] * 13, [1] + [-1] * 15]


@pytest.mark.parametrize("advance", [js.step, js.decode])
@pytest.mark.parametrize(
    "other", [{"drafter": js.ModelDrafter(MODEL, 2)}, {"processors": [js.Penalties(1.1)]}]
)
def test_a_state_refuses_parts_of_another_kind(advance, other):
    parts = {"drafter": js.NgramDrafter(2), "processors": [js.BadWords([[1]])]}
    with pytest.raises(ValueError, match=r"init was given, \['NgramDrafter', 'BadWords'\]; got"):
        advance(js.init(**GOOD, **parts), MODEL, **parts | other)
