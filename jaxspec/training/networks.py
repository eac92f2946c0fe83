"""Trains EAGLE-3, DFlash and DSpark for a frozen target."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxspec.checkpoints.drafters.vocabulary import borrowed_vocabulary
from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.model import Model
from jaxspec.core.types import IntLike, PathLike, TokenIds
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import DraftVocabulary, as_features
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.drafting.target_profile import TargetProfile, draft_dtype
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.transformer import Transformer
from jaxspec.ops.layers.quantized import widened
from jaxspec.training.config import (
    USUAL_CONTEXT,
    USUAL_RATE,
    TrainingConfig,
    TrainingReport,
    as_config,
    passage_length,
)
from jaxspec.training.learner import objective_for
from jaxspec.training.passages import Text, read_text
from jaxspec.training.resuming import RunInputs, describe_target, format_1_rates
from jaxspec.training.trainer import Trainer, TrainingBatch

Trained = TypeVar("Trained", EagleDrafter, BlockDrafter)

_USUAL_DRAFT_IDS = 32_000
_WIDEST_AT_THE_USUAL_RATE = 192
_MOST_HELD_OUT_BATCHES = 32


@standard_promotion
def train_eagle(
    target: Model,
    tokens: TokenIds | None = None,
    config: TrainingConfig | None = None,
    *,
    prompts: Sequence[TokenIds] | None = None,
    length: IntLike = 7,
    num_layers: IntLike = 1,
    mlp_width: IntLike | None = None,
    draft_ids: IntLike | None = None,
    target_layers: Sequence[IntLike] | None = None,
    held_out: TokenIds | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> tuple[EagleDrafter, TrainingReport]:
    """EAGLE-3, with the norms of 3.1, in the target's dtype. `save_drafter` stores it.

    Args:
        target: It stays as it is, and runs once over each batch.
        tokens: A text, as one sequence of ids. It may be a `np.memmap`.
        config: A `TrainingConfig`, or None for the defaults. Its `max_tokens` does not apply.
        prompts: In place of `tokens`: lists of ids, as from `encode_chat`. The target answers each,
            up to `passage_length` tokens in all, and only its answers are learnt.
        length: The number of drafts in a row that it is trained on, and then makes.
        num_layers: Its layers, which are as wide as the target's.
        mlp_width: The inner size of their MLPs; by default, as in the target.
        draft_ids: Its head has so many of the text's commonest ids; by default, up to 32,000.
        target_layers: The layers whose outputs it reads, where -1 is the embedding. By default a
            low, a middle and a high one, for which the target must be a `Transformer`.
        held_out: The ids to measure on; by default, the last tenth of the text or the prompts.
        mesh: If given, each batch is split along its axis `mesh_axis`.
        checkpoint: A folder in which the run is stored every 100 steps. The same call goes on from
            there, with the same result. A call with another target, text or settings is refused.
        progress: Whether to show progress bars; if None, only on a terminal or in a notebook.
    """
    profile, config = TargetProfile.of(target), as_config(config)
    size, length = profile.vocab_size, static_int("length", length, 1, MAX_DEPTH)
    count = min(size, _USUAL_DRAFT_IDS) if draft_ids is None else draft_ids
    count = static_int("draft_ids", count, 1, size)
    network = EagleNetwork(
        profile,
        _layer_config(target, profile, num_layers, mlp_width, qk_norm=False),
        _target_layers(target, target_layers, 3),
        fc_norm=True,
        norm_output=True,
        rngs=nnx.Rngs(config.seed),
        dtype=draft_dtype(target),
    )
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    passage_size = passage_length(config, length, target.context_length)
    text = read_text(target, tokens, prompts, held_out, passage_size, config.seed, progress)
    ids = np.sort(np.argsort(-text.frequencies, kind="stable")[:count])
    # The head starts as a copy of the target's, read off by applying that to the unit vectors.
    head = target.head(jnp.eye(profile.hidden_width, dtype=network.dtype))[:, ids].T
    # The drafter keeps its own embedding, as speculators does not take EAGLE-3's from the target.
    is_ours = isinstance(target, Transformer)
    embedding = widened(target.embedding[...]) if is_ours else target.embed(jnp.arange(size))
    network.vocabulary = DraftVocabulary.of(ids, size, embedding, head.astype(network.dtype))
    return _train(trainer, EagleDrafter(network, length), target, text, config)


@standard_promotion
def train_block(
    target: Model,
    tokens: TokenIds | None = None,
    config: TrainingConfig | None = None,
    *,
    prompts: Sequence[TokenIds] | None = None,
    length: IntLike = 7,
    num_layers: IntLike | None = None,
    mlp_width: IntLike | None = None,
    markov_rank: IntLike | None = None,
    mask_token: IntLike | None = None,
    target_layers: Sequence[IntLike] | None = None,
    held_out: TokenIds | None = None,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> tuple[BlockDrafter, TrainingReport]:
    """DSpark, with its confidence head. The other arguments are those of `train_eagle`.

    Args:
        length: The drafts in a block.
        num_layers: By default, one for every seven of the target's, and from 2 to 5.
        markov_rank: Of the bias from the token before each draft; by default, up to 256. With 0 it
            is DFlash, which has no confidence head either.
        mask_token: The id that fills a block after its root; by default, the last.
        target_layers: By default, up to five that are evenly spaced.
    """
    profile, config = TargetProfile.of(target), as_config(config)
    features = _target_layers(target, target_layers, 5)
    length = static_int("length", length, 1, MAX_DEPTH)
    if num_layers is None:
        num_layers = min(max((max(features) + 3) // 7, 2), 5)
    rank = min(256, profile.hidden_width // 4) if markov_rank is None else markov_rank
    rank = static_int("markov_rank", rank, 0)
    mask = profile.vocab_size - 1 if mask_token is None else static_int("mask_token", mask_token, 0)
    network = BlockNetwork(
        profile,
        _layer_config(target, profile, num_layers, mlp_width, qk_norm=True),
        features,
        block_size=length,
        mask_token=mask,
        from_anchor=True,
        markov_rank=rank,
        confidence_inputs=profile.hidden_width + rank if rank else 0,
        rngs=nnx.Rngs(config.seed),
        dtype=draft_dtype(target),
    )
    network.vocabulary = DraftVocabulary(*borrowed_vocabulary(target))
    trainer = Trainer(mesh, mesh_axis, checkpoint, progress)
    passage_size = passage_length(config, length, target.context_length)
    text = read_text(target, tokens, prompts, held_out, passage_size, config.seed, progress)
    return _train(trainer, BlockDrafter(network), target, text, config)


def _layer_config(
    target: Model,
    profile: TargetProfile,
    count: IntLike,
    mlp_width: IntLike | None,
    *,
    qk_norm: bool,
) -> TransformerConfig:
    """The config of a drafter's layers: Llama's or Qwen3's, in a `Transformer` target's sizes."""
    width = profile.hidden_width
    if profile.embedding_width != width:
        raise ValueError(
            f"target must have embeddings as wide as its hidden states, {width}; "
            f"got {profile.embedding_width}. Use train_draft"
        )
    config = TransformerConfig(
        vocab_size=profile.vocab_size,
        context_length=target.context_length or USUAL_CONTEXT,
        width=width,
        num_layers=static_int("num_layers", count, 1),
        num_heads=max(1, width // 64),
        head_dim=64,
        mlp_width=3 * width,
        tied_head=False,
        qk_norm=qk_norm,
    )
    if isinstance(target, Transformer):
        sizes = ("num_heads", "num_kv_heads", "head_dim", "mlp_width", "norm_eps", "rope_theta")
        own = {name: getattr(target.config, name) or getattr(config, name) for name in sizes}
        config = replace(config, **own)
    return config if mlp_width is None else replace(config, mlp_width=mlp_width)


def _target_layers(target: Model, given: Sequence[IntLike] | None, count: int) -> tuple[int, ...]:
    if not isinstance(target, Transformer):
        if given is None:
            raise ValueError("target_layers must be given for a target that is no Transformer")
        return as_features("target_layers", given)
    depth = target.config.num_layers
    if given is None:
        # As published drafters do, leave out the very first and last layers of a deep model.
        places = np.linspace(min(1, depth // 8), depth - 1 - depth // 10, min(count, depth))
        return tuple(np.ceil(places).astype(int).tolist())
    features = as_features("target_layers", given)
    static_int("each of target_layers", max(features), -1, depth - 1)
    return features


def _train(
    trainer: Trainer, drafter: Trained, target: Model, text: Text, config: TrainingConfig
) -> tuple[Trained, TrainingReport]:
    """The target runs over each batch as it is needed, so its features are never stored."""
    network, objective, train = drafter.network, objective_for(drafter), text.train
    size = trainer.batch_size(config.batch_tokens // train.length)
    scale = min(1, _WIDEST_AT_THE_USUAL_RATE / network.profile.hidden_width)
    rate = config.learning_rate or USUAL_RATE * scale

    def batches(done: int) -> Iterator[TrainingBatch]:
        for step in itertools.count(done + 1):
            random = np.random.default_rng([config.seed, step])
            yield _with_key(train.batch(random.integers(len(train), size=size)), random)

    def inputs() -> RunInputs:
        mask_token = network.mask_token if isinstance(network, BlockNetwork) else None
        named = {
            **{name: value for name, value in vars(config).items() if name != "max_tokens"},
            "batch_size": size,
            "length": drafter.length,
            "weight_shapes": [weight.shape for weight in jax.tree.leaves(network)],
            "layers": network.config,
            "target_layers": network.features,
            "mask_token": mask_token,
            **text.describe(),
            **describe_target(target, train.length),
        }
        sizes, seen = (drafter.length, size, mask_token), (text.frequencies, train.tokens[-1])
        return RunInputs(named, format_1_rates(network, sizes, config, rate, *seen))

    trained = trainer.fit(
        network, objective, target, batches, steps=config.steps, learning_rate=rate, inputs=inputs
    )
    random = np.random.default_rng(config.seed)
    chosen = text.held_out[random.permutation(len(text.held_out))[: _MOST_HELD_OUT_BATCHES * size]]
    held_out = (trainer.shard(_with_key(batch, random)) for batch in chosen.batches(size))
    num_read = round(min(config.steps * size / len(train), 1) * train.num_learnt)
    return replace(drafter, network=trained), objective.report(trained, target, held_out, num_read)


def _with_key(batch: TrainingBatch, random: np.random.Generator) -> TrainingBatch:
    return batch._replace(key=random.integers(2**32, size=2, dtype=np.uint32))
