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
from jaxspec.models.whole_pass import real_logits

ROWS = 3
BLOCK = 5
_LONGEST_CHUNK = 128


class Pass(NamedTuple):
    """A block that has run.

    Attributes:
        tokens: Those of the pending nodes before the block, then its own.
        pending: What the model would commit for those nodes.
        logits: At the block's own nodes.
        sequences: By row and node, all tokens from the start of the sequence to that node.
    """

    tokens: np.ndarray
    pending: PyTree
    logits: np.ndarray
    sequences: list[list[list[int]]]


class Probe:
    """A model's cache, beside the tokens that it should hold."""

    def __init__(
        self, model: Model, reference: Callable[[Array], AnyArray] | None, rows: int, capacity: int
    ) -> None:
        self.model, self.rows, self._capacity = model, rows, capacity
        self._reference = reference or self._full_pass
        self._cache = model.init_cache(rows, capacity)
        self._committed: list[list[int]] = [[] for _ in range(rows)]

    def prefill(self, tokens: np.ndarray) -> Pass:
        """Commits nearly all of `tokens` in chunks. The result has a few nodes of each chunk.

        Each row commits fewer of the first chunk than the row before it, so that the rows' later
        chunks start at different positions.
        """
        num_chunks = -(-tokens.shape[1] // _LONGEST_CHUNK)
        size, rows = tokens.shape[1] // num_chunks, np.arange(self.rows)
        nodes = np.linspace(0, size - 1, BLOCK).astype(np.int32)
        starts, logits, ends = np.zeros((self.rows, 1), np.int32), [], []
        for chunk in range(num_chunks):
            count = size - 3 * rows * (chunk == 0)
            positions = starts + np.arange(size, dtype=np.int32)
            inputs = map(jnp.array, (tokens[rows[:, None], positions], starts, count, nodes))
            found, self._cache = _prefill_chunk(self.model, self._cache, *inputs)
            logits.append(found)
            ends.append(positions[:, nodes] + 1)
            starts = starts + count[:, None]
        self._committed = [tokens[row, : starts[row, 0]].tolist() for row in rows]
        sequences = [[tokens[row, :end].tolist() for end in np.hstack(ends)[row]] for row in rows]
        return Pass(tokens, None, np.concatenate(logits, axis=1), sequences)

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
        block = Block(jnp.array(tokens), jnp.array(positions), jnp.array([mask] * self.rows))
        logits, pending = _forward(self.model, self._cache, block, earlier and earlier.pending)
        return Pass(nodes, pending, np.asarray(logits), sequences)

    def commit(self, done: Pass, paths: list[list[int]]) -> None:
        """Commits one path of each row."""
        width = min(BLOCK, done.tokens.shape[1])
        nodes = jnp.array([path + [-1] * (width - len(path)) for path in paths])
        count = jnp.array([len(path) for path in paths])
        self._cache = _commit(self.model, self._cache, done.pending, nodes, count)
        for held, row, path in zip(self._committed, done.tokens, paths, strict=True):
            held += row[path].tolist()

    def expected(self, done: Pass) -> np.ndarray:
        """The logits of each node, from a full pass over a sequence that it is part of."""
        texts = [[text[: self._capacity] for text in row] for row in done.sequences]
        by_node = list(zip(*texts, strict=True))
        wanted = np.empty_like(done.logits)
        waiting = list(range(len(by_node)))
        while waiting:  # The pass for one node serves its ancestors too.
            longest = by_node[waiting[-1]]
            served = [node for node in waiting if all(map(_is_prefix, by_node[node], longest))]
            last = np.array([[len(row[node]) - 1 for node in served] for row in texts])
            logits = self._reference_logits(longest)[np.arange(self.rows)[:, None], last]
            wanted[:, served] = np.asarray(logits, np.float32)[..., : self.model.vocab_size]
            waiting = [node for node in waiting if node not in served]
        return wanted

    def first_tokens(self, tokens: np.ndarray) -> Pass:
        """A full pass over `[B, T]` of any size, cut to the cache's rows and capacity."""
        kept = np.s_[: self.rows, : self._capacity]
        logits = np.asarray(self._full_pass(jnp.array(tokens)))[kept]
        sequences = [[row[: end + 1] for end in range(len(row))] for row in tokens[kept].tolist()]
        return Pass(tokens[kept], None, logits, sequences)

    def _reference_logits(self, texts: tuple[list[int], ...]) -> np.ndarray:
        tokens = np.zeros((self.rows, self._capacity), np.int32)
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text
        logits = np.asarray(self._reference(jnp.array(tokens)))
        if logits.shape[:-1] != tokens.shape:
            raise ValueError(f"reference must return logits [B, T, V]; got {logits.shape}")
        return logits

    def _full_pass(self, tokens: Array) -> Array:
        return _logits(self.model, *causal_inputs(self.model, tokens))


def _is_prefix(part: list[int], whole: list[int]) -> bool:
    return whole[: len(part)] == part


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
    for rows in (ROWS, 2 * ROWS + 1):  # At one batch size, another axis might match by chance.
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
def _logits(model: Model, cache: PyTree, block: Block) -> Array:
    return real_logits(model, model.forward(cache, block, None).hidden)


@jit
def _prefill_chunk(
    model: Model, cache: PyTree, tokens: Array, starts: Array, count: Array, nodes: Array
) -> tuple[Array, PyTree]:
    """The logits at `nodes`, and the cache with `count` more tokens a row."""
    chain = causal_block(tokens)
    output = model.forward(cache, Block(tokens, starts + chain.positions, chain.mask), None)
    cache = model.commit(cache, output.pending, chain.positions, count)
    return real_logits(model, output.hidden[:, nodes]), cache


@jit
def _forward(model: Model, cache: PyTree, block: Block, pending: PyTree) -> tuple[Array, PyTree]:
    output = model.forward(cache, block, pending)
    logits = real_logits(model, output.hidden)
    if pending is None:
        return logits, output.pending
    return logits, jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), pending, output.pending)


@jit
def _commit(model: Model, cache: PyTree, pending: PyTree, nodes: Array, count: Array) -> PyTree:
    return model.commit(cache, pending, nodes, count)
