"""Drafters as files: a ready one from a name, whatever kind the checkpoint holds, and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, overload

import numpy as np
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    HEAD_TYPES,
    OWN_SECTION,
    CheckpointSource,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.drafters.loading import load_network
from jaxspec.checkpoints.drafters.saving import save_network
from jaxspec.checkpoints.head_files import load_heads, write_heads
from jaxspec.checkpoints.loading import describe_model, is_adapter, load_model
from jaxspec.checkpoints.saving import DRAFTER_SECTION, check_replaceable, write_model
from jaxspec.checkpoints.settings import warnings_about
from jaxspec.checkpoints.toy import TOY_FOLDERS
from jaxspec.checkpoints.weights import as_dtype
from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import IntLike, JsonObject, JsonValue, PathLike
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.drafters.medusa import MedusaDrafter
from jaxspec.drafters.model import ModelDrafter
from jaxspec.drafters.recurrent import RecurrentDrafter
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import as_features
from jaxspec.models.drafting.eagle import EagleNetwork, MtpNetwork
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.drafting.target_profile import draft_dtype
from jaxspec.models.network.transformer import Transformer

AttachedDrafter = EagleDrafter | BlockDrafter | MedusaDrafter | RecurrentDrafter
"""A drafter that reads the target's hidden states."""

_SIZES = ("length", "tree", "paths")
# The kinds of drafter that have weights, and the function in whose format each is saved.
_WRITERS = {
    "draft": "save_model",
    "medusa": "save_heads",
    "recurrent": "save_heads",
    "eagle": "save_drafter",
    "block": "save_drafter",
}


def load_drafter(
    name: PathLike,
    target: Model,
    *,
    revision: str | None = None,
    target_layers: Sequence[IntLike] | None = None,
    progress: bool | None = None,
) -> Drafter:
    """The drafter that a checkpoint holds, in the target's dtype.

    EAGLE-3 gives an `EagleDrafter`, and so does the target's own checkpoint, if that is one of
    Qwen's hybrids with its MTP layer. DFlash and DSpark give a `BlockDrafter`. What `save_heads`
    wrote gives a `MedusaDrafter` or a `RecurrentDrafter`, and any other model a `ModelDrafter`. No
    pickle is opened, and none of the checkpoint's code is run. The drafter has the sizes that
    `save_drafter` stored, or else its default ones. Medusa heads that have no measured accuracy
    draft a chain of their best guesses.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra.
        target: The model that it was made for, or a fine-tuned copy of it.
        revision: A branch, tag or commit on the hub.
        target_layers: The layers whose outputs it reads, counted from 0, in place of those that
            its config names. Here -1 is the embedding.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
    """
    check_protocol("target", target, Model)
    features = None if target_layers is None else as_features("target_layers", target_layers)
    source = CheckpointSource(name, revision, progress)
    with warnings_about(name) as warnings:
        drafter = _read_attached(source, target, features, warnings)
    if features is not None and not (
        isinstance(drafter, EagleDrafter | BlockDrafter) and drafter.network.features
    ):
        raise ValueError(f"target_layers must be None, as {name} reads no inner layer")
    if drafter is not None:
        return drafter
    stated, length = {}, None
    if not is_adapter(source):  # A draft with long-rope takes the factors for the target's context.
        stated, config, *_ = describe_model(source, target.context_length, [])
        length = config.context_length
    dtype = draft_dtype(target)
    model = load_model(
        name, dtype, revision=source.commit, progress=progress, context_length=length
    )
    with reading_config(name):
        return ModelDrafter(model, **_saved_sizes(stated))


