"""Trains a byte-level target from scratch, and distils a draft from it as it learns."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer
from jaxspec.training.corpus import Corpus
from jaxspec.training.optimizer import clipped_adamw

_STEPS_A_CALL = 50
_HELD_OUT_BATCHES = 8

Pair = tuple[Transformer, Transformer]


@dataclass(frozen=True)
class Recipe:
    """What to train, and how.

    Attributes:
        batch_size: Passages an update, each as long as the target's context.
        dtype: That of the forward and backward passes. The weights are kept in float32.
    """

    target: TransformerConfig
    draft: TransformerConfig
    steps: int
    batch_size: int
    learning_rate: float
    dtype: str = "float32"

    def optimizer(self) -> optax.GradientTransformation:
        peak, steps = self.learning_rate, self.steps
        schedule = optax.warmup_cosine_decay_schedule(
            0.15 * peak, peak, steps // 20, steps, 0.02 * peak
        )
        return clipped_adamw(schedule, weight_decay=0.1)


@dataclass(frozen=True)
class PairReport:
    """How the pair does on held-out text.

    Attributes:
        target_loss: The target's cross-entropy, in nats a byte.
        draft_loss: The draft's.
        acceptance: The chance that a draft is accepted at temperature 1.
        greedy_acceptance: How often the two agree on the likeliest byte.
    """

    target_loss: float
    draft_loss: float
    acceptance: float
    greedy_acceptance: float

    def __str__(self) -> str:
        return (
            f"Held-out loss in nats a byte: target {self.target_loss:.3f}, "
            f"draft {self.draft_loss:.3f}. Acceptance: {self.acceptance:.1%} sampled, "
            f"{self.greedy_acceptance:.1%} greedy."
        )


def train_pair(
    recipe: Recipe, corpus: Corpus, seed: int = 0, progress: bool | None = None
) -> tuple[Pair, PairReport]:
    """The target and the draft, in the recipe's dtype."""
    weights_key, text_key = jax.random.split(jax.random.key(seed, impl="rbg"))
    pair, state = _init(weights_key, recipe)
    text = jnp.asarray(corpus.train)
    with progress_bar(progress)(desc="Training", total=recipe.steps, unit="step") as bar:
        for start in range(0, recipe.steps, _STEPS_A_CALL):
            stop = min(start + _STEPS_A_CALL, recipe.steps)
            pair, state, loss = _train(pair, state, text, text_key, start, stop, recipe)
            if not np.isfinite(loss):
                raise FloatingPointError(f"training diverged by step {stop}; try another seed")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(stop - start)

    pair = _cast(pair, recipe.dtype)
    last = len(corpus.held_out) - recipe.target.context_length - 1
    starts = np.linspace(0, last, _HELD_OUT_BATCHES * recipe.batch_size, dtype=np.int32)
    batches = starts.reshape(-1, recipe.batch_size)
    figures = [_evaluate(pair, corpus.held_out, batch) for batch in batches]
    return pair, PairReport(*np.mean(figures, axis=0).tolist())


@partial(jit, static_argnames="recipe")
def _init(key: Array, recipe: Recipe) -> tuple[Pair, optax.OptState]:
    rngs = nnx.Rngs(key)
    pair: PyTree = Transformer(recipe.target, rngs=rngs), Transformer(recipe.draft, rngs=rngs)
    return pair, recipe.optimizer().init(pair)


@partial(jit, static_argnames="recipe", donate_argnames=("pair", "state"))
def _train(
    pair: Pair,
    state: optax.OptState,
    text: Array,
    key: Array,
    start: int,
    stop: int,
    recipe: Recipe,
) -> tuple[Pair, optax.OptState, Array]:
    """Runs the updates from `start` to `stop`."""

    def objective(pair: PyTree, starts: Array) -> tuple[Array, Array]:
        target, draft, following = _predict(_cast(pair, recipe.dtype), text, starts)
        loss = _cross_entropy(target, following)
        return loss + _cross_entropy(draft, jax.lax.stop_gradient(jnp.exp(target))), loss

    def update(step: Array, carry: PyTree) -> PyTree:
        pair, state, _ = carry
        limit = len(text) - recipe.target.context_length
        starts = jax.random.randint(jax.random.fold_in(key, step), (recipe.batch_size,), 0, limit)
        gradients, loss = jax.grad(objective, has_aux=True)(pair, starts)
        updates, state = recipe.optimizer().update(gradients, state, pair)
        return optax.apply_updates(pair, updates), state, loss

    return jax.lax.fori_loop(start, stop, update, (pair, state, jnp.float32(0)))


@jit
def _evaluate(pair: Pair, text: AnyArray, starts: AnyArray) -> Array:
    """The fields of a `PairReport`, on one batch."""
    target, draft, following = _predict(pair, text, starts)
    overlap = jnp.exp(jnp.minimum(target, draft)).sum(axis=-1)
    agree = target.argmax(axis=-1) == draft.argmax(axis=-1)
    losses = [_cross_entropy(logprobs, following) for logprobs in (target, draft)]
    return jnp.stack([*losses, overlap.mean(), agree.mean()])


def _predict(pair: Pair, text: AnyArray, starts: AnyArray) -> tuple[Array, Array, Array]:
    """Both models' log-probs on the passages at `starts`, and the bytes that follow, one-hot."""
    config = pair[0].config
    passages = text[starts[:, None] + jnp.arange(config.context_length + 1)].astype(jnp.int32)
    target, draft = (jax.nn.log_softmax(model(passages[:, :-1])) for model in pair)
    return target, draft, jax.nn.one_hot(passages[:, 1:], config.vocab_size)


def _cross_entropy(logprobs: Array, wanted: Array) -> Array:
    return -(wanted * logprobs).sum(axis=-1).mean()


def _cast(pair: Pair, dtype: str) -> Pair:
    return jax.tree.map(lambda weight: weight.astype(dtype), pair)
