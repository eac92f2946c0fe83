"""The logits that the cases run on."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxspec as js
from benchmarks.kernels.cases import DRAFT_LENGTH, Case

CAPTURED = Path(__file__).parents[1] / "data" / "logits.npz"
_HOT = 1.5


class Inputs(NamedTuple):
    """The arguments of one call. Only verification has the last two."""

    key: Any
    logits: Array
    draft_logits: Array | None = None
    draft_tokens: Array | None = None


def count_calls(case: Case) -> int:
    """Calls follow each other in one `jit`, on buffers of their own."""
    return {1: 32, 8: 16}.get(case.batch, 4)


def make_inputs(case: Case) -> list[Inputs]:
    rows = _buffers(
        case.rows, case.batch, case.vocab_size, case.dtype, case.step == "accept", count_calls(case)
    )
    if case.step != "accept":
        return rows
    return [call._replace(draft_tokens=_draft(call, make_params(case))) for call in rows]


def abstract_inputs(case: Case) -> tuple[list[Inputs], js.SamplingParams]:
    """The shapes of a case's arguments."""
    shape, key = jax.ShapeDtypeStruct, jax.eval_shape(jax.random.key, 0)
    call: Any = key, shape((case.batch, case.vocab_size), case.dtype)
    if case.step == "accept":
        chains = [(case.batch, n, case.vocab_size) for n in (DRAFT_LENGTH + 1, DRAFT_LENGTH)]
        call = key, *(shape(chain, case.dtype) for chain in chains), shape(chains[1][:2], "int32")
    return [Inputs(*call)] * count_calls(case), make_params(case)


def make_params(case: Case) -> js.SamplingParams:
    return js.SamplingParams(
        *(jax.device_put(np.full(case.batch, value)) for value in case.setting)
    )


def picks(calls: int, batch: int, chain: bool, pool_size: int) -> np.ndarray:
    """Which row of the pool each call, request and node takes."""
    nodes = DRAFT_LENGTH + 1 if chain else 1
    return np.arange(calls * batch * nodes).reshape(calls, batch, nodes) * 37 % pool_size


@jax.jit
def _draft(call: Inputs, params: js.SamplingParams) -> Array:
    return js.sample(call.key, call.draft_logits, params, backend="xla").tokens


@functools.lru_cache(maxsize=2)
def _buffers(kind: str, batch: int, size: int, dtype: str, chain: bool, calls: int) -> list[Inputs]:
    target, draft = pool(kind, size, dtype)
    return [
        Inputs(jax.random.key(call), target[pick], draft[pick[:, :-1]])
        if chain
        else Inputs(jax.random.key(call), target[pick[:, 0]])
        for call, pick in enumerate(picks(calls, batch, chain, len(target)))
    ]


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
