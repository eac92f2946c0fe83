"""Finds tensors by their names within the language model, whatever it was saved inside."""

import re
from collections import Counter

import numpy as np

from jaxspec.checkpoints.tensors import Tensors

HEAD = "lm_head.weight"
_ROOT = re.compile(r"(base_model\.model\.)?((model|language_model|transformer)\.)*")


class BareNames:
    """`tensors`, under names such as `layers.0.mlp.up_proj.weight`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._stored = {_bare(key): key for key in tensors}
        roots = Counter(key.removesuffix(bare) for bare, key in self._stored.items())
        self._root = max(roots, key=roots.__getitem__, default="")

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def stored(self, key: str) -> str:
        """The name that `key` has in the files, or would have."""
        return self._stored.get(key, key if key == HEAD else self._root + key)

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._tensors.read(self.stored(key), shape)

    def rename(self, old: str, new: str) -> None:
        """Lets the names that begin with `old` begin with `new`."""
        self._stored = {re.sub(f"^{re.escape(old)}", new, k): v for k, v in self._stored.items()}

    def share(self, *keys: str) -> None:
        """Lets all `keys` stand for the one of them that is stored."""
        for key in filter(self.__contains__, keys):
            self._stored |= dict.fromkeys(keys, self._stored[key])

    def check_all_read(self, unused: re.Pattern[str]) -> None:
        """Raises if a tensor is left over whose name is not `unused`."""
        self._tensors.unread = {k for k in self._tensors.unread if not unused.fullmatch(_bare(k))}
        self._tensors.check_all_read()


def _bare(key: str) -> str:
    return _ROOT.sub("", key, count=1)
