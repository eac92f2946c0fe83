"""The loop that fits any student's distributions to a frozen target's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxspec.core.progress import progress_bar
from jaxspec.models.heads import NUM_RANKS
from jaxspec.training.config import TrainingConfig
from jaxspec.training.optimizer import clipped_adamw
from jaxspec.training.passages import Passages
from jaxspec.training.report import TrainingReport

# A deep draft counts only if those before it were right.
_DEPTH_DISCOUNT = 0.8
# Heads need no context, so short windows from many passages make a more varied batch.
_HEAD_WINDOW = 16
_STEPS_A_CHECK = 10
_WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Task:
    """What a student predicts.

    Attributes:
        predict: `(student, target, passages, lookahead) -> logits [P, T - lookahead, depth, V]`.
        lookahead: For heads, their depth: they guess the target's next `lookahead` distributions.
            For a draft model 0: it guesses the present one.
    """

    predict: Callable[..., Array]
    lookahead: int


def fit(
    student: Any, target: Any, task: Task, passages: Passages, config: TrainingConfig, progress: Any
) -> Any:
    """`student` after `config.steps` updates."""
    count, length = passages.tokens.shape
    window = min(length, _HEAD_WINDOW + task.lookahead) if task.lookahead else length
    batch_size = max(1, config.batch_tokens // (window - task.lookahead))
    random, state = np.random.default_rng(config.seed), _initial_state(student)
    with progress_bar(progress)(desc="Training", total=config.steps, unit="step") as bar:
        for step, rate in enumerate(_learning_rates(config), 1):
            rows = random.integers(count, size=batch_size)
            starts = random.integers(length - window + 1, size=batch_size)
            batch = passages.windows(rows, starts, window)
            student, state, loss = _update(student, state, target, batch, np.float32(rate), task)
            if step % _STEPS_A_CHECK == 0 or step == config.steps:
                if not np.isfinite(loss):
                    raise ValueError(
                        f"the loss is {loss} by step {step}: learning_rate "
                        f"({config.learning_rate}) is too high, or the target's hidden states "
                        "are not finite"
                    )
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
    return student


def evaluate(
    student: Any, target: Any, task: Task, held_out: Passages, train_tokens: int
) -> TrainingReport:
    """The student's figures on every position of `held_out`."""
    figures = [
        _measure(student, target, Passages(tokens[None], hidden[None]), task)
        for tokens, hidden in zip(*held_out, strict=True)
    ]
    accuracy, sampled, divergence = (np.mean(each, axis=0) for each in zip(*figures, strict=True))
    measured = held_out.tokens[:, task.lookahead :].size
    return TrainingReport(accuracy, sampled, divergence, train_tokens, measured)


def _learning_rates(config: TrainingConfig) -> np.ndarray:
    """Each step's. They are data, so that a longer run or another rate does not recompile."""
    warmup = config.steps // 20
    rising = np.arange(1, warmup + 1) / (warmup + 1)
    falling = 0.51 + 0.49 * np.cos(np.linspace(0, np.pi, config.steps - warmup))
    return config.learning_rate * np.concatenate([rising, falling])


@jax.jit
def _initial_state(student: Any) -> Any:
    return clipped_adamw(0.0, _WEIGHT_DECAY).init(student)


@partial(jax.jit, static_argnames="task", donate_argnames="state")
def _update(
    student: Any, state: Any, target: Any, batch: Passages, rate: Any, task: Task
) -> tuple[Any, Any, Array]:
    wanted = _wanted(target, batch, task)
    weights = _DEPTH_DISCOUNT ** jnp.arange(wanted.shape[2])

    def cross_entropy(student: Any) -> Array:
        by_depth = -(wanted * _guessed(student, target, batch, task)).sum(axis=-1).mean(axis=(0, 1))
        return jnp.average(by_depth, weights=weights)

    loss, gradients = jax.value_and_grad(cross_entropy)(student)
    updates, state = clipped_adamw(rate, _WEIGHT_DECAY).update(gradients, state, student)
    return optax.apply_updates(student, updates), state, loss


@partial(jax.jit, static_argnames="task")
def _measure(student: Any, target: Any, batch: Passages, task: Task) -> tuple[Array, ...]:
    """The arrays of a `TrainingReport`, on one batch."""
    wanted, guessed = _wanted(target, batch, task), _guessed(student, target, batch, task)
    _, best = jax.lax.top_k(guessed, min(NUM_RANKS, target.vocab_size))
    hits = best == wanted.argmax(axis=-1, keepdims=True)
    hits = jnp.pad(hits, [(0, 0)] * 3 + [(0, NUM_RANKS - best.shape[-1])])
    if task.lookahead:
        sampled = jnp.take_along_axis(wanted, best[..., :1], axis=-1)[..., 0]
    else:
        sampled = jnp.minimum(wanted, jnp.exp(guessed)).sum(axis=-1)
    divergence = (jax.scipy.special.xlogy(wanted, wanted) - wanted * guessed).sum(axis=-1)
    return tuple(figure.mean(axis=(0, 1)) for figure in (hits, sampled, divergence))


def _wanted(target: Any, batch: Passages, task: Task) -> Array:
    """The target's probabilities, lined up with the student's guesses."""
    probs = jax.nn.softmax(_real_columns(target.head(batch.hidden), target))
    length = probs.shape[1] - task.lookahead
    offsets = range(1, task.lookahead + 1) or [0]
    return jnp.stack([probs[:, offset : offset + length] for offset in offsets], axis=2)


def _guessed(student: Any, target: Any, batch: Passages, task: Task) -> Array:
    """The student's log-probs."""
    logits = task.predict(student, target, batch, task.lookahead)
    return jax.nn.log_softmax(_real_columns(logits, target))


def _real_columns(logits: Array, target: Any) -> Array:
    return logits[..., : target.vocab_size].astype(jnp.float32)
