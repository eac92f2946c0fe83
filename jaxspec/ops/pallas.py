"""The operations on the Pallas kernels, which take flat rows and plain arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxspec.core.checks import per_row
from jaxspec.core.keys import REQUEST_TAG, Role, role_tag
from jaxspec.core.params import SamplingParams
from jaxspec.core.verdict import Verdict
from jaxspec.ops.types import Candidates, Cutoff, Drafts, Sample, Seeds
from jaxspec.ops.xla.candidates import best_kept
from pallas_kernels import candidates, cutoff, noise, summary
from pallas_kernels import draw as drawing
from pallas_kernels import verify as verifying
from pallas_kernels.row import Filters


def find_cutoff(
    logits: Float[Array, "*R V"], params: SamplingParams, *, vocab_size: int, details: bool
) -> Cutoff:
    side, _ = _side(logits, params, vocab_size, details)
    return Cutoff(*_unflatten(side.cutoffs, logits.shape[:-1]))


def draw(
    logits: Float[Array, "*R V"],
    params: SamplingParams,
    seeds: Seeds,
    *,
    vocab_size: int,
    details: bool,
) -> Sample:
    rows = logits.shape[:-1]
    drawn = drawing.draw(
        _flatten(logits, rows),
        _filters(params, rows),
        _seeds(seeds, rows),
        tag=role_tag(Role.TOKEN),
        vocab_size=vocab_size,
        details=details,
    )
    return Sample(*_unflatten(drawn, rows))


def select_sorted(
    logits: Float[Array, "*R V"], params: SamplingParams, *, vocab_size: int, limit: int
) -> Candidates:
    rows = logits.shape[:-1]
    if limit > candidates.MAX_LIMIT:
        found = find_cutoff(logits, params, vocab_size=vocab_size, details=True)
        return best_kept(logits[..., :vocab_size], found, params.temperature, limit)
    best = candidates.select_sorted(
        _flatten(logits, rows), _filters(params, rows), vocab_size=vocab_size, limit=limit
    )
    return Candidates(*_unflatten(best, rows))


def verify(
    logits: Float[Array, "*R K1 V"],
    params: SamplingParams,
    drafts: Drafts,
    draft_params: SamplingParams,
    seeds: Seeds,
    *,
    vocab_size: int,
    draft_vocab_size: int,
    details: bool,
) -> tuple[Verdict, Cutoff]:
    rows = logits.shape[:-2]
    target, maxima = _side(logits, params, vocab_size, details)
    draft, _ = _side(drafts.logits, draft_params, draft_vocab_size, details=False)
    threshold = None if drafts.threshold is None else _compact(drafts.threshold, rows, jnp.float32)
    verdicts = verifying.verify(
        target._replace(logits=_flatten(logits, rows)),
        maxima,
        draft._replace(logits=_flatten(drafts.logits, rows)),
        verifying.Chain(
            _flatten(drafts.tokens, rows), _compact(drafts.count, rows, jnp.int32), threshold
        ),
        _seeds(seeds, rows),
        tags=(role_tag(Role.ACCEPT), role_tag(Role.RESIDUAL)),
        vocab_sizes=(vocab_size, draft_vocab_size),
    )
    verdict = Verdict(**_unflatten(verdicts, rows)._asdict())
    return verdict, Cutoff(*_unflatten(target.cutoffs, logits.shape[:-1]))


def _side(
    logits: Array, params: SamplingParams, vocab_size: int, details: bool
) -> tuple[verifying.Side, Array]:
    """The flat rows with their cutoffs, and the maxima of their chunks."""
    rows = logits.shape[:-1]
    logits, filters = _flatten(logits, rows), _filters(params, rows)
    chunks = summary.summarise(logits, filters.temperature, vocab_size=vocab_size, details=details)
    cutoffs = cutoff.find_cutoffs(logits, chunks, filters, vocab_size=vocab_size)
    return verifying.Side(logits, filters.temperature, cutoffs), chunks.maxima


def _filters(params: SamplingParams, rows: tuple[int, ...]) -> Filters:
    return Filters(
        temperature=_compact(params.temperature, rows, jnp.float32),
        top_k=_compact(params.top_k, rows, jnp.int32),
        top_p=_compact(params.top_p, rows, jnp.float32),
        min_p=_compact(params.min_p, rows, jnp.float32),
    )


def _seeds(seeds: Seeds, rows: tuple[int, ...]) -> noise.Seeds:
    position = _compact(seeds.position, rows, jnp.int32)
    return noise.Seeds(
        seeds.words.reshape(-1, 2), position, REQUEST_TAG if seeds.by_index else None
    )


def _compact(value: Any, rows: tuple[int, ...], dtype: Any) -> Array:
    """A vector with an entry for each run of rows. Broadcasting would cost a launch of its own."""
    shape = list(jnp.shape(value))
    while shape and shape[-1] == 1:
        shape.pop()
    return per_row("value", jnp.reshape(value, shape), rows[: len(shape)], dtype).reshape(-1)


def _flatten(array: Array, rows: tuple[int, ...]) -> Array:
    return array.reshape(math.prod(rows), *array.shape[len(rows) :])


def _unflatten(results: Any, rows: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda array: array.reshape(rows + array.shape[1:]), results)
