"""Reads a drafter's embedding, its head and the ids that the head stands for."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.checkpoints.drafters.common import Plan
from jaxspec.checkpoints.tensors import HEAD, BareNames, Tensors
from jaxspec.checkpoints.weights import cast
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.model import Model
from jaxspec.models.drafting.draft_network import DraftNetwork, DraftVocabulary
from jaxspec.models.network.transformer import Transformer
from jaxspec.ops.layers.quantized import widened

EMBEDDING_TENSOR = "embed_tokens.weight"
OFFSETS = "d2t"
_PROBED_IDS = 64
# Rounding and fine-tuning leave an embedding's cosine far higher; another model's is near 0.
_MIN_COSINE = 0.7


def read_vocabulary(
    tensors: Tensors,
    plan: Plan,
    network: DraftNetwork,
    target: Model,
    borrowed: tuple[jax.Array | None, jax.Array | None],
) -> DraftVocabulary:
    """The embedding and the head that a checkpoint stores, or else the `borrowed` ones."""
    size, width, profile = target.vocab_size, network.config.width, network.profile
    names, (embedding, head) = BareNames(tensors), borrowed

    def on_device(key: str, weight: np.ndarray) -> jax.Array:
        return jax.device_put(cast(key, weight, network.dtype))

    if EMBEDDING_TENSOR in names or width != profile.embedding_width:
        stored = names.read(EMBEDDING_TENSOR, (size, width))
        if plan.has_targets_embedding and width == profile.embedding_width:
            check_embedding(tensors.name, stored, target)
        embedding = on_device(EMBEDDING_TENSOR, stored)
    if HEAD in names or (plan.draft_ids, width) != (size, profile.hidden_width):
        head = on_device(HEAD, names.read(HEAD, (plan.draft_ids, width)))
    if OFFSETS in tensors or plan.draft_ids != size:
        return DraftVocabulary.of(_ids(tensors, plan.draft_ids, size), size, embedding, head)
    return DraftVocabulary(embedding, head)


@standard_promotion
def borrowed_vocabulary(target: Model) -> tuple[jax.Array | None, jax.Array | None]:
    """The target's raw embedding and head, if its methods add a scale or a cap; else None."""
    if not isinstance(target, Transformer):
        return None, None
    embedding = None if target.config.embedding_scale == 1 else widened(target.embedding[...])
    if target.config.logit_cap is None:
        return embedding, None
    if target.unembedding is None and embedding is not None:
        return embedding, embedding
    head = target.embedding if target.unembedding is None else target.unembedding
    return embedding, widened(head[...])


@standard_promotion
def check_embedding(name: str, stored: np.ndarray, target: Model) -> None:
    """Raises unless `stored` is the target's embedding, or that of a fine-tuned copy."""
    ids = np.linspace(0, len(stored) - 1, _PROBED_IDS).astype(np.int32)
    ours, theirs = (
        np.asarray(x, np.float64) for x in (stored[ids], target.embed(jnp.asarray(ids)))
    )
    if not np.vdot(ours, theirs) >= _MIN_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs):
        raise ValueError(
            f"{name} was made for another target, with the same sizes but a different embedding"
        )


def _ids(tensors: Tensors, draft_ids: int, size: int) -> np.ndarray:
    ids = np.arange(draft_ids) + tensors.read_as(("I64", "I32"), OFFSETS, (draft_ids,))
    if ids.min() < 0 or ids.max() >= size or len(np.unique(ids)) < draft_ids:
        raise ValueError(
            f"{OFFSETS} of {tensors.name} must hold the offset of each draft id to a different "
            f"one of the target's {size}"
        )
    return ids
