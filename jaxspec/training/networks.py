"""Trains EAGLE-3, DFlash and DSpark for a frozen target."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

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
from jaxspec.models.network.sharding import check_mesh
from jaxspec.models.network.transformer import Transformer
from jaxspec.training.config import USUAL_CONTEXT, TrainingConfig, as_config, for_width
from jaxspec.training.course import Course
from jaxspec.training.passages import as_passages
from jaxspec.training.report import TrainingReport
from jaxspec.training.texts import Rows, split, write_answers

_USUAL_DRAFT_IDS = 32_000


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
        length: The steps that it practises in a row, and then drafts.
        num_layers: Its layers, which are as wide as the target's.
        mlp_width: The inner size of their MLPs; by default, as in the target.
        draft_ids: Its head has so many of the text's commonest ids; by default, up to 32,000.
        target_layers: The layers whose outputs it reads, where -1 is the embedding. By default a
            low, a middle and a high one, for which the target must be a `Transformer`.
        held_out: The ids to measure on; by default, the last tenth of the text or the prompts.
        mesh: If given, each batch is split along its axis `mesh_axis`.
        checkpoint: A folder in which the run is stored every 100 steps. The same call goes on from
            there, with the same result.
        progress: Whether to show progress bars; if None, only on a terminal or in a notebook.
    """
    profile = TargetProfile.of(target)
    config = for_width(as_config(config), profile.hidden_width)
    size, length = profile.vocab_size, static_int("length", length, 1, MAX_DEPTH)
    count = min(size, _USUAL_DRAFT_IDS) if draft_ids is None else draft_ids
    count = static_int("draft_ids", count, 1, size)
    network = EagleNetwork(
        profile,
        _layers(target, profile, num_layers, mlp_width, qk_norm=False),
        _features(target, target_layers, 3),
        fc_norm=True,
        norm_output=True,
        rngs=nnx.Rngs(config.seed),
        dtype=draft_dtype(target),
    )
    course = _course(
        target, (tokens, prompts, held_out), config, length, mesh, mesh_axis, checkpoint, progress
    )
    ids = np.sort(np.argsort(-course.frequencies, kind="stable")[:count])
    # Its head starts as the target's, which is what that makes of each unit vector.
    head = target.head(jnp.eye(profile.hidden_width, dtype=network.dtype))[:, ids].T
    # It keeps the embedding, as speculators does not take EAGLE-3's from the target.
    is_ours = isinstance(target, Transformer)
    embedding = target.embedding[...] if is_ours else target.embed(jnp.arange(size))
    network.vocabulary = DraftVocabulary.of(ids, size, embedding, head.astype(network.dtype))
    drafter = course.fit(EagleDrafter(network, length))
    return drafter, course.evaluate(drafter)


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
    profile = TargetProfile.of(target)
    config = for_width(as_config(config), profile.hidden_width)
    features = _features(target, target_layers, 5)
    length = static_int("length", length, 1, MAX_DEPTH)
    if num_layers is None:
        num_layers = min(max((max(features) + 3) // 7, 2), 5)
    rank = min(256, profile.hidden_width // 4) if markov_rank is None else markov_rank
    rank = static_int("markov_rank", rank, 0)
    mask = profile.vocab_size - 1 if mask_token is None else static_int("mask_token", mask_token, 0)
    network = BlockNetwork(
        profile,
        _layers(target, profile, num_layers, mlp_width, qk_norm=True),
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
    course = _course(
        target, (tokens, prompts, held_out), config, length, mesh, mesh_axis, checkpoint, progress
    )
    drafter = course.fit(BlockDrafter(network))
    return drafter, course.evaluate(drafter)


def _layers(
    target: Model,
    profile: TargetProfile,
    count: IntLike,
    mlp_width: IntLike | None,
    *,
    qk_norm: bool,
) -> TransformerConfig:
    """Llama's or Qwen3's, with the sizes of the target's where it tells them."""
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


def _features(target: Model, given: Sequence[IntLike] | None, count: int) -> tuple[int, ...]:
    if not isinstance(target, Transformer):
        if given is None:
            raise ValueError("target_layers must be given for a target that is no Transformer")
        return as_features("target_layers", given)
    depth = target.config.num_layers
    if given is None:
        # As the published ones do, they leave out the very first and last layers of a deep model.
        places = np.linspace(min(1, depth // 8), depth - 1 - depth // 10, min(count, depth))
        return tuple(np.ceil(places).astype(int).tolist())
    features = as_features("target_layers", given)
    static_int("each of target_layers", max(features), -1, depth - 1)
    return features


def _course(
    target: Model,
    texts: tuple[TokenIds | None, Sequence[TokenIds] | None, TokenIds | None],
    config: TrainingConfig,
    lookahead: int,
    mesh: Mesh | None,
    mesh_axis: str,
    checkpoint: PathLike | None,
    progress: bool | None,
) -> Course:
    """Refuses whatever it can before the target writes."""
    tokens, prompts, held_out = texts
    if mesh is not None:
        check_mesh(mesh, mesh_axis)
    length = min(config.passage_length, target.context_length or config.passage_length)
    static_int("passage_length", length, lookahead + 1)
    rest = None if held_out is None else Rows(as_passages("held_out", held_out, length))
    if rest is not None:
        rest.frequencies("held_out", target.vocab_size)
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    if tokens is not None and prompts is None:
        rows = Rows(as_passages("tokens", tokens, length, at_least=1 + (rest is None)))
    elif prompts is not None and tokens is None:
        rows = write_answers(target, prompts, length, config.seed, progress)
    else:
        got = "neither" if tokens is None else "both"
        raise ValueError(f"one of tokens and prompts must be given; got {got}")
    frequencies = rows.frequencies("tokens", target.vocab_size)
    train, rest = split(rows) if rest is None else (rows, rest)
    return Course(target, train, rest, frequencies, config, mesh, mesh_axis, folder, progress)
