"""How EAGLE-3, DFlash and DSpark draft along a known text, and a pure step that trains them."""

import functools
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.checks import require, setting
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.keys import key_words
from jaxspec.core.model import Block, Model, causal_block
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import AnyArray, FloatLike, KeyLike, PyTree
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.models.caches.kv_cache import PendingKV
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import EMBEDDING, DraftNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.whole_pass import real_logits, whole_pass
from jaxspec.ops.backend import backend_scope
from jaxspec.training.losses import Distillation, Prediction, Reduce
from jaxspec.training.trainer import TrainingBatch, initial_state, update, with_weights

_WEIGHT_DECAY = 0.01
_MOST_ANCHORS = 512


@pytree
@dataclass(frozen=True)
class Learner:
    """A drafter in training, for `update_drafter`.

    Attributes:
        drafter: The latest, in its first dtype. Pass it to `generate`, which does not recompile.
        weights: Float32 copies of the weights that learn, by name. The embedding is frozen, and so
            is a block network's head.
        optimizer: AdamW's state.
    """

    drafter: EagleDrafter | BlockDrafter
    weights: dict[str, Array] = field(repr=False)
    optimizer: PyTree = field(repr=False)

    @staticmethod
    def start(drafter: EagleDrafter | BlockDrafter) -> "Learner":
        """For EAGLE-3, DFlash or DSpark, whether loaded or trained here."""
        network = drafter.network if isinstance(drafter, EagleDrafter | BlockDrafter) else None
        if not isinstance(network, EagleNetwork | BlockNetwork):
            raise TypeError(
                "drafter must be a BlockDrafter, or an EagleDrafter with an EagleNetwork; "
                f"got {type(network or drafter).__name__}"
            )
        return _start(drafter)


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
        key: Chooses the positions at which a block drafter's blocks start.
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
    batch = rollout_batch(rollouts, target.context_length)._replace(key=words)
    return _update(learner, target, batch, rate)


def objective_for(drafter: EagleDrafter | BlockDrafter) -> Distillation:
    """The objective whose student is `drafter.network`."""
    predict = _predict_blocks if isinstance(drafter, BlockDrafter) else _predict_chains
    return Distillation(predict, drafter.length, _WEIGHT_DECAY)


@standard_promotion
def rollout_batch(rollouts: Sequences, context_length: int | None) -> TrainingBatch:
    """Each row's prompt and output, of which only the drawn tokens are learnt."""
    tokens = rollouts.history(pad=0)[:, :context_length]
    following = jnp.arange(tokens.shape[1]) + 1 - rollouts.prompt_lengths[:, None]
    is_new = (following >= 0) & (following < rollouts.tokens.shape[1])
    return TrainingBatch(tokens, is_new & gather(rollouts.mask, following))


@jit_on_mesh(["drafter"])
def _start(drafter: EagleDrafter | BlockDrafter) -> Learner:
    return _learner(drafter, *initial_state(drafter.network))


@jit_on_mesh(["learner"])
def _update(
    learner: Learner, target: Model, batch: TrainingBatch, rate: float | Array
) -> tuple[Learner, Array]:
    drafter, state = learner.drafter, (learner.weights, learner.optimizer)
    *state, loss = update(objective_for(drafter), drafter.network, *state, target, batch, rate)
    return _learner(drafter, *state), loss


def _learner(
    drafter: EagleDrafter | BlockDrafter, weights: dict[str, Array], optimizer: PyTree
) -> Learner:
    network = with_weights(drafter.network, weights)
    return Learner(replace(drafter, network=network), weights, optimizer)


