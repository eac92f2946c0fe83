"""Four samplers from the literature, each as a plain function of the logits and the history.

A function sees one position of each row, so speculation runs it at every draft with that draft's
own history. The text is the same with drafts as without.
"""

import jax
import jax.numpy as jnp

import jaxspec as js

PROMPTS = [list(b"The value of "), list(b"If the object ")]


def typical(logits: jax.Array, history: js.Sequences, mass: float = 0.8) -> jax.Array:
    """Locally typical sampling: keeps the tokens whose surprise is nearest to the entropy."""
    probs = jax.nn.softmax(logits)
    entropy = jax.scipy.special.entr(probs).sum(axis=-1, keepdims=True)
    distance = jnp.abs(-jax.nn.log_softmax(logits) - entropy)
    order = jnp.argsort(distance)
    reached = jnp.take_along_axis(probs, order, axis=-1).cumsum(axis=-1) >= mass
    limit = jnp.where(reached, jnp.sort(distance), jnp.inf).min(axis=-1, keepdims=True)
    return jnp.where(distance <= limit, logits, -jnp.inf)


def top_n_sigma(logits: jax.Array, history: js.Sequences, n: float = 1.0) -> jax.Array:
    """Keeps the tokens within `n` standard deviations of the best logit."""
    sigma = logits.std(axis=-1, keepdims=True, where=jnp.isfinite(logits))
    return jnp.where(logits >= logits.max(axis=-1, keepdims=True) - n * sigma, logits, -jnp.inf)


def green_list(previous: jax.Array, vocab_size: int) -> jax.Array:
    """A random quarter of the vocabulary, which a secret and the previous token decide."""
    key = jax.random.fold_in(jax.random.key(7), previous)
    return jax.random.bernoulli(key, 0.25, (vocab_size,))


def watermark(logits: jax.Array, history: js.Sequences, strength: float = 3.0) -> jax.Array:
    """Favours the green list, so that whoever has the secret can count its tokens in a text."""
    green = jax.vmap(green_list, (0, None))(history.last(1)[:, 0], logits.shape[-1])
    return logits + strength * green


def guidance(
    model: js.Transformer, logits: jax.Array, history: js.Sequences, scale: float = 1.5
) -> jax.Array:
    """Classifier-free guidance: moves away from what the model says without the prompt.

    It keeps no cache, so it reads the whole output again for each token.
    """
    last = jnp.take_along_axis(history.prompts, history.prompt_lengths[:, None] - 1, axis=1)
    unprompted = model(jnp.concatenate([last, jnp.maximum(history.tokens, 0)], axis=1))
    base = jax.nn.log_softmax(unprompted[jnp.arange(len(logits)), history.lengths])
    return base + scale * (jax.nn.log_softmax(logits) - base)


def main() -> None:
    _, model = js.toy_pair()  # The smaller one compiles sooner.
    functions = {
        "typical": typical,
        "top-n-sigma": top_n_sigma,
        "watermark": watermark,
        "guidance": jax.tree_util.Partial(guidance, model),  # So the weights are traced.
    }
    for name, function in functions.items():
        plain, drafted = (
            js.generate(
                jax.random.key(0),
                model,
                PROMPTS,
                max_new_tokens=32,
                processors=[function],
                drafter=drafter,
            )
            for drafter in (None, js.NgramDrafter(2))
        )
        assert plain.to_lists() == drafted.to_lists()
        print(f"{name:12} {bytes(PROMPTS[0] + plain.to_lists()[0])!r}")


if __name__ == "__main__":
    main()
