"""Drives a model through its protocol, while the host tracks which sequence each node ends."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import jit, standard_promotion
from jaxspec.core.jax_utils.rows import check_batch_first
from jaxspec.core.model import Block, Model, ModelOutput, causal_block, causal_inputs
from jaxspec.core.protocols import check_protocol
from jaxspec.core.types import AnyArray, PyTree

ROWS = 3
BLOCK = 5


class Pass(NamedTuple):
    """A block that has run. `tokens` and `pending` include those of the block before it."""

    tokens: np.ndarray
    pending: PyTree
    logits: np.ndarray
    sequences: list[list[list[int]]]


class Probe:
    """A model's cache, beside the tokens that it should hold."""

    def __init__(
        self, model: Model, reference: Callable[[Array], AnyArray] | None, capacity: int
    ) -> None:
        self._model, self._capacity = model, capacity
        self._reference = reference or self._full_pass
        self._cache = model.init_cache(ROWS, capacity)
        self._committed: list[list[int]] = [[] for _ in range(ROWS)]

    def forward(self, tokens: np.ndarray, parents: list[int], earlier: Pass | None = None) -> Pass:
        """Runs the last nodes of the tree `parents`, whose first are those of `earlier`."""
        paths: list[list[int]] = []
        for node, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent >= 0 else []), node])
        paths = paths[-tokens.shape[1] :]
        nodes = np.hstack([tokens] if earlier is None else [earlier.tokens, tokens])
        sequences = [
            [held + row[path].tolist() for path in paths]
            for held, row in zip(self._committed, nodes, strict=True)
        ]
        positions = [[len(sequence) - 1 for sequence in row] for row in sequences]
        mask = [[node in path for node in range(len(parents))] for path in paths]
        block = Block(jnp.array(tokens), jnp.array(positions), jnp.array([mask] * ROWS))
        logits, pending = _forward(self._model, self._cache, block, earlier and earlier.pending)
        return Pass(nodes, pending, np.asarray(logits), sequences)

    def commit(self, done: Pass, paths: list[list[int]]) -> None:
        """Commits one path of each row."""
        nodes = jnp.array([path + [-1] * (BLOCK - len(path)) for path in paths])
        count = jnp.array([len(path) for path in paths])
        self._cache = _commit(self._model, self._cache, done.pending, nodes, count)
        for held, row, path in zip(self._committed, done.tokens, paths, strict=True):
            held += row[path].tolist()

    def expected(self, done: Pass) -> np.ndarray:
        """The logits of each node, from a full pass over its sequence."""
        columns = []
        for sequences in zip(*done.sequences, strict=True):
            tokens = [(sequence + [0] * self._capacity)[: self._capacity] for sequence in sequences]
            logits = np.asarray(self._reference(jnp.array(tokens)), np.float32)
            if logits.shape[:-1] != (ROWS, self._capacity):
                raise ValueError(f"reference must return logits [B, T, V]; got {logits.shape}")
            last = [min(len(sequence), self._capacity) - 1 for sequence in sequences]
            columns.append(logits[np.arange(ROWS), last, : self._model.vocab_size])
        return np.stack(columns, axis=1)

    def first_logits(self, tokens: np.ndarray) -> np.ndarray:
        """From a pass over `[B, T]` of any size, as many rows and tokens as the cache has."""
        logits, _ = _forward(self._model, *causal_inputs(self._model, jnp.array(tokens)), None)
        return np.asarray(logits[:ROWS, : self._capacity])

    def _full_pass(self, tokens: Array) -> Array:
        cache = self._model.init_cache(ROWS, self._capacity)
        return _forward(self._model, cache, causal_block(tokens), None)[0]


@standard_promotion
def check_structure(model: Model, capacity: int) -> None:
    """Raises AssertionError if a member, a shape or a dtype breaks the protocol."""
    try:
        check_protocol("model", model, Model)
    except TypeError as error:
        raise AssertionError(str(error)) from None
    if (model.context_length or capacity) < capacity:
        raise ValueError(
            f"model.context_length must be at least {capacity}; got {model.context_length}"
        )
    for rows in (ROWS, 2 * ROWS + 1):  # With one size, another axis might match by chance.
        jax.eval_shape(lambda model, rows=rows: _check_shapes(model, rows, capacity), model)


def _check_shapes(model: Model, rows: int, capacity: int) -> None:
    def expect(holds: bool, rule: str, got: object) -> None:
        if not holds:
            raise AssertionError(f"{type(model).__name__} breaks the protocol: {rule}; got {got}")

    def describe(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{[*jnp.shape(leaf)]}", tree)

    cache = model.init_cache(rows, capacity)
    try:
        check_batch_first("the cache", cache, rows)
    except ValueError as error:
        raise AssertionError(f"{type(model).__name__} breaks the protocol: {error}") from None
    block = causal_block(jnp.zeros((rows, BLOCK), jnp.int32))
    output = model.forward(cache, block, None, layers=())
    expect(isinstance(output, ModelOutput), "forward must return a ModelOutput", type(output))
    parts = {"pending": output.pending, "hidden": output.hidden, "embed": model.embed(block.tokens)}
    for name, part in parts.items():
        by_node = all(leaf.shape[:2] == (rows, BLOCK) for leaf in jax.tree.leaves(part))
        expect(by_node, f"{name} must be [B, N, ...] = [{rows}, {BLOCK}, ...]", describe(part))
    shape = model.head(output.hidden).shape
    wide = shape[:-1] == (rows, BLOCK) and shape[-1] >= model.vocab_size
    expect(wide, f"head must give [B, N, V] with V >= vocab_size ({model.vocab_size})", shape)
    after = describe(model.commit(cache, output.pending, block.positions, block.positions[:, -1]))
    expect(after == describe(cache), f"commit must keep the cache's form, {describe(cache)}", after)


@jit
def _forward(model: Model, cache: PyTree, block: Block, pending: PyTree) -> tuple[Array, PyTree]:
    output = model.forward(cache, block, pending)
    logits = model.head(output.hidden)[..., : model.vocab_size].astype(jnp.float32)
    if pending is None:
        return logits, output.pending
    return logits, jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), pending, output.pending)


@jit
def _commit(model: Model, cache: PyTree, pending: PyTree, nodes: Array, count: Array) -> PyTree:
    return model.commit(cache, pending, nodes, count)
