"""The parameters of a draw."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import check_per_row, per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.types import FloatLike, IntLike, PerRow, PerRowInt

_Real: TypeAlias = PerRow | Sequence[FloatLike | None] | None
_Integer: TypeAlias = PerRowInt | Sequence[IntLike | None] | None
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class _Changes(TypedDict, total=False):
    temperature: _Real
    top_k: _Integer
    top_p: _Real
    min_p: _Real


@pytree
@dataclass(frozen=True, init=False)
class SamplingParams:
    """How logits become a distribution: temperature, then top-k, top-p and min-p.

    Each field is a scalar or has one value a row, and is traced: a new value never recompiles.
    `None` turns a filter off, and is stored as the number that does. A scalar stays a Python number
    until it is traced; processors, drafters and verifiers always get arrays.

    Attributes:
        temperature: Divides the logits. 0 is argmax.
        top_k: Keeps exactly this many tokens, the lower id first on a tie. Off if 0 or less.
        top_p: Keeps the shortest prefix that holds this share of the mass that top-k kept.
            Off if 1; argmax if 0.
        min_p: Keeps tokens at least this many times as likely as the best one. Off if 0.
    """

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array

    def __init__(
        self,
        temperature: PerRow | Sequence[FloatLike | None] | None = 1.0,
        top_k: PerRowInt | Sequence[IntLike | None] | None = None,
        top_p: PerRow | Sequence[FloatLike | None] | None = None,
        min_p: PerRow | Sequence[FloatLike | None] | None = None,
    ) -> None:
        given = (temperature, top_k, top_p, min_p)
        for (name, off), value in zip(_OFF.items(), given, strict=True):
            if isinstance(value, list | tuple):
                value = [off if each is None else each for each in value]
            vars(self)[name] = off if value is None else setting(name, value, type(off))
        require(
            "temperature", self.temperature, lambda t: (t >= 0) & (t < np.inf), "finite and >= 0"
        )
        for name in ("top_p", "min_p"):
            require(name, getattr(self, name), lambda p: (p >= 0) & (p <= 1), "from 0 to 1")

    def replace(self, **changes: Unpack[_Changes]) -> "SamplingParams":
        """A copy with some fields changed."""
        return replace(self, **changes)

    def without_filters(self) -> "SamplingParams":
        """The temperature alone: what to sample with after `mask_logits`."""
        return SamplingParams(self.temperature)

    def broadcast(self, rows: tuple[int, ...]) -> "SamplingParams":
        """A copy whose fields all have shape `rows`; `[B]` values serve `[B, N]` rows."""
        dtypes = (jnp.float32, jnp.int32, jnp.float32, jnp.float32)
        values = [
            per_row(field.name, getattr(self, field.name), rows, dtype)
            for field, dtype in zip(fields(self), dtypes, strict=True)
        ]
        return jax.tree.unflatten(jax.tree.structure(self), values)


def as_params(name: str, value: SamplingParams | None) -> SamplingParams:
    """`value`, with None standing for the defaults."""
    if value is None:
        return SamplingParams()
    if not isinstance(value, SamplingParams):
        raise TypeError(f"{name} must be a SamplingParams or None; got {type(value).__name__}")
    return value


def check_params(params: SamplingParams, rows: tuple[int, ...]) -> None:
    """Raises ValueError unless every field is a scalar or has one value a row."""
    for field in fields(params):
        check_per_row(field.name, getattr(params, field.name), rows)
