"""How far a student's drafts are from the target's distributions: the loss, and the report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.models.drafting.heads import NUM_RANKS
from jaxspec.training.config import TrainingReport
from jaxspec.training.trainer import TrainingBatch

# A deep draft is accepted only if those before it were, so each depth weighs less than the last.
_DEPTH_DISCOUNT = 0.8
_SHARE_OF_CROSS_ENTROPY = 0.1  # In DSpark's loss. The rest is the L1 distance.


class Prediction(NamedTuple):
    """A student's drafts of one depth, at `N` positions in each row, over the `U` ids it knows."""

    target_probs: Float[Array, "B N U"]
    logprobs: Float[Array, "B N U"]
    mask: Bool[Array, "B N"]
    confidence: Float[Array, "B N"] | None = None  # The logit of the chance to be accepted.


Reduce = Callable[[Prediction], PyTree]
"""Makes something small of a prediction, so that the logits of all depths need not be kept."""


@dataclass(frozen=True)
class Distillation:
    """The objective of fitting a student's drafts to a frozen target.

    Attributes:
        predict: `predict(student, target, batch, depth, reduce)` lists the `reduce` of each depth's
            `Prediction`.
        depth: The number of drafts in a row.
        weight_decay: AdamW's.
        is_sampled: Whether the drafter samples its drafts. Heads take their best guesses.
    """

    predict: Callable[[PyTree, Model, TrainingBatch, int, Reduce], list[PyTree]]
    depth: int
    weight_decay: float
    is_sampled: bool = True

    def loss(self, student: PyTree, target: Model, batch: TrainingBatch) -> Array:
        by_depth = jnp.stack(self.predict(student, target, batch, self.depth, _loss))
        return jnp.average(by_depth, weights=_DEPTH_DISCOUNT ** jnp.arange(len(by_depth)))

    def report(
        self, student: PyTree, target: Model, held_out: Iterable[TrainingBatch], train_tokens: int
    ) -> TrainingReport:
        """The student's figures on the masked-in positions of the batches `held_out`."""
        sums = [jax.device_get(_sums(self, student, target, batch)) for batch in held_out]
        *totals, counts = (np.asarray(np.sum(each, axis=0)) for each in zip(*sums, strict=True))
        accuracy, sampled, divergence = ((each.T / np.maximum(counts, 1)).T for each in totals)
        return TrainingReport(accuracy, sampled, divergence, train_tokens, int(counts[0]))


def _loss(prediction: Prediction) -> Array:
    """Cross-entropy or, with a confidence head, DSpark's loss."""
    target_probs, logprobs, mask, confidence = prediction
    losses = -(target_probs * logprobs).sum(axis=-1)
    if confidence is not None:
        distance = jnp.abs(target_probs - jnp.exp(logprobs)).sum(axis=-1)
        acceptance = jax.lax.stop_gradient(1 - distance / 2)
        losses = _SHARE_OF_CROSS_ENTROPY * losses + (1 - _SHARE_OF_CROSS_ENTROPY) * distance
        losses += optax.sigmoid_binary_cross_entropy(confidence, acceptance)
    return losses.sum(where=mask) / jnp.maximum(mask.sum(), 1)


@jit_on_mesh(static_argnames="objective")
def _sums(
    objective: Distillation, student: PyTree, target: Model, batch: TrainingBatch
) -> list[Array]:
    """For each depth, the sums of a report's three figures, and the number of drafts."""

    def sums(prediction: Prediction) -> list[Array]:
        probs, logprobs, mask, _ = prediction
        _, best = jax.lax.top_k(logprobs, min(NUM_RANKS, logprobs.shape[-1]))
        hits = (best == probs.argmax(axis=-1, keepdims=True)) & mask[..., None]
        if objective.is_sampled:
            accepted = jnp.minimum(probs, jnp.exp(logprobs)).sum(axis=-1)
        else:
            accepted = jnp.take_along_axis(probs, best[..., :1], axis=-1)[..., 0]
        divergence = (jax.scipy.special.xlogy(probs, probs) - probs * logprobs).sum(axis=-1)
        by_rank = jnp.pad(hits.sum(axis=(0, 1)), (0, NUM_RANKS - best.shape[-1]))
        return [by_rank, accepted.sum(where=mask), divergence.sum(where=mask), mask.sum()]

    by_depth = objective.predict(student, target, batch, objective.depth, sums)
    return [jnp.stack(each) for each in zip(*by_depth, strict=True)]
