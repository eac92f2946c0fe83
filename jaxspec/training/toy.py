"""Trains the toy pair: `python -m jaxspec.training.toy OUTPUT`."""

import argparse
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from jaxspec.core.checks import static_int
from jaxspec.models.config import TransformerConfig
from jaxspec.models.progress import progress_bar
from jaxspec.models.saving import check_replaceable, save_model
from jaxspec.models.transformer import Transformer
from jaxspec.training.corpus import python_corpus

TARGET = TransformerConfig(
    vocab_size=256,
    context_length=512,
    width=192,
    num_layers=6,
    num_heads=6,
    num_kv_heads=2,
    mlp_width=448,
    qk_norm=True,
)
# Two layers are the fewest that can copy from earlier in the text.
DRAFT = replace(TARGET, width=64, num_layers=2, num_heads=2, num_kv_heads=1, mlp_width=256)
STEPS = 1500
BATCH_SIZE = 32
_STEPS_A_CALL = 50
_HELD_OUT_BATCHES = 8
_NAMES = ("target", "draft")

_Pair = tuple[Transformer, Transformer]


@dataclass(frozen=True)
class ToyReport:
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


def train_toy_pair(
    output: str | os.PathLike[str],
    steps: Any = STEPS,
    seed: Any = 0,
    *,
    batch_size: Any = BATCH_SIZE,
    progress: bool | None = None,
) -> ToyReport:
    """Trains a byte-level target on Python's manual and library, and distils a draft from it.

    Args:
        output: A folder. The models go to its `target` and `draft`, in float16.
        steps: The number of updates. The default is meant for a GPU.
        seed: Decides the first weights and the order of the text.
        batch_size: The number of 512-byte passages an update.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
    """
    steps = static_int("steps", steps, 1, 2**31 - 1)
    batch_size = static_int("batch_size", batch_size, 1)
    seed = static_int("seed", seed, 0, 2**32 - 1)
    folders = [Path(output).expanduser() / name for name in _NAMES]
    for folder in folders:  # A bad path should fail before the training, not after it.
        check_replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)

    corpus = python_corpus()
    weights_key, text_key = jax.random.split(jax.random.key(seed, impl="rbg"))
    pair, state = _init(weights_key, steps)
    text = jnp.asarray(corpus.train)
    with progress_bar(progress)(desc="Training", total=steps, unit="step") as bar:
        for start in range(0, steps, _STEPS_A_CALL):
            stop = min(start + _STEPS_A_CALL, steps)
            pair, state, loss = _train(pair, state, text, text_key, start, stop, steps, batch_size)
            if not np.isfinite(loss):
                raise FloatingPointError(f"training diverged by step {stop}; try another seed")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(stop - start)

    for model, folder in zip(pair, folders, strict=True):
        save_model(model, folder, dtype="float16")
    last = len(corpus.held_out) - TARGET.context_length - 1
    starts = np.linspace(0, last, _HELD_OUT_BATCHES * batch_size, dtype=np.int32)
    figures = [_evaluate(pair, corpus.held_out, part) for part in starts.reshape(-1, batch_size)]
    return ToyReport(*np.mean(figures, axis=0).tolist())


def _optimizer(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(3e-4, 2e-3, steps // 20, steps, 4e-5)
    matrices = partial(jax.tree.map, lambda weight: weight.ndim == 2)
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


@partial(jax.jit, static_argnames="steps")
def _init(key: Array, steps: int) -> tuple[_Pair, Any]:
    rngs = nnx.Rngs(key)
    pair: Any = Transformer(TARGET, rngs=rngs), Transformer(DRAFT, rngs=rngs)
    return pair, _optimizer(steps).init(pair)


@partial(jax.jit, static_argnames=("steps", "batch_size"), donate_argnames=("pair", "state"))
def _train(
    pair: _Pair,
    state: Any,
    text: Array,
    key: Array,
    start: Any,
    stop: Any,
    steps: int,
    batch_size: int,
) -> tuple[_Pair, Any, Array]:
    """Runs the updates from `start` to `stop`. The draft learns from the target as it trains."""

    def objective(pair: Any, starts: Array) -> tuple[Array, Array]:
        target, draft, following = _predict(pair, text, starts)
        loss = _cross_entropy(target, following)
        return loss + _cross_entropy(draft, jax.lax.stop_gradient(jnp.exp(target))), loss

    def update(step: Array, carry: Any) -> Any:
        pair, state, _ = carry
        limit = len(text) - TARGET.context_length
        starts = jax.random.randint(jax.random.fold_in(key, step), (batch_size,), 0, limit)
        gradients, loss = jax.grad(objective, has_aux=True)(pair, starts)
        updates, state = _optimizer(steps).update(gradients, state, pair)
        return optax.apply_updates(pair, updates), state, loss

    return jax.lax.fori_loop(start, stop, update, (pair, state, jnp.float32(0)))


@jax.jit
def _evaluate(pair: _Pair, text: Array, starts: Array) -> Array:
    """The fields of a `ToyReport`, on one batch."""
    target, draft, following = _predict(pair, text, starts)
    overlap = jnp.exp(jnp.minimum(target, draft)).sum(axis=-1)
    agree = target.argmax(axis=-1) == draft.argmax(axis=-1)
    losses = [_cross_entropy(logprobs, following) for logprobs in (target, draft)]
    return jnp.stack([*losses, overlap.mean(), agree.mean()])


def _predict(pair: Any, text: Array, starts: Array) -> tuple[Array, Array, Array]:
    """Both models' log-probs on the passages at `starts`, and the bytes that follow, one-hot."""
    passages = text[starts[:, None] + jnp.arange(TARGET.context_length + 1)].astype(jnp.int32)
    target, draft = (jax.nn.log_softmax(model(passages[:, :-1])) for model in pair)
    return target, draft, jax.nn.one_hot(passages[:, 1:], TARGET.vocab_size)


def _cross_entropy(logprobs: Array, wanted: Array) -> Array:
    return -(wanted * logprobs).sum(axis=-1).mean()


def _main() -> None:
    parser = argparse.ArgumentParser(description="Train the byte-level toy target and draft.")
    parser.add_argument("output", help="the folder to write target/ and draft/ in")
    parser.add_argument("--steps", type=int, default=STEPS, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    try:
        print(train_toy_pair(**vars(parser.parse_args())))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    _main()
