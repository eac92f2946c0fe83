"""A pure step that moves EAGLE-3, DFlash or DSpark towards its target."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxspec.checkpoints.weights import named_weights
from jaxspec.core.checks import require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.keys import key_words
from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import FloatLike, KeyLike, PyTree
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.drafters.loading import trainable_network
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.ops.backend import backend_scope
from jaxspec.training.fit import DEPTH_DISCOUNT
from jaxspec.training.guesses import Guess, Lesson, Text, anchored, teach, unrolled
from jaxspec.training.optimizer import clipped_adamw

T = TypeVar("T")

_SHARE_OF_CROSS_ENTROPY = 0.1  # In DSpark's loss. The rest is the distance that rejects a draft.
_WEIGHT_DECAY = 0.01


@pytree
@dataclass(frozen=True)
class Learner:
    """A drafter in training, for `update_drafter`.

    Attributes:
        drafter: As it now is, in its first dtype. Pass it to `generate`, which does not recompile.
        weights: Float32 copies of those that learn, by name. A borrowed or copied embedding does
            not, and neither does a block network's head.
        optimizer: AdamW's state.
    """

    drafter: EagleDrafter | BlockDrafter
    weights: dict[str, Array] = field(repr=False)
    optimizer: PyTree = field(repr=False)

    @staticmethod
    def start(drafter: EagleDrafter | BlockDrafter) -> "Learner":
        """For EAGLE-3, DFlash or DSpark, whether loaded or trained here."""
        trainable_network(drafter)
        return _started(drafter)


def update_drafter(
    key: KeyLike,
    learner: Learner,
    target: Model,
    rollouts: Sequences,
    *,
    learning_rate: FloatLike | Array = 1e-4,
) -> tuple[Learner, Float[Array, ""]]:
    """A step of AdamW towards the target's distributions at the tokens it drew, and the loss.

    It is pure. The target runs once over the rollouts, and its logits for them all are held at
    once. Rollouts that are split over a mesh split the work.

    Args:
        key: Chooses where a block drafter practises.
        learner: From `Learner.start`, or from the last update.
        target: With its present weights.
        rollouts: A `Generation`, of any turns.
        learning_rate: A scalar. A new value does not recompile.
    """
    if not isinstance(learner, Learner):
        raise TypeError(f"learner must be a Learner.start(drafter); got {type(learner).__name__}")
    check_protocol("target", target, Model)
    if not isinstance(rollouts, Sequences):
        raise TypeError(f"rollouts must be a Generation; got {type(rollouts).__name__}")
    rate, words = setting("learning_rate", learning_rate, float), key_words(key)
    require("learning_rate", rate, lambda rate: rate >= 0, "at least 0")
    if jnp.ndim(rate) or words.ndim != 1:
        raise ValueError(
            f"key and learning_rate must be one of each; got shapes {words.shape[:-1]} and "
            f"{jnp.shape(rate)}"
        )
    return learn(words, learner, target, drawn_text(rollouts, target.context_length), rate)


@jit_on_mesh(["learner"])
def learn(
    words: Array, learner: Learner, target: Model, text: Text, rate: float | Array
) -> tuple[Learner, Array]:
    """`update_drafter`, on any text."""
    lesson = lesson_for(learner.drafter, target, text)

    def loss(weights: dict[str, Array]) -> Array:
        drafter = with_weights(learner.drafter, weights)
        by_depth = jnp.stack(practise(words, drafter, target, lesson, _loss))
        return jnp.average(by_depth, weights=DEPTH_DISCOUNT ** jnp.arange(len(by_depth)))

    value, gradients = jax.value_and_grad(loss)(learner.weights)
    adamw = clipped_adamw(rate, _WEIGHT_DECAY)
    updates, state = adamw.update(gradients, learner.optimizer, learner.weights)
    weights: PyTree = optax.apply_updates(learner.weights, updates)
    return Learner(with_weights(learner.drafter, weights), weights, state), value


def lesson_for(drafter: EagleDrafter | BlockDrafter, target: Model, text: Text) -> Lesson:
    drafter.network.check(target)
    return teach(target, drafter.network, text)


def practise(
    words: Array,
    drafter: EagleDrafter | BlockDrafter,
    target: Model,
    lesson: Lesson,
    score: Callable[[Guess], T],
) -> list[T]:
    """The `score` of each depth."""
    with backend_scope("xla"):  # The attention kernel would walk each position's path in turn.
        if isinstance(drafter, BlockDrafter):
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            return anchored(key, drafter.network, target, lesson, score)
        assert isinstance(drafter.network, EagleNetwork)
        return unrolled(drafter.network, target, lesson, drafter.length, score)


def _loss(guess: Guess) -> Array:
    losses = -(guess.wanted * guess.logprobs).sum(axis=-1)
    if guess.confidence is not None:
        distance = jnp.abs(guess.wanted - jnp.exp(guess.logprobs)).sum(axis=-1)
        acceptance = jax.lax.stop_gradient(1 - distance / 2)
        losses = _SHARE_OF_CROSS_ENTROPY * losses + (1 - _SHARE_OF_CROSS_ENTROPY) * distance
        losses += optax.sigmoid_binary_cross_entropy(guess.confidence, acceptance)
    return losses.sum(where=guess.counts) / jnp.maximum(guess.counts.sum(), 1)


@jit_on_mesh(["drafter"])
def _started(drafter: EagleDrafter | BlockDrafter) -> Learner:
    frozen = ("vocabulary.embedding", "vocabulary.columns", "context.")
    frozen += ("vocabulary.head",) if isinstance(drafter, BlockDrafter) else ()
    named = named_weights(drafter.network).items()
    weights = {name: jnp.float32(each) for name, each in named if not name.startswith(frozen)}
    state = clipped_adamw(0.0, _WEIGHT_DECAY).init(weights)
    return Learner(with_weights(drafter, weights), weights, state)


def with_weights(
    drafter: EagleDrafter | BlockDrafter, weights: dict[str, Array]
) -> EagleDrafter | BlockDrafter:
    named = named_weights(drafter.network).items()
    leaves = [weights[name].astype(old.dtype) if name in weights else old for name, old in named]
    network = jax.tree.unflatten(jax.tree.structure(drafter.network), leaves)
    if isinstance(network, BlockNetwork):
        network.copy_context()
    return replace(drafter, network=network)


@standard_promotion
def drawn_text(rollouts: Sequences, context_length: int | None) -> Text:
    tokens = rollouts.history(pad=0)[:, :context_length]
    following = jnp.arange(tokens.shape[1]) + 1 - rollouts.prompt_lengths[:, None]
    is_new = (following >= 0) & (following < rollouts.tokens.shape[1])
    return Text(tokens, is_new & gather(rollouts.mask, following))
