"""The names of what users pass in.

- A parameter that a user fills takes one of these, or a class or protocol of ours. So does that of
  a private function which checks it; a check that takes anything says `object`.
- An array that has been checked takes a jaxtyping shape, such as `Float[Array, "B V"]`.
- A dataclass that converts its fields gives them the stored type, and declares an `__init__` that
  takes these, so that reading a field needs no narrowing. It converts them in `__post_init__`,
  which a user's dataclass inherits.

The tests enforce shapes and return types at run time. They leave the types of other parameters to
pyright, so bad input reaches the library's own messages, in the tests as elsewhere.
"""

import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import jax
import numpy as np

AnyArray: TypeAlias = jax.Array | np.ndarray
"""An array of JAX or NumPy."""

KeyLike: TypeAlias = AnyArray
"""One key or an array of keys, from `jax.random.key` or `jax.random.PRNGKey`."""

IntLike: TypeAlias = int | np.integer
"""An integer that is known on the host, such as one that decides a shape."""

FloatLike: TypeAlias = float | np.floating | np.integer
"""A real number that is known on the host."""

PerRow: TypeAlias = FloatLike | AnyArray | Sequence[FloatLike | AnyArray | Sequence[FloatLike]]
"""A real number for all rows, or one for each. It may be traced."""

PerRowInt: TypeAlias = IntLike | AnyArray | Sequence[IntLike | AnyArray | Sequence[IntLike]]
"""An integer for all rows, or one for each. It may be traced."""

PerRowBool: TypeAlias = (
    bool | np.bool_ | AnyArray | Sequence[bool | np.bool_ | AnyArray | Sequence[bool]]
)
"""A boolean for all rows, or one for each. It may be traced."""

FloatArrayLike: TypeAlias = (
    AnyArray | Sequence[FloatLike | AnyArray | Sequence[FloatLike | AnyArray | Sequence[FloatLike]]]
)
"""Real numbers, such as logits, in an array or in nested lists."""

IntArrayLike: TypeAlias = (
    AnyArray | Sequence[IntLike | AnyArray | Sequence[IntLike | AnyArray | Sequence[IntLike]]]
)
"""Integers, such as token ids or a tree's parents, in an array or in nested lists."""

BoolArrayLike: TypeAlias = (
    AnyArray | Sequence[bool | AnyArray | Sequence[bool | AnyArray | Sequence[bool]]]
)
"""A mask, in an array or in nested lists."""

TokenIds: TypeAlias = AnyArray | Sequence[IntLike | AnyArray]
"""The ids of one sequence."""

Prompts: TypeAlias = AnyArray | Sequence[TokenIds]
"""Lists of ids, an array `[B, T]`, or a tuple of such an array and its rows' lengths `[B]`."""

Backend: TypeAlias = Literal["auto", "xla", "pallas"] | str
"""`"auto"`, `"xla"` or `"pallas"`; see `backend_info`. It is checked when the call is made."""

VocabAxis: TypeAlias = str | tuple[str, ...] | None
"""Inside `shard_map`, the mesh axis or axes that the vocabulary is split along."""

PathLike: TypeAlias = str | os.PathLike[str]
"""A path, as a string or a `pathlib.Path`."""

PyTree: TypeAlias = Annotated[Any, "pytree"]
"""A pytree that only its owner looks into: a cache, weights, a drafter's or processor's state."""

JsonValue: TypeAlias = Annotated[Any, "JSON"]
"""Whatever a file put under a key. Its reader checks it."""
JsonObject: TypeAlias = dict[str, JsonValue]
