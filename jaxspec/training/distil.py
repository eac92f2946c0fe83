"""Distils a frozen target into Medusa heads, a recurrent head or a draft model.

These students need only the target's last hidden states. So the target reads each passage once,
its states stay in the host's memory, and an update runs only its head.
"""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Model
from jaxspec.core.progress import progress_bar
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import AnyArray, IntLike, PathLike, PyTree, TokenIds
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.drafting.target_profile import hidden_state_shape
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer
from jaxspec.models.whole_pass import real_logits, whole_pass
from jaxspec.training.config import (
    USUAL_CONTEXT,
    USUAL_RATE,
    TrainingConfig,
    TrainingReport,
    as_config,
    passage_length,
)
from jaxspec.training.losses import Distillation, Prediction, Reduce
from jaxspec.training.passages import HELD_OUT_SHARE, Passages, read_text
from jaxspec.training.resuming import RunInputs, describe_target, weights_digest
from jaxspec.training.trainer import Student, Trainer, TrainingBatch

_WEIGHT_DECAY = 0.05
# Heads need no context, so short windows from many passages make a more varied batch.
_HEAD_WINDOW = 16
_TOKENS_PER_PASS = 1024


def train_medusa(
    target: Model,
    tokens: TokenIds | None = None,
    config: TrainingConfig | None = None,
    *,
    prompts: Sequence[TokenIds] | None = None,
    num_heads: IntLike = 4,
    mlp_width: IntLike | None = None,
    held_out: TokenIds | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> tuple[MedusaHeads, TrainingReport]:
    """Heads for `MedusaDrafter`, which carry their held-out accuracy.

    `prompts`, `mesh`, `mesh_axis` and `checkpoint` are as in `train_eagle`.

    Args:
        target: A model whose `head` is differentiable. It stays as it is.
        tokens: A text, as one sequence of ids. The closer to what the target writes, the better.
        config: A `TrainingConfig`, or None for the defaults.
        num_heads: As in `MedusaHeads`.
        mlp_width: As in `MedusaHeads`.
        held_out: The ids to measure on; by default, the last tenth of the text or the prompts.
        progress: Whether to show progress bars; if None, only on a terminal or in a notebook.
    """
    config = as_config(config)
    heads = MedusaHeads(target, num_heads, mlp_width, rngs=nnx.Rngs(config.seed))
    objective = Distillation(_predict_medusa, heads.num_heads, _WEIGHT_DECAY, is_sampled=False)
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    heads, report = _distil(trainer, heads, objective, target, (tokens, prompts, held_out), config)
    heads.accuracy = nnx.Variable(jnp.asarray(report.accuracy, jnp.float32))
    return heads, report


def train_recurrent(
    target: Model,
    tokens: TokenIds | None = None,
    config: TrainingConfig | None = None,
    *,
    prompts: Sequence[TokenIds] | None = None,
    length: IntLike = 4,
    num_layers: IntLike = 2,
    mlp_width: IntLike | None = None,
    held_out: TokenIds | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> tuple[RecurrentHead, TrainingReport]:
    """A head for `RecurrentDrafter`. The other arguments are those of `train_medusa`.

    Args:
        length: The number of drafts in a row that it is trained on. It can draft any number.
        num_layers: As in `RecurrentHead`.
    """
    config = as_config(config)
    length = static_int("length", length, 1, MAX_DEPTH)
    objective = Distillation(_predict_recurrent, length, _WEIGHT_DECAY, is_sampled=False)
    head = RecurrentHead(target, num_layers, mlp_width, rngs=nnx.Rngs(config.seed))
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    return _distil(trainer, head, objective, target, (tokens, prompts, held_out), config)


def train_draft(
    target: Model,
    tokens: TokenIds | None = None,
    config: TrainingConfig | None = None,
    *,
    prompts: Sequence[TokenIds] | None = None,
    draft: Transformer | TransformerConfig | None = None,
    held_out: TokenIds | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> tuple[Transformer, TrainingReport]:
    """A float32 model for `ModelDrafter`. The other arguments are those of `train_medusa`.

    Args:
        draft: A `Transformer` to start from, which stays as it is, or the `TransformerConfig` of
            a new one, with the target's `vocab_size`. By default, two new layers of width 128.
    """
    config = as_config(config)
    check_protocol("target", target, Model)
    if draft is None:
        draft = small_draft(target)
    if not isinstance(draft, Transformer | TransformerConfig):
        raise TypeError(
            f"draft must be a Transformer or a TransformerConfig; got {type(draft).__name__}"
        )
    if draft.vocab_size != target.vocab_size:
        raise ValueError(
            f"draft must have the target's vocab_size, {target.vocab_size}; got {draft.vocab_size}"
        )
    given = draft if isinstance(draft, Transformer) else None
    if isinstance(draft, TransformerConfig):
        draft = Transformer(draft, rngs=nnx.Rngs(config.seed))
    student = jax.tree.map(lambda weight: weight.astype(jnp.float32), draft)
    objective = Distillation(_predict_draft, 0, _WEIGHT_DECAY)
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    return _distil(trainer, student, objective, target, (tokens, prompts, held_out), config, given)


def small_draft(target: Model, width: int = 128, num_layers: int = 2) -> TransformerConfig:
    """A narrow, shallow architecture with the target's ids and context."""
    return TransformerConfig(
        vocab_size=target.vocab_size,
        context_length=target.context_length or USUAL_CONTEXT,
        width=width,
        num_layers=num_layers,
        num_heads=max(1, width // 32),
        head_dim=32,
        mlp_width=3 * width,
        eos=target.eos,
        qk_norm=True,
    )


def _distil(
    trainer: Trainer,
    student: Student,
    objective: Distillation,
    target: Model,
    texts: tuple[TokenIds | None, Sequence[TokenIds] | None, TokenIds | None],
    config: TrainingConfig,
    given_draft: Transformer | None = None,
) -> tuple[Student, TrainingReport]:
    """Trains `student` on the target's stored hidden states.

    Args:
        texts: The arguments `tokens`, `prompts` and `held_out`.
        given_draft: The model that the student started as, if its weights are not random.
    """
    depth = objective.depth
    draft = student if isinstance(student, Transformer) else None
    length = passage_length(config, depth, target.context_length, draft and draft.context_length)
    num_train = max(1, min(config.max_tokens, config.steps * config.batch_tokens) // length)
    num_held_out = max(1, num_train // HELD_OUT_SHARE)
    most_answers = num_train + num_held_out
    text = read_text(target, *texts, length, config.seed, trainer.progress, most_answers)
    random = np.random.default_rng(config.seed)
    train = text.train[random.permutation(len(text.train))[:num_train]]
    held_out = text.held_out[random.permutation(len(text.held_out))[:num_held_out]]

    window = min(length, _HEAD_WINDOW + depth) if depth else length
    size = trainer.batch_size(config.batch_tokens // (window - depth))
    rows_per_pass = trainer.batch_size(min(len(train), _TOKENS_PER_PASS // length))

    def batches(done: int) -> Iterator[TrainingBatch]:
        hidden = _hidden_states(trainer, target, train, rows_per_pass)
        return _windows(train, hidden, size, window, config.seed, done)

    def inputs() -> RunInputs:
        named = {
            **vars(config),
            "batch_size": size,
            "length": depth,
            "weight_shapes": [weight.shape for weight in jax.tree.leaves(student)],
            "draft_config": draft and draft.config,
            "draft_weights": weights_digest(given_draft),
        }
        return RunInputs(named | text.describe() | describe_target(target, train.length))

    rate = config.learning_rate or USUAL_RATE
    student = trainer.fit(
        student, objective, target, batches, steps=config.steps, learning_rate=rate, inputs=inputs
    )
    hidden, rows = _hidden_states(trainer, target, held_out, rows_per_pass), trainer.batch_size(1)
    measured = (
        trainer.shard(batch._replace(hidden=hidden[index * rows : (index + 1) * rows]))
        for index, batch in enumerate(held_out.batches(rows))
    )
    return student, objective.report(student, target, measured, train.num_learnt)


def _hidden_states(trainer: Trainer, target: Model, passages: Passages, size: int) -> np.ndarray:
    """The target's states `[P, T, D]`, computed in batches of `size`, to which `P` is padded."""
    state, count = hidden_state_shape(target), -(-len(passages) // size)
    hidden = np.empty((count, size, passages.length, *state.shape), state.dtype)
    with progress_bar(trainer.progress)(desc="Reading", total=count, unit="batch") as bar:
        for index, batch in enumerate(passages.batches(size)):
            hidden[index] = _run_target(target, trainer.shard(batch).tokens)
            bar.update()
    return hidden.reshape(-1, *hidden.shape[2:])


@jit_on_mesh()
def _run_target(target: Model, tokens: AnyArray) -> Array:
    return whole_pass(target, tokens).hidden


def _windows(
    passages: Passages, hidden: np.ndarray, size: int, window: int, seed: int, skipped: int
) -> Iterator[TrainingBatch]:
    """Batches `[size, window]` of random windows of the passages, without the first `skipped`."""
    random = np.random.default_rng(seed)
    first, last = np.zeros(len(passages), int), np.full(len(passages), passages.length - window)
    if passages.spans is not None:  # Keep the windows on the answers, and off the padding.
        last = np.clip(passages.spans[:, 1] - window, 0, last)
        first = np.clip(passages.spans[:, 0] - 2, 0, last)
    for step in itertools.count():
        rows = random.integers(len(passages), size=size)
        columns = random.integers(first[rows], last[rows] + 1)[:, None] + np.arange(window)
        if step >= skipped:
            batch, index = passages.batch(rows), (np.arange(size)[:, None], columns)
            yield TrainingBatch(
                batch.tokens[index], batch.mask[index], hidden[rows[:, None], columns]
            )


def _predict_medusa(
    heads: MedusaHeads, target: Model, batch: TrainingBatch, depth: int, reduce: Reduce
) -> list[PyTree]:
    hidden, tokens = jnp.asarray(batch.hidden)[:, :-depth], jnp.asarray(batch.tokens)
    states = heads(hidden, target.embed(tokens[:, 1 : hidden.shape[1] + 1]))
    return _by_depth(states, target, batch, reduce)


def _predict_recurrent(
    head: RecurrentHead, target: Model, batch: TrainingBatch, depth: int, reduce: Reduce
) -> list[PyTree]:
    embeddings = target.embed(jnp.asarray(batch.tokens))
    states = [jnp.asarray(batch.hidden)[:, :-depth]]
    for offset in range(1, depth + 1):
        states.append(head(states[-1], embeddings[:, offset : offset + states[0].shape[1]]))
    return _by_depth(jnp.stack(states[1:], axis=2), target, batch, reduce)


def _predict_draft(
    draft: Transformer, target: Model, batch: TrainingBatch, depth: int, reduce: Reduce
) -> list[PyTree]:
    """A draft model predicts the target's distribution at the same position, so `depth` is 0."""
    logprobs = jax.nn.log_softmax(draft(batch.tokens))
    return [reduce(Prediction(_target_probs(target, batch), logprobs, jnp.asarray(batch.mask)))]


def _by_depth(
    states: Float[Array, "B N K D"], target: Model, batch: TrainingBatch, reduce: Reduce
) -> list[PyTree]:
    """Lines up a head's guess at each depth `k` with the target's distribution `k` positions on."""
    logits = real_logits(target, states)
    probs, mask, count = _target_probs(target, batch), jnp.asarray(batch.mask), logits.shape[1]
    logprobs = jnp.unstack(jax.nn.log_softmax(logits), axis=2)
    return [
        reduce(Prediction(probs[:, depth : depth + count], own, mask[:, depth : depth + count]))
        for depth, own in enumerate(logprobs, 1)
    ]


def _target_probs(target: Model, batch: TrainingBatch) -> Array:
    return jax.nn.softmax(real_logits(target, jnp.asarray(batch.hidden)))
