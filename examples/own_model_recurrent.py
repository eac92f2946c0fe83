"""Wraps an LSTM of Flax, whose state is its whole cache."""

import jax
import jax.numpy as jnp
from flax import nnx

import jaxspec as js
from jaxspec.testing import check_model

VOCAB, WIDTH = 32, 16
State = tuple[jax.Array, jax.Array]


# The model, as it was written with no thought of jaxspec.


class LanguageModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.cell = nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        zeros = jnp.zeros((len(tokens), WIDTH))
        _, outputs = jax.lax.scan(self.cell, (zeros, zeros), self.embed(tokens.T))
        return self.embed.attend(outputs.swapaxes(0, 1))


# The adapter: one token of one sequence.


def step(lstm: LanguageModel, token: jax.Array, state: State) -> tuple[jax.Array, State]:
    state, output = lstm.cell(state, lstm.embed(token))
    return lstm.embed.attend(output), state


def main() -> None:
    lstm = LanguageModel(nnx.Rngs(0))
    model = js.RecurrentModel(step, VOCAB, lstm, initial_state=(jnp.zeros(WIDTH),) * 2)
    errors = check_model(model, reference=lstm)
    print(f"{len(errors)} checks passed; the largest error is {max(errors.values()):.1e}")
    out = js.generate(
        jax.random.key(1), model, [[1, 2, 1, 2], [4]], max_new_tokens=8, drafter=js.NgramDrafter()
    )
    print(out.to_lists())


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        main()
