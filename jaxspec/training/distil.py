"""Distils a frozen target into Medusa heads, a recurrent head or a draft model."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxspec.core.checks import static_int
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import IntLike, TokenIds
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer
from jaxspec.training.config import USUAL_CONTEXT, TrainingConfig, as_config
from jaxspec.training.fit import Student, Task, evaluate, fit
from jaxspec.training.passages import read_passages
from jaxspec.training.report import TrainingReport


def train_medusa(
    target: Model,
    tokens: TokenIds,
    config: TrainingConfig | None = None,
    *,
    num_heads: IntLike = 4,
    mlp_width: IntLike | None = None,
    held_out: TokenIds | None = None,
    progress: bool | None = None,
) -> tuple[MedusaHeads, TrainingReport]:
    """Heads for `MedusaDrafter`, which carry their held-out accuracy.

    Args:
        target: A model whose `head` is differentiable. It stays as it is.
        tokens: A text, as one sequence of ids. The closer to what the target writes, the better.
        config: A `TrainingConfig`, or None for the defaults.
        num_heads: As in `MedusaHeads`.
        mlp_width: As in `MedusaHeads`.
        held_out: The ids to measure on; by default, the last tenth of `tokens`.
        progress: Whether to show progress bars; if None, only on a terminal or in a notebook.
    """
    config = as_config(config)
    heads = MedusaHeads(target, num_heads, mlp_width, rngs=nnx.Rngs(config.seed))
    task = Task(_medusa_logits, heads.num_heads)
    heads, report = _distil(heads, target, task, tokens, held_out, config, progress)
    heads.accuracy = nnx.Variable(jnp.asarray(report.accuracy, jnp.float32))
    return heads, report


def train_recurrent(
    target: Model,
    tokens: TokenIds,
    config: TrainingConfig | None = None,
    *,
    length: IntLike = 4,
    num_layers: IntLike = 2,
    mlp_width: IntLike | None = None,
    held_out: TokenIds | None = None,
    progress: bool | None = None,
) -> tuple[RecurrentHead, TrainingReport]:
    """A head for `RecurrentDrafter`. The other arguments are those of `train_medusa`.

    Args:
        length: How many drafts in a row it practises. It can draft any number.
        num_layers: As in `RecurrentHead`.
    """
    config = as_config(config)
    task = Task(_recurrent_logits, static_int("length", length, 1, MAX_DEPTH))
    head = RecurrentHead(target, num_layers, mlp_width, rngs=nnx.Rngs(config.seed))
    return _distil(head, target, task, tokens, held_out, config, progress)


def train_draft(
    target: Model,
    tokens: TokenIds,
    config: TrainingConfig | None = None,
    *,
    draft: Transformer | TransformerConfig | None = None,
    held_out: TokenIds | None = None,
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
    if isinstance(draft, TransformerConfig):
        draft = Transformer(draft, rngs=nnx.Rngs(config.seed))
    student = jax.tree.map(lambda weight: weight.astype(jnp.float32), draft)
    return _distil(student, target, Task(_draft_logits, 0), tokens, held_out, config, progress)


def small_draft(target: Model, width: int = 128, num_layers: int = 2) -> TransformerConfig:
    """A narrow, shallow architecture with the target's ids and context."""
    num_heads = max(1, width // 32)
    return TransformerConfig(
        vocab_size=target.vocab_size,
        context_length=target.context_length or USUAL_CONTEXT,
        width=width,
        num_layers=num_layers,
        num_heads=num_heads,
        head_dim=32,
        mlp_width=3 * width,
        eos=target.eos,
        qk_norm=True,
    )


def _distil(
    student: Student,
    target: Model,
    task: Task,
    tokens: TokenIds,
    held_out: TokenIds | None,
    config: TrainingConfig,
    progress: bool | None,
) -> tuple[Student, TrainingReport]:
    contexts = (getattr(model, "context_length", None) for model in (target, student))
    length = min([config.passage_length, *filter(None, contexts)])
    static_int("passage_length", length, task.lookahead + 1)
    train, rest = read_passages(target, tokens, held_out, length, config, progress)
    student = fit(student, target, task, train, config, progress)
    return student, evaluate(student, target, task, rest, train.tokens.size)


def _medusa_logits(
    heads: MedusaHeads, target: Model, tokens: Array, hidden: Array, depth: int
) -> Array:
    roots = tokens[:, 1 : tokens.shape[1] - depth + 1]
    return target.head(heads(hidden[:, :-depth], target.embed(roots)))


def _recurrent_logits(
    head: RecurrentHead, target: Model, tokens: Array, hidden: Array, depth: int
) -> Array:
    embeddings, states = target.embed(tokens), [hidden[:, :-depth]]
    for offset in range(1, depth + 1):
        states.append(head(states[-1], embeddings[:, offset : offset + states[0].shape[1]]))
    return target.head(jnp.stack(states[1:], axis=2))


def _draft_logits(
    draft: Transformer, target: Model, tokens: Array, hidden: Array, depth: int
) -> Array:
    return draft(tokens)[:, :, None]
