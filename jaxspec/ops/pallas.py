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
from pallas_kernels.sources import Filters, Source


def find_cutoff(
    logits: Float[Array, "*R V"], params: SamplingParams, *, vocab_size: int, details: bool
) -> Cutoff:
    found, _ = _cutoffs([_source(logits, params)], vocab_size, details)
    return _as_cutoff(found, logits.shape[:-1])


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
        _source(logits, params),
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
    best = candidates.select_sorted(_source(logits, params), vocab_size=vocab_size, limit=limit)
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
    target, draft = _source(logits, params), _source(drafts.logits, draft_params)
    alike = logits.shape[-1] == drafts.logits.shape[-1] and logits.dtype == drafts.logits.dtype
    together = alike and vocab_size == draft_vocab_size  # This halves the launches.
    found, maxima = _cutoffs([target, draft] if together else [target], vocab_size, details)
    draft_found = found if together else _cutoffs([draft], draft_vocab_size, details=False)[0]
    draft_first = len(target.logits) if together else 0
    threshold = None if drafts.threshold is None else _compact(drafts.threshold, rows, jnp.float32)
    verdicts = verifying.verify(
        verifying.Side(_flatten(logits, rows), found, vocab_size, 0),
        maxima,
        verifying.Side(_flatten(drafts.logits, rows), draft_found, draft_vocab_size, draft_first),
        verifying.Chain(
            _flatten(drafts.tokens, rows), _compact(drafts.count, rows, jnp.int32), threshold
        ),
        _seeds(seeds, rows),
        tags=(role_tag(Role.ACCEPT), role_tag(Role.RESIDUAL)),
    )
    verdict = Verdict(**_unflatten(verdicts, rows)._asdict())
    return verdict, _as_cutoff(found, logits.shape[:-1])


def _cutoffs(sources: list[Source], vocab_size: int, details: bool) -> tuple[cutoff.Cutoffs, Array]:
    """The rows' cutoffs, and the maxima of their chunks."""
    chunks = summary.summarise(sources, vocab_size=vocab_size, details=details)
    return cutoff.find_cutoffs(sources, chunks, vocab_size=vocab_size), chunks.maxima


def _as_cutoff(found: cutoff.Cutoffs, rows: tuple[int, ...]) -> Cutoff:
    fields = {name: value for name, value in found._asdict().items() if name != "scale"}
    return Cutoff(**jax.tree.map(lambda array: array[: math.prod(rows)].reshape(rows), fields))


def _source(logits: Array, params: SamplingParams) -> Source:
    rows = logits.shape[:-1]
    filters = Filters(
        temperature=_compact(params.temperature, rows, jnp.float32),
        top_k=_compact(params.top_k, rows, jnp.int32),
        top_p=_compact(params.top_p, rows, jnp.float32),
        min_p=_compact(params.min_p, rows, jnp.float32),
    )
    return Source(_flatten(logits, rows), filters)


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
