"""The byte-level target, draft and heads that ship with the package."""

from pathlib import Path
from typing import cast

from jaxspec.checkpoints.head_files import load_heads
from jaxspec.checkpoints.loading import load_model
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.network.transformer import Transformer

_FOLDER = Path(__file__).parent
TOY_FOLDERS = {
    "target": _FOLDER / "toy_weights/target",
    "draft": _FOLDER / "toy_weights/draft",
    "medusa": _FOLDER / "toy_heads/medusa",
    "recurrent": _FOLDER / "toy_heads/recurrent",
    "eagle": _FOLDER / "toy_drafters/eagle",
    "block": _FOLDER / "toy_drafters/block",
}


def toy_pair() -> tuple[Transformer, Transformer]:
    """A small target and a draft distilled from it, in float32, with no download.

    Both read and write UTF-8 bytes (see `ByteTokenizer`), up to 512 of them, and have no EOS.
    They were trained on Python's reference manual and standard library.
    """
    target, draft = (
        load_model(TOY_FOLDERS[name], "float32", progress=False) for name in ("target", "draft")
    )
    return target, draft


def toy_heads() -> tuple[MedusaHeads, RecurrentHead]:
    """Four Medusa heads and a recurrent head, distilled from the target of `toy_pair`."""
    target = load_model(TOY_FOLDERS["target"], "float32", progress=False)
    medusa, recurrent = (load_heads(TOY_FOLDERS[name], target) for name in ("medusa", "recurrent"))
    return cast(MedusaHeads, medusa), cast(RecurrentHead, recurrent)
