"""Real text that every Python installation has: its reference manual and standard library."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

_HELD_OUT_EVERY = 20
# The manual is a twentieth of the text. Repeating it teaches prose as well as code.
_MANUAL_REPEATS = 3
_SKIPPED_FOLDERS = {"dist-packages", "site-packages", "encodings", "pydoc_data", "test", "tests"}


class Corpus(NamedTuple):
    """UTF-8 bytes, split by whole documents."""

    train: np.ndarray
    held_out: np.ndarray


def python_corpus() -> Corpus:
    """The manual's topics and the library's modules, with every twentieth of each held out."""
    manual = [topics[name].encode() for name in sorted(topics)]
    root = Path(sysconfig.get_path("stdlib"))
    paths = [*root.glob("*.py"), *root.glob("*/*.py")]
    library = [
        path.read_bytes() for path in sorted(paths) if path.parent.name not in _SKIPPED_FOLDERS
    ]
    held_out = manual[::_HELD_OUT_EVERY] + library[::_HELD_OUT_EVERY]
    # Some topics are quoted whole in others, which would leak them into training.
    manual = [text for text in manual if not any(held in text for held in held_out if held)]
    del library[::_HELD_OUT_EVERY]
    return Corpus(_join(manual * _MANUAL_REPEATS + library), _join(held_out))


def _join(documents: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"\n\n".join(documents), np.uint8)
