"""A whole speculative loop from the public steps, for any two functions from tokens to logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import jaxspec as js

DRAFTS = 4
Carry = tuple[js.Sequences, jax.Array]
Forward = Callable[[jax.Array], jax.Array]


@jax.jit
def speculate(
    key: jax.Array, target: Forward, draft: Forward, start: js.Sequences, params: js.SamplingParams
) -> Carry:
    """The finished sequences, and how many rounds they took. There is no cache, for brevity."""
    rows = jnp.arange(len(start.tokens))

    def one_round(carry: Carry) -> Carry:
        sequences, rounds = carry
        text = jnp.pad(sequences.history(pad=0), ((0, 0), (0, DRAFTS)))
        last = sequences.total_lengths - 1  # Each row has its own length.

        def add_draft(text: jax.Array, depth: jax.Array) -> tuple[jax.Array, js.PyTree]:
            logits = draft(text)[rows, last + depth]
            # A position of its own for every draft of every round, so that no noise is reused.
            tokens = js.sample(key, logits, params, position=rounds * DRAFTS + depth).tokens
            return text.at[rows, last + depth + 1].set(tokens), (tokens, logits)

        text, (drafts, draft_logits) = jax.lax.scan(add_draft, text, jnp.arange(DRAFTS))
        # One pass of the target scores every draft, and what follows the last.
        logits = target(text)[rows[:, None], last[:, None] + jnp.arange(DRAFTS + 1)]
        verdict = js.accept_drafts(
            key, logits, drafts.T, draft_logits.swapaxes(0, 1), params, position=sequences.lengths
        )
        return js.forward_tokens(sequences, verdict), rounds + 1

    return jax.lax.while_loop(
        lambda carry: carry[0].running.any(), one_round, (start, jnp.array(0))
    )


def main() -> None:
    target, draft = js.toy_pair()
    start = js.Sequences.start([list(b"The statement"), list(b"import ")], max_new_tokens=32)
    for temperature in (0.8, 0.0):
        params = js.SamplingParams(temperature)
        out, rounds = speculate(jax.random.key(0), target, draft, start, params)
        print(f"temperature {temperature}, {rounds} rounds:", *map(bytes, out.to_lists()))
        if temperature == 0:  # Each token is the target's own best, in far fewer passes.
            assert (out.align(target(out.history(pad=0))).argmax(axis=-1) == out.tokens).all()
            assert rounds < 24


if __name__ == "__main__":
    main()