def _run_target(
    target: Model, network: DraftNetwork, batch: TrainingBatch
) -> tuple[list[Array], Array, Array]:
    """The features that `network` reads, the target's logits of the network's ids, and the mask."""
    network.check(target)
    output, mask = whole_pass(target, batch.tokens, network.target_layers), jnp.asarray(batch.mask)
    states = dict(zip(network.target_layers, output.layers, strict=True))
    states[EMBEDDING] = target.embed(jnp.asarray(batch.tokens))
    features = [states[layer].astype(network.dtype) for layer in network.features]
    logits = real_logits(target, output.hidden)
    if (ids := network.vocabulary.ids) is not None:
        # Where the network cannot draft the target's likeliest token, the others teach it little.
        own = logits[..., ids]
        mask, logits = mask & (own.max(-1) == logits.max(-1)), own
    return jax.lax.stop_gradient((features, logits, mask))


def _predict_chains(
    network: EagleNetwork, target: Model, batch: TrainingBatch, depth: int, reduce: Reduce
) -> list[PyTree]:
    """EAGLE-3's `depth` steps from every position. Each step takes the state of the one before.

    As in decoding, a step sees the first step's keys up to its own start, and then its own chain.
    """
    features, logits, mask = _run_target(target, network, batch)
    first, cache = causal_block(batch.tokens), network.init_cache(len(mask), 0)
    itself = jnp.broadcast_to(jnp.eye(mask.shape[1], dtype=bool), first.mask.shape)

    @functools.partial(jax.checkpoint, static_argnums=0)  # Else each step keeps all its logits.
    def run(
        step: int, network: EagleNetwork, states: Array, earlier: list[tuple[PendingKV, ...]]
    ) -> tuple[Array, tuple[PendingKV, ...], PyTree]:
        visible = jnp.concatenate([first.mask, *[itself] * step], axis=2)
        block = Block(_shifted(batch.tokens, step + 1), first.positions + step, visible)
        pending = jax.tree.map(lambda *parts: jnp.hstack(parts), *earlier) if earlier else None
        states, entries = network(target, states, cache, block, pending)
        probs = jax.nn.softmax(_shifted(logits, step + 1))
        logprobs = jax.nn.log_softmax(network.own_logits(target, states))
        return states, entries, reduce(Prediction(probs, logprobs, _shifted(mask, step + 1)))

    with backend_scope("xla"):  # The attention kernel would walk each position's path in turn.
        states, earlier, results = network.read(features), [], []
        for step in range(depth):
            states, entries, result = run(step, network, states, earlier)
            earlier, results = [*earlier, entries], [*results, result]
    return results


def _predict_blocks(
    network: BlockNetwork, target: Model, batch: TrainingBatch, depth: int, reduce: Reduce
) -> list[PyTree]:
    """Whole blocks, whatever `depth` is, at random roots. Each sees the text before its root."""
    features, logits, mask = _run_target(target, network, batch)
    tokens, key = jnp.asarray(batch.tokens), jnp.asarray(batch.key)
    noise = jax.random.uniform(jax.random.wrap_key_data(key, impl="threefry2x32"), tokens.shape)
    count = min(_MOST_ANCHORS, max(tokens.shape[1] // network.block_size, 1))
    _, anchors = jax.lax.top_k(noise + mask, count)

    @jax.checkpoint
    def run(network: BlockNetwork, states: Array, positions: Array) -> PyTree:
        before, wanted, is_learnt = gather((tokens, logits, mask), positions)
        logprobs = jax.nn.log_softmax(network.biased(network.unbiased(target, states), before))
        is_learnt &= positions < tokens.shape[1]
        confidence = network.confidence(states, before)
        return reduce(Prediction(jax.nn.softmax(wanted), logprobs, is_learnt, confidence))

    with backend_scope("xla"):  # As for EAGLE-3.
        context = network.read(features, causal_block(tokens).positions)
        cache, roots = network.init_cache(len(tokens), 0), gather(tokens, anchors)
        states = network.blocks(target, cache, roots, anchors, context)
        return [run(network, states[:, :, i], anchors + i) for i in range(network.num_drafts)]


def _shifted(values: AnyArray, count: int) -> Array:
    """Each row from its entry `count` on, and then zeros."""
    widths = [(0, 0), (0, count)] + [(0, 0)] * (values.ndim - 2)
    return jnp.pad(values, widths)[:, count:]
