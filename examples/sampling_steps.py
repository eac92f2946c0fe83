"""Samples a batch whose rows have different settings, under one `jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js

LOGITS = jnp.log(jnp.array([[0.5, 0.3, 0.15, 0.05]] * 3))
# A greedy row, a top-k row and a top-p row.
PARAMS = js.SamplingParams(temperature=[0.0, 1.0, 1.0], top_k=[0, 2, 0], top_p=[1.0, 1.0, 0.9])


@jax.jit
def frequencies(key: jax.Array, logits: jax.Array, params: js.SamplingParams) -> jax.Array:
    # Logits may have any leading shape. Each copy of a row gets its own key, and the row's params.
    drawn = js.sample(key, jnp.repeat(logits[:, None], 20_000, axis=1), params)
    return jax.nn.one_hot(drawn.tokens, logits.shape[-1]).mean(axis=1)


def main() -> None:
    exact = js.probs(LOGITS, PARAMS)
    seen = frequencies(jax.random.key(0), LOGITS, PARAMS)
    with np.printoptions(precision=3, suppress=True):
        print("Masked logits:", js.mask_logits(LOGITS, PARAMS), sep="\n")
        print("Probabilities:", exact, "Frequencies:", seen, sep="\n")

    by_hand = [[1, 0, 0, 0], [5 / 8, 3 / 8, 0, 0], [10 / 19, 6 / 19, 3 / 19, 0]]
    np.testing.assert_allclose(exact, by_hand, atol=1e-6)
    np.testing.assert_allclose(seen, exact, atol=0.02)
    assert (seen[exact == 0] == 0).all(), "a dropped token was drawn"


if __name__ == "__main__":
    main()