def save_drafter(
    drafter: Drafter,
    folder: PathLike,
    *,
    dtype: DTypeLike | None = None,
    target_name: str | None = None,
) -> None:
    """Writes any drafter that `load_drafter` gives, with its `length`, `tree` and `paths`.

    EAGLE-3, DFlash and DSpark are written in speculators' layout, which vLLM reads, if that can
    hold them. A draft model is written as by `save_model`, and heads as by `save_heads`. An earlier
    save of the same kind is replaced whole, or stays whole if this one fails. Any other checkpoint
    in `folder` is refused.

    Args:
        drafter: An `EagleDrafter`, a `BlockDrafter`, a `MedusaDrafter`, a `RecurrentDrafter`, or a
            `ModelDrafter` of a `Transformer`.
        folder: Created if need be.
        dtype: What to store the weights as; their own dtype if None.
        target_name: The target's hub name or folder, from which speculators and vLLM load it. If
            it is given, a drafter that their layout cannot hold is refused.
    """
    if not isinstance(drafter, AttachedDrafter | ModelDrafter):
        raise TypeError(
            "drafter must be an EagleDrafter, a BlockDrafter, a MedusaDrafter, a RecurrentDrafter "
            f"or a ModelDrafter; got {type(drafter).__name__}"
        )
    if not isinstance(target_name, str | None):
        raise TypeError(f"target_name must be a string or None; got {type(target_name).__name__}")
    sizes = {name: vars(drafter)[name] for name in _SIZES if name in vars(drafter)}
    if isinstance(drafter, EagleDrafter | BlockDrafter):
        stored = as_dtype(drafter.network.dtype if dtype is None else dtype)
        folder = Path(folder).expanduser().resolve()
        save_network(drafter.network, sizes, folder, stored, target_name)
    elif target_name is not None:
        kind = type(drafter).__name__
        raise ValueError(f"target_name must be None, as speculators' layout cannot hold a {kind}")
    elif not isinstance(drafter, ModelDrafter):
        heads = drafter.heads if isinstance(drafter, MedusaDrafter) else drafter.head
        write_heads(heads, folder, "float32" if dtype is None else dtype, {DRAFTER_SECTION: sizes})
    elif isinstance(drafter.model, Transformer):
        write_model(drafter.model, folder, dtype, {DRAFTER_SECTION: sizes})
    else:
        raise TypeError(f"drafter.model must be a Transformer; got {type(drafter.model).__name__}")


@overload
def toy_drafter(kind: Literal["draft"]) -> ModelDrafter: ...
@overload
def toy_drafter(kind: Literal["medusa"]) -> MedusaDrafter: ...
@overload
def toy_drafter(kind: Literal["recurrent"]) -> RecurrentDrafter: ...
@overload
def toy_drafter(kind: Literal["eagle"]) -> EagleDrafter: ...
@overload
def toy_drafter(kind: Literal["block"]) -> BlockDrafter: ...
def toy_drafter(kind: str) -> Drafter:
    """A drafter that was trained for the target of `toy_pair`.

    Args:
        kind: `"draft"` for the pair's draft model, `"medusa"`, `"recurrent"`, `"eagle"` for
            EAGLE-3, or `"block"` for DSpark.
    """
    if kind not in (*_WRITERS,):
        raise ValueError(f"kind must be one of {', '.join(map(repr, _WRITERS))}; got {kind!r}")
    target = load_model(TOY_FOLDERS["target"], "float32", progress=False)
    return load_drafter(TOY_FOLDERS[kind], target, progress=False)


def check_can_save(kind: str, folder: Path) -> None:
    """Raises if `save_drafter` would refuse `folder` for a drafter of a `toy_drafter` kind."""
    check_replaceable(folder, _WRITERS[kind])


def load_attached(name: PathLike, target: Model) -> AttachedDrafter | None:
    """A drafter that reads the target's hidden states, or None if `name` is a model of its own."""
    with warnings_about(name) as warnings:
        return _read_attached(CheckpointSource(name, progress=None), target, None, warnings)


def with_heads(heads: MedusaHeads | RecurrentHead, **sizes: JsonValue) -> AttachedDrafter:
    """The drafter that runs `heads`."""
    if isinstance(heads, RecurrentHead):
        return RecurrentDrafter(heads, **sizes)
    accuracy = np.asarray(heads.accuracy[...])
    # A user's own training measures no accuracy, and may update it as if it were a weight.
    if not (accuracy.any() and ((accuracy >= 0) & (accuracy <= 1)).all()):
        sizes.setdefault("tree", [(0,) * (depth + 1) for depth in range(heads.num_heads)])
    return MedusaDrafter(heads, **sizes)


def _read_attached(
    source: CheckpointSource, target: Model, features: tuple[int, ...] | None, warnings: list[str]
) -> AttachedDrafter | None:
    if is_adapter(source):
        return None
    stated = read_json(source.folder / CONFIG_FILE)
    if stated.get("model_type") in HEAD_TYPES:
        heads = load_heads(source.name, target, revision=source.commit)
        with reading_config(source.name):
            return with_heads(heads, **_saved_sizes(stated))
    network = load_network(source, stated, target, features, warnings)
    with reading_config(source.name):
        if isinstance(network, EagleNetwork | MtpNetwork):
            return EagleDrafter(network, **_saved_sizes(stated))
        if isinstance(network, BlockNetwork):
            return BlockDrafter(network, **_saved_sizes(stated))
    return None


def _saved_sizes(stated: JsonObject) -> JsonObject:
    """The drafter's sizes in a config, if `save_drafter` wrote it."""
    section = stated.get(OWN_SECTION) or stated.get(DRAFTER_SECTION) or {}
    return {name: section[name] for name in _SIZES if name in section}
