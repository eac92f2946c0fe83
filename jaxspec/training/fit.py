"""The loop that fits any student's distributions to a frozen target's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from tqdm import tqdm

from jaxspec.core.jax_utils.modes import jit, standard_promotion
from jaxspec.core.model import Model
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import PyTree
from jaxspec.models.drafting.heads import NUM_RANKS
from jaxspec.training.config import TrainingConfig
from jaxspec.training.optimizer import clipped_adamw
from jaxspec.training.passages import Passages
from jaxspec.training.report import TrainingReport

# A deep draft counts only if those before it were right.
DEPTH_DISCOUNT = 0.8
# Heads need no context, so short windows from many passages make a more varied batch.
_HEAD_WINDOW = 16
_STEPS_A_CHECK = 10
_WEIGHT_DECAY = 0.05

Student = TypeVar("Student")


@dataclass(frozen=True)
class Task:
    """What a student predicts.

    Attributes:
        predict: From the student, the target, the two fields of `Passages` and `lookahead`, the
            logits `[P, T - lookahead, depth, V]`.
        lookahead: For heads, their depth: they guess the target's next `lookahead` distributions.
            For a draft model 0: it guesses the present one.
    """

    predict: Callable[..., Array]
    lookahead: int


@standard_promotion
def fit(
    student: Student,
    target: Model,
    task: Task,
    passages: Passages,
    config: TrainingConfig,
    progress: bool | None,
) -> Student:
    """`student` after `config.steps` updates."""
    count, length = passages.tokens.shape
    window = min(length, _HEAD_WINDOW + task.lookahead) if task.lookahead else length
    batch_size = max(1, config.batch_tokens // (window - task.lookahead))
    random, state = np.random.default_rng(config.seed), _initial_state(student)
    schedule = rate_schedule(config)
    with progress_bar(progress)(desc="Training", total=config.steps, unit="step") as bar:
        for step in range(1, config.steps + 1):
            rows = random.integers(count, size=batch_size)
            starts = random.integers(length - window + 1, size=batch_size)
            batch = passages.windows(rows, starts, window)
            rate = jnp.asarray(schedule(step - 1), jnp.float32)
            student, state, loss = _update(student, state, target, batch, rate, task)
            check_loss(loss, step, config, bar)
            bar.update()
    return student


def check_loss(loss: Array, step: int, config: TrainingConfig, bar: tqdm) -> None:
    """Every few steps, since it waits for the device: shows the loss, or raises if that is lost."""
    if step % _STEPS_A_CHECK and step != config.steps:
        return
    if not np.isfinite(loss):
        raise ValueError(
            f"the loss is {loss} by step {step}: learning_rate ({config.learning_rate}) is too "
            "high, or the target's hidden states are not finite"
        )
    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)


def evaluate(
    student: PyTree, target: Model, task: Task, held_out: Passages, train_tokens: int
) -> TrainingReport:
    """The student's figures on every position of `held_out`."""
    figures = [
        _measure(student, target, Passages(tokens[None], hidden[None]), task)
        for tokens, hidden in zip(*held_out, strict=True)
    ]
    accuracy, sampled, divergence = (np.mean(each, axis=0) for each in zip(*figures, strict=True))
    measured = held_out.tokens[:, task.lookahead :].size
    return TrainingReport(accuracy, sampled, divergence, train_tokens, measured)


def rate_schedule(config: TrainingConfig) -> optax.Schedule:
    """It runs outside `_update`, so that a longer run or another rate does not recompile."""
    peak, warmup = config.learning_rate, config.steps // 20
    last = max(config.steps - 1, 1)
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, last, 0.02 * peak)


@jit
def _initial_state(student: PyTree) -> optax.OptState:
    return clipped_adamw(0.0, _WEIGHT_DECAY).init(student)


@partial(jit, static_argnames="task", donate_argnames="state")
def _update(
    student: PyTree,
    state: optax.OptState,
    target: Model,
    batch: Passages,
    rate: Array,
    task: Task,
) -> tuple[PyTree, optax.OptState, Array]:
    wanted = _wanted(target, batch, task)
    weights = DEPTH_DISCOUNT ** jnp.arange(wanted.shape[2])

    def cross_entropy(student: PyTree) -> Array:
        by_depth = -(wanted * _guessed(student, target, batch, task)).sum(axis=-1).mean(axis=(0, 1))
        return jnp.average(by_depth, weights=weights)

    loss, gradients = jax.value_and_grad(cross_entropy)(student)
    updates, state = clipped_adamw(rate, _WEIGHT_DECAY).update(gradients, state, student)
    return optax.apply_updates(student, updates), state, loss


@partial(jit, static_argnames="task")
def _measure(student: PyTree, target: Model, batch: Passages, task: Task) -> tuple[Array, ...]:
    """The arrays of a `TrainingReport`, on one batch."""
    wanted, guessed = _wanted(target, batch, task), _guessed(student, target, batch, task)
    return tuple(each.mean(axis=(0, 1)) for each in figures(wanted, guessed, not task.lookahead))


def figures(wanted: Array, guessed: Array, is_sampled: bool) -> tuple[Array, ...]:
    """A `TrainingReport`'s for each draft, from the target's probabilities and its log-probs."""
    _, best = jax.lax.top_k(guessed, min(NUM_RANKS, guessed.shape[-1]))
    hits = best == wanted.argmax(axis=-1, keepdims=True)
    hits = jnp.pad(hits, [(0, 0)] * (hits.ndim - 1) + [(0, NUM_RANKS - best.shape[-1])])
    if is_sampled:
        sampled = jnp.minimum(wanted, jnp.exp(guessed)).sum(axis=-1)
    else:
        sampled = jnp.take_along_axis(wanted, best[..., :1], axis=-1)[..., 0]
    divergence = (jax.scipy.special.xlogy(wanted, wanted) - wanted * guessed).sum(axis=-1)
    return hits, sampled, divergence


def _wanted(target: Model, batch: Passages, task: Task) -> Array:
    """The target's probabilities, lined up with the student's guesses."""
    probs = jax.nn.softmax(_real_columns(target.head(jnp.asarray(batch.hidden)), target))
    length = probs.shape[1] - task.lookahead
    offsets = range(1, task.lookahead + 1) or [0]
    return jnp.stack([probs[:, offset : offset + length] for offset in offsets], axis=2)


def _guessed(student: PyTree, target: Model, batch: Passages, task: Task) -> Array:
    """The student's log-probs."""
    logits = task.predict(student, target, *batch, task.lookahead)
    return jax.nn.log_softmax(_real_columns(logits, target))


def _real_columns(logits: Array, target: Model) -> Array:
    return logits[..., : target.vocab_size].astype(jnp.float32)
