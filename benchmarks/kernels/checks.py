"""Holds every row of every timed result to the tests' float64 oracle."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxspec as js
from benchmarks.kernels.cases import LIMIT, Case
from benchmarks.kernels.inputs import Inputs, picks, pool
from tests import oracle


class _Ranked(NamedTuple):
    """The rows of a pool."""

    logits: np.ndarray
    ranks: np.ndarray  # Of each id.
    masses: np.ndarray  # Of the best token, the best two and so on, at temperature 1.


def prepare_oracle(cases: list[Case]) -> None:
    """All rows come from small pools, so the oracle sorts each only once."""
    pools = {(case.rows, case.vocab_size, case.dtype) for case in cases}
    settings = {(case.rows, case.vocab_size, case.dtype, case.setting) for case in cases}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda key: _ranked(*key), pools))
        list(threads.map(lambda key: _kept_range(*key), settings))


def check(case: Case, inputs: list[Inputs], results: list[js.PyTree]) -> None:
    """Raises AssertionError unless the results agree with the oracle."""
    ranked = _ranked(case.rows, case.vocab_size, case.dtype)
    least, most = _kept_range(case.rows, case.vocab_size, case.dtype, case.setting)
    nodes = picks(len(inputs), case.batch, case.nodes, len(least))
    rows = nodes[..., 0]
    if case.step == "mask":
        bounds = jnp.asarray(ranked.ranks), least, most
        for call, result, its_rows in zip(inputs, results, rows, strict=True):
            assert _is_masked(call.logits, result, its_rows, *bounds), case
        return

    result = jax.tree.map(lambda *parts: np.stack(parts), *jax.device_get(results))
    if case.step == "score":
        tokens = np.array([call.tokens for call in inputs])
        # The number kept may be any in its range.
        low, high = (
            ranked.logits[rows, tokens] - np.log(ranked.masses[rows, n[rows] - 1])
            for n in (most, least)
        )
        assert np.all((low - 1e-4 <= result.logprobs) & (result.logprobs <= high + 1e-4)), case
        return
    assert result.ok.all(), case
    tokens = result.tokens.reshape(*rows.shape, -1)
    if case.nodes > 1:
        nodes = np.take_along_axis(nodes, result.path, axis=-1)
    ranks, slots = ranked.ranks[nodes, tokens], np.arange(tokens.shape[-1])
    assert np.all((tokens == -1) | (ranks < most[nodes])), case
    if case.nodes > 1:
        accepted, drafts = (
            result.num_accepted[..., None],
            np.array([call.tokens for call in inputs]),
        )
        has_root = drafts.shape[-1] == case.nodes
        drafts = np.take_along_axis(drafts, result.path[..., 1:] - (not has_root), axis=-1)
        assert np.all((tokens >= 0) == (slots <= accepted)), case
        assert np.all((tokens[..., :-1] == drafts) | (slots[:-1] >= accepted)), case
        return
    assert np.all(tokens[..., 0] >= 0), case
    if result.kept is None:
        return
    assert np.all((least[rows] <= result.kept) & (result.kept <= most[rows])), case
    mass = ranked.masses[rows, result.kept - 1][..., None]
    wanted = np.exp(ranked.logits[nodes, tokens]) / mass
    if case.step == "candidates":
        listed = slots < np.minimum(result.kept, LIMIT)[..., None]
        assert np.all(np.where(listed, ranks == slots, tokens == -1)), case
        np.testing.assert_allclose(result.probs, wanted * listed, rtol=1e-4, err_msg=str(case))
    else:
        np.testing.assert_allclose(
            result.logprobs, np.log(wanted[..., 0]), rtol=0, atol=1e-4, err_msg=str(case)
        )


@jax.jit
def _is_masked(
    logits: Array, masked: Array, rows: Array, ranks: Array, least: Array, most: Array
) -> Array:
    kept = (masked == logits) & (ranks[rows] < most[rows, None])
    dropped = (masked == -jnp.inf) & (ranks[rows] >= least[rows, None])
    return jnp.all(kept | dropped)


@functools.cache
def _ranked(kind: str, size: int, dtype: str) -> _Ranked:
    logits = np.asarray(pool(kind, size, dtype)[0], np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    order, ranks = (
        np.stack([oracle.ranking(row) for row in logits]),
        np.empty(logits.shape, "int32"),
    )
    np.put_along_axis(ranks, order, np.arange(size), axis=1)
    return _Ranked(logits, ranks, np.exp(np.take_along_axis(logits, order, axis=1)).cumsum(axis=1))


@functools.cache
def _kept_range(
    kind: str, size: int, dtype: str, setting: tuple[float, int, float, float]
) -> np.ndarray:
    """How many tokens of each row must be kept, and how many may be."""
    return np.array(
        [oracle.kept_range(row, *setting) for row in _ranked(kind, size, dtype).logits]
    ).T
