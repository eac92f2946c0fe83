"""Finds the likeliest continuations by beam search, and checks their scores by a full pass."""

import jax
import numpy as np

import jaxspec as js

PROMPT, LENGTH = list(b"raise "), 24


def main() -> None:
    model, _ = js.toy_pair()
    beams = js.beam_search(model, [PROMPT], num_beams=4, max_new_tokens=LENGTH)
    found, scores = np.array(beams.to_lists()[0]), np.asarray(beams.scores[0])
    for tokens, score in zip(found.tolist(), scores, strict=True):
        print(f"{score:.3f}  {bytes(PROMPT + tokens)!r}")

    texts = np.array([PROMPT + tokens for tokens in found.tolist()])
    logits = jax.jit(lambda model: model(texts))(model)[:, len(PROMPT) - 1 : -1]
    # With the default length_penalty of 1, a score is the mean log-prob of the new tokens.
    logprobs = np.asarray(js.token_logprobs(logits, found).raw_logprobs)
    np.testing.assert_allclose(scores, logprobs.mean(axis=1), atol=1e-4)
    assert (np.diff(scores) <= 0).all()
    assert len(np.unique(found, axis=0)) == 4


if __name__ == "__main__":
    main()
