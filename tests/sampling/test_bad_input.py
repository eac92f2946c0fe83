import jax
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick

KEY, LOGITS = jax.random.key(0), np.zeros((2, 5), np.float32)
KEYS = jax.random.split(KEY, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.SamplingParams(-1), ValueError, "temperature must be finite and >= 0; got -1"),
        (lambda: js.SamplingParams(np.nan), ValueError, "temperature .* got nan"),
        (lambda: js.SamplingParams(top_p=[1, 1.5]), ValueError, r"top_p .* 1.5 at index \[1\]"),
        (lambda: js.SamplingParams(min_p=-0.1), ValueError, "min_p must be from 0 to 1"),
        (lambda: js.SamplingParams(top_k=2.5), TypeError, "top_k must hold integers; got 2.5"),
        (lambda: js.SamplingParams(top_k=2**40), ValueError, "top_k .* int32"),
        (lambda: js.SamplingParams("hot"), TypeError, "temperature must hold real numbers"),
        (lambda: js.sample(0, LOGITS), TypeError, "key must come from jax.random.key"),
        (lambda: js.sample(jax.random.split(KEY, 3), LOGITS), ValueError, r"key .* got shape \(3,"),
        (lambda: js.sample(KEYS, np.zeros((2, 3, 5))), ValueError, "need a position each"),
        (lambda: js.sample(KEY, LOGITS.astype(int)), TypeError, "logits must be float32.*int32"),
        (lambda: js.sample(KEY, LOGITS[:, :0]), ValueError, "V >= 1"),
        (lambda: js.sample(KEY, LOGITS, {"top_k": 1}), TypeError, "params must be a Sampling"),
        (lambda: js.sample(KEY, LOGITS, js.SamplingParams([1] * 3)), ValueError, "temperature"),
        (lambda: js.sample(KEY, LOGITS, vocab_size=6), ValueError, "vocab_size .* 1 to 5; got 6"),
        (lambda: js.sample(KEY, LOGITS, position=0.5), TypeError, "position must hold integers"),
        (lambda: js.sample(KEY, LOGITS, position=-1), ValueError, "position must be at least 0"),
        (lambda: js.sample(KEY, LOGITS, active=[1, 0]), TypeError, "active must hold booleans"),
        (lambda: js.sample(KEY, LOGITS, backend="cuda"), ValueError, "backend must be .*'cuda'"),
        (lambda: js.sorted_candidates(LOGITS, limit=0), ValueError, "limit must be at least 1"),
        (lambda: js.keep_tokens(LOGITS, [5]), ValueError, "tokens must be ids below 5"),
        (lambda: js.token_logprobs(LOGITS, [1]), ValueError, r"tokens must have shape \(2,\)"),
        (lambda: js.softmax(LOGITS, [0.0] * 4), ValueError, "bias must have a shape"),
        (lambda: js.softmax(LOGITS, finished=[True, False]), ValueError, "eos must be given"),
    ],
)
def test_the_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
