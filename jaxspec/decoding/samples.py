"""Several samples of each prompt, in rows next to each other."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.types import KeyLike, PyTree
from jaxspec.decoding.state import DecodingState, jit_with_state


@functools.partial(jit_with_state, static_argnames="count")
def repeat_rows(state: DecodingState, count: int) -> DecodingState:
    """Each row `count` times over."""
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), state)


@jit_on_mesh(["keys"], static_argnames="num_samples")
def sample_keys(keys: KeyLike, num_samples: int) -> Array:
    """The keys of several samples of each request, next to each other."""
    return draw_keys(keys, jnp.arange(num_samples)[None], Role.SAMPLE).reshape(-1)


@contextlib.contextmanager
def explaining_samples(function: str, num_rows: int, settings: PyTree) -> Iterator[None]:
    """Adds the likely cause to an error, if a setting has an entry a prompt and not a row."""
    try:
        yield
    except ValueError as error:
        counts = (len(leaf) for leaf in jax.tree.leaves(settings) if jnp.ndim(leaf))
        count = next((n for n in counts if 1 < n < num_rows and num_rows % n == 0), None)
        if count is None:
            raise
        samples = num_rows // count
        raise ValueError(
            f"{error}. Unlike generate, {function} needs an entry for each sample, and output has "
            f"{num_rows} rows: if they are {count} prompts with num_samples={samples}, repeat "
            f"each entry {samples} times, as np.repeat(values, {samples}, axis=0) does"
        ) from error
