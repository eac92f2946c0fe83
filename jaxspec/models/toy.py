"""The byte-level target and draft that ship with the package."""

from pathlib import Path

from jaxspec.models.loading import load_model
from jaxspec.models.transformer import Transformer

_WEIGHTS = Path(__file__).parent / "toy_weights"


def toy_pair() -> tuple[Transformer, Transformer]:
    """A small target and a draft distilled from it, in float32, with no download.

    Both read and write UTF-8 bytes (see `ByteTokenizer`), up to 512 of them, and have no EOS.
    They were trained on Python's reference manual and standard library.
    """
    target, draft = (load_model(_WEIGHTS / name, progress=False) for name in ("target", "draft"))
    return target, draft
