"""The byte-level target, draft and heads that ship with the package."""

from pathlib import Path
from typing import cast

from jaxspec.checkpoints.head_files import load_heads
from jaxspec.checkpoints.loading import load_model
from jaxspec.models.drafting.heads import MedusaHeads, RecurrentHead
from jaxspec.models.network.transformer import Transformer

_WEIGHTS = Path(__file__).parent / "toy_weights"
_HEADS = Path(__file__).parent / "toy_heads"
TOY_DRAFTERS = Path(__file__).parent / "toy_drafters"


def toy_pair() -> tuple[Transformer, Transformer]:
    """A small target and a draft distilled from it, in float32, with no download.

    Both read and write UTF-8 bytes (see `ByteTokenizer`), up to 512 of them, and have no EOS.
    They were trained on Python's reference manual and standard library.
    """
    target, draft = (load_model(_WEIGHTS / name, progress=False) for name in ("target", "draft"))
    return target, draft


def toy_heads() -> tuple[MedusaHeads, RecurrentHead]:
    """Four Medusa heads and a recurrent head, distilled from the target of `toy_pair`."""
    target = load_model(_WEIGHTS / "target", progress=False)
    medusa, recurrent = (load_heads(_HEADS / name, target) for name in ("medusa", "recurrent"))
    return cast(MedusaHeads, medusa), cast(RecurrentHead, recurrent)
