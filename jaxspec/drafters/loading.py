"""Drafters as files: a ready one from a name, whatever kind the checkpoint holds, and back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, MODEL_TYPE, read_json, reading_config
from jaxspec.checkpoints.drafters.common import OURS
from jaxspec.checkpoints.drafters.loading import load_network
from jaxspec.checkpoints.drafters.saving import save_network
from jaxspec.checkpoints.head_files import load_heads
from jaxspec.checkpoints.loading import Source, load_model
from jaxspec.checkpoints.settings import warnings_about
from jaxspec.checkpoints.toy import TOY_DRAFTERS, toy_pair
from jaxspec.checkpoints.weights import as_dtype
from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import IntLike, PathLike
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.drafters.medusa import MedusaDrafter
from jaxspec.drafters.model import ModelDrafter
from jaxspec.drafters.recurrent import RecurrentDrafter
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import as_features
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.drafting.mtp import MtpNetwork
from jaxspec.models.drafting.target_profile import draft_dtype

AttachedDrafter = EagleDrafter | BlockDrafter | MedusaDrafter | RecurrentDrafter


def load_drafter(
    name: PathLike,
    target: Model,
    *,
    revision: str | None = None,
    target_layers: Sequence[IntLike] | None = None,
    progress: bool | None = None,
) -> Drafter:
    """The drafter that a checkpoint holds, in the target's dtype and at its default sizes.

    EAGLE-3 gives an `EagleDrafter`, and so does the target's own checkpoint, if that is one of
    Qwen's hybrids with its MTP layer. DFlash and DSpark give a `BlockDrafter`. What `save_heads`
    wrote gives a `MedusaDrafter` or a `RecurrentDrafter`, and any other model a `ModelDrafter`. No
    pickle is opened, and none of the checkpoint's code is run.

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
    drafter = load_attached(name, target, revision, features, progress)
    if features is not None and not (
        isinstance(drafter, EagleDrafter | BlockDrafter) and drafter.network.features
    ):
        raise ValueError(f"target_layers must be None, as {name} reads no inner layer")
    if drafter is not None:
        return drafter
    dtype = draft_dtype(target)
    return ModelDrafter(load_model(name, dtype, revision=revision, progress=progress))


def load_attached(
    name: PathLike,
    target: Model,
    revision: str | None = None,
    features: tuple[int, ...] | None = None,
    progress: bool | None = None,
) -> AttachedDrafter | None:
    """A drafter that reads the target's hidden states, or None if `name` is a model of its own."""
    source = Source(name, revision, progress)
    if source.is_adapter():
        return None
    stated = read_json(source.folder / CONFIG_FILE)
    if str(stated.get("model_type")).startswith(f"{MODEL_TYPE}-"):
        return with_heads(load_heads(name, target, revision=revision))
    with warnings_about(name) as doubts:
        network = load_network(source, stated, target, features, doubts)
    with reading_config(name):
        sizes = [stated[OURS]["length"]] if network and OURS in stated else []
        if isinstance(network, EagleNetwork | MtpNetwork):
            return EagleDrafter(network, *sizes)
        return BlockDrafter(network, *sizes) if isinstance(network, BlockNetwork) else None


def save_drafter(
    drafter: EagleDrafter | BlockDrafter,
    folder: PathLike,
    *,
    dtype: DTypeLike | None = None,
    target_name: str | None = None,
) -> None:
    """Writes EAGLE-3, DFlash or DSpark in speculators' layout, for `load_drafter` and for vLLM.

    An earlier save is replaced whole, or stays whole if this one fails. Any other checkpoint in
    `folder` is refused.

    Args:
        drafter: Its network and its `length` are stored.
        folder: Created if need be.
        dtype: What to store the weights as; their own dtype if None.
        target_name: The target's hub name or folder, from which speculators and vLLM load it.
    """
    network = trainable_network(drafter)
    if not isinstance(target_name, str | None):
        raise TypeError(f"target_name must be a string or None; got {type(target_name).__name__}")
    stored = as_dtype(network.dtype if dtype is None else dtype)
    save_network(network, drafter.length, Path(folder).expanduser().resolve(), stored, target_name)


def toy_drafter(kind: Literal["eagle", "block"]) -> EagleDrafter | BlockDrafter:
    """EAGLE-3 or DSpark, trained for the target of `toy_pair`."""
    if kind not in ("eagle", "block"):
        raise ValueError(f"kind must be 'eagle' or 'block'; got {kind!r}")
    drafter = load_attached(TOY_DRAFTERS / kind, toy_pair()[0], progress=False)
    assert isinstance(drafter, EagleDrafter | BlockDrafter)
    return drafter


def trainable_network(drafter: object) -> EagleNetwork | BlockNetwork:
    """That of the argument `drafter`, or an error."""
    network = drafter.network if isinstance(drafter, EagleDrafter | BlockDrafter) else None
    if not isinstance(network, EagleNetwork | BlockNetwork):
        raise TypeError(
            "drafter must be a BlockDrafter, or an EagleDrafter with an EagleNetwork; "
            f"got {type(network or drafter).__name__}"
        )
    return network


def with_heads(heads: MedusaHeads | RecurrentHead) -> AttachedDrafter:
    return MedusaDrafter(heads) if isinstance(heads, MedusaHeads) else RecurrentDrafter(heads)
