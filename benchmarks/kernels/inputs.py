"""The logits that the cases run on."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxspec as js
from benchmarks.kernels.cases import TREE, Case

CAPTURED = Path(__file__).parents[1] / "data" / "logits.npz"
_HOT = 1.5


class Inputs(NamedTuple):
    """The arguments of one call. `tokens` are the drafts, or those to score."""

    key: Array
    logits: Array
    draft_logits: Array | None = None
    tokens: Array | None = None


def count_calls(case: Case) -> int:
    """Calls follow each other in one `jit`, on buffers of their own."""
    return {1: 32, 8: 16}.get(case.batch, 4)


def make_inputs(case: Case) -> list[Inputs]:
    shape = case.batch, case.nodes, case.vocab_size
    rows = _buffers(case.rows, shape, case.dtype, count_calls(case))
    if not case.has_tokens:
        return rows
    return [call._replace(tokens=_tokens(call, make_params(case))) for call in rows]


def abstract_inputs(case: Case) -> tuple[list[Inputs], js.SamplingParams]:
    """The shapes of a case's arguments."""
    rows = jax.ShapeDtypeStruct((1, case.vocab_size), case.dtype)
    pick, params = np.zeros((case.batch, case.nodes), int), make_params(case)
    call = jax.eval_shape(_pick, jax.random.key(0), rows, rows, pick)
    if case.has_tokens:
        call = call._replace(tokens=jax.eval_shape(_tokens, call, params))
    return [call] * count_calls(case), params


def make_params(case: Case) -> js.SamplingParams:
    return js.SamplingParams(
        *(jax.device_put(np.full(case.batch, value)) for value in case.setting)
    )


def picks(calls: int, batch: int, nodes: int, pool_size: int) -> np.ndarray:
    """Which row of the pool each call, request and node takes."""
    return np.arange(calls * batch * nodes).reshape(calls, batch, nodes) * 37 % pool_size


@jax.jit
def _tokens(call: Inputs, params: js.SamplingParams) -> Array:
    """A draw from each row; in a tree, each node's children, without replacement."""
    logits = call.logits if call.draft_logits is None else call.draft_logits
    scores = js.mask_logits(logits, params, backend="xla") + jax.random.gumbel(
        call.key, logits.shape
    )
    if logits.shape[1:-1] != (len(TREE),):
        return scores.argmax(axis=-1)
    places = [TREE[:node].count(parent) for node, parent in enumerate(TREE)]
    return jax.lax.top_k(scores, max(places) + 1)[1][:, np.array(TREE), np.array(places)]


def _pick(key: Array, target: Array, draft: Array, pick: np.ndarray) -> Inputs:
    if pick.shape[1] == 1:
        return Inputs(key, target[pick[:, 0]])
    return Inputs(key, target[pick], draft[pick if pick.shape[1] == len(TREE) else pick[:, :-1]])


@functools.lru_cache(maxsize=2)
def _buffers(kind: str, shape: tuple[int, int, int], dtype: str, calls: int) -> list[Inputs]:
    target, draft = pool(kind, shape[2], dtype)
    chosen = picks(calls, *shape[:2], len(target))
    return [_pick(jax.random.key(call), target, draft, pick) for call, pick in enumerate(chosen)]


@functools.cache
def pool(kind: str, size: int, dtype: str) -> tuple[Array, Array]:
    """Aligned rows of a target and of a draft."""
    rng = np.random.default_rng(0)
    rows = _real(size)
    if kind == "hot":
        rows = rows / _HOT
    elif kind == "flat":
        rows = 2 * rng.standard_normal(rows.shape, np.float32)
    elif kind == "equal":
        rows = np.ones_like(rows)
    elif kind == "sorted":
        rows = np.sort(2 * rng.standard_normal(rows.shape, np.float32))
    elif kind == "sparse":
        rows = np.where(rng.random(rows.shape[1:]) < 0.01, rows, -np.inf)
    target, draft = jax.device_put(rows.astype(jnp.dtype(dtype)))
    return target, draft


@functools.cache
def _real(size: int) -> np.ndarray:
    """Captured rows, resized by repeating or dropping tokens of their lower half, and shuffled."""
    if not CAPTURED.exists():
        raise SystemExit(f"{CAPTURED} is missing: run `python -m benchmarks.capture_logits` first")
    with np.load(CAPTURED) as stored:
        pairs = np.stack([stored["target_bits"], stored["draft_bits"]]).view(jnp.bfloat16)
    pairs, rng = pairs.astype(np.float32), np.random.default_rng(0)

    def columns(row: np.ndarray) -> np.ndarray:
        upper, lower = np.array_split(np.argsort(-row), 2)
        kept = np.concatenate([upper, rng.permutation(lower)])[:size]
        return rng.permutation(np.concatenate([kept, rng.choice(lower, size - kept.size)]))

    return np.take_along_axis(pairs, np.stack([columns(row) for row in pairs[0]])[None], axis=-1)
