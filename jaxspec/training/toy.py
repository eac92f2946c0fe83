"""Trains a byte-level target from scratch, and distils a draft from it: the toy pair."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from jaxspec.checkpoints.saving import check_replaceable, save_model
from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import AnyArray, IntLike, PathLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer
from jaxspec.training.corpus import Corpus, python_corpus
from jaxspec.training.resuming import RunInputs, weights_digest
from jaxspec.training.trainer import Trainer, TrainingBatch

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
_LEARNING_RATE = 2e-3
_HELD_OUT_BATCHES = 8

Pair = tuple[Transformer, Transformer]


@dataclass(frozen=True)
class Recipe:
    """What to train, and how.

    Attributes:
        batch_size: Passages an update, each as long as the target's context.
        dtype: The dtype of the forward and backward passes. The weights are kept in float32.
    """

    target: TransformerConfig
    draft: TransformerConfig
    steps: int
    batch_size: int
    learning_rate: float
    dtype: str = "float32"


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


def train_toy_pair(
    output: PathLike,
    steps: IntLike = STEPS,
    seed: IntLike = 0,
    *,
    batch_size: IntLike = BATCH_SIZE,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> PairReport:
    """Trains a byte-level target on Python's manual and library, and distils a draft from it.

    `mesh`, `mesh_axis` and `checkpoint` are as in `train_eagle`.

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
    folders = [Path(output).expanduser() / name for name in ("target", "draft")]
    for folder in folders:  # A bad path should fail before the training, not after it.
        check_replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)

    recipe = Recipe(TARGET, DRAFT, steps, batch_size, _LEARNING_RATE)
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    pair, report = train_pair(trainer, recipe, python_corpus(), seed)
    for model, folder in zip(pair, folders, strict=True):
        save_model(model, folder, dtype="float16")
    return report


def train_pair(
    trainer: Trainer, recipe: Recipe, corpus: Corpus, seed: int = 0
) -> tuple[Pair, PairReport]:
    """The target and the draft, in the recipe's dtype. The draft is distilled as they learn."""
    size, length = trainer.batch_size(recipe.batch_size), recipe.target.context_length
    if size != recipe.batch_size:
        raise ValueError(
            f"batch_size must be a multiple of the mesh's {trainer.batch_size(1)} devices along "
            f"{trainer.mesh_axis!r}; got {recipe.batch_size}"
        )
    weights_key, text_key = jax.random.split(jax.random.key(seed, impl="rbg"))
    text = jnp.asarray(corpus.train)

    def batches(done: int) -> Iterator[TrainingBatch]:
        return (_random_batch(text, text_key, step, size, length) for step in itertools.count(done))

    def inputs() -> RunInputs:
        return RunInputs({**vars(recipe), "seed": seed, "text": weights_digest(corpus.train)})

    pair = trainer.fit(
        _init(weights_key, recipe),
        _JointObjective(recipe.dtype),
        None,
        batches,
        steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        inputs=inputs,
        schedule=_schedule,
    )
    pair = _cast(pair, recipe.dtype)
    starts = np.linspace(0, len(corpus.held_out) - length - 1, _HELD_OUT_BATCHES * size, dtype=int)
    held_out = (_batch(corpus.held_out, each, length) for each in starts.reshape(-1, size))
    figures = [_evaluate(pair, trainer.shard(batch)) for batch in held_out]
    return pair, PairReport(*np.mean(figures, axis=0).tolist())


@dataclass(frozen=True)
class _JointObjective:
    """The target's cross-entropy on the text, plus the draft's against the target."""

    dtype: str
    weight_decay: float = 0.1

    def loss(self, student: Pair, target: None, batch: TrainingBatch) -> Array:
        large, small, following = _predict(_cast(student, self.dtype), batch)
        distilled = _cross_entropy(small, jax.lax.stop_gradient(jnp.exp(large)))
        return _cross_entropy(large, following) + distilled


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.15 * peak, peak, steps // 20, steps, 0.02 * peak)


@partial(jit, static_argnames="recipe")
def _init(key: Array, recipe: Recipe) -> Pair:
    rngs = nnx.Rngs(key)
    return Transformer(recipe.target, rngs=rngs), Transformer(recipe.draft, rngs=rngs)


@partial(jit, static_argnames=("size", "length"))
def _random_batch(
    text: Array, key: Array, step: int | Array, size: int, length: int
) -> TrainingBatch:
    starts = jax.random.randint(jax.random.fold_in(key, step), (size,), 0, len(text) - length)
    return _batch(text, starts, length)


def _batch(text: AnyArray, starts: AnyArray, length: int) -> TrainingBatch:
    """The passages at `starts`, each with the byte that follows it."""
    tokens = text[starts[:, None] + np.arange(length + 1)].astype(np.int32)
    return TrainingBatch(tokens, np.ones(tokens.shape, bool))


@jit_on_mesh()
def _evaluate(pair: Pair, batch: TrainingBatch) -> Array:
    """The fields of a `PairReport`, on one batch."""
    target, draft, following = _predict(pair, batch)
    overlap = jnp.exp(jnp.minimum(target, draft)).sum(axis=-1)
    agree = target.argmax(axis=-1) == draft.argmax(axis=-1)
    losses = [_cross_entropy(logprobs, following) for logprobs in (target, draft)]
    return jnp.stack([*losses, overlap.mean(), agree.mean()])


def _predict(pair: Pair, batch: TrainingBatch) -> tuple[Array, Array, Array]:
    """Both models' log-probs on a batch, and the bytes that follow, one-hot."""
    target, draft = (jax.nn.log_softmax(model(batch.tokens[:, :-1])) for model in pair)
    return target, draft, jax.nn.one_hot(batch.tokens[:, 1:], pair[0].vocab_size)


def _cross_entropy(logprobs: Array, wanted: Array) -> Array:
    return -(wanted * logprobs).sum(axis=-1).mean()


def _cast(pair: Pair, dtype: str) -> Pair:
    return jax.tree.map(lambda weight: weight.astype(dtype), pair)
