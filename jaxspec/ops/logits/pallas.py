"""The operations on the Pallas kernels, which take flat rows and plain arrays."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.rows import flatten_rows, unflatten_rows
from jaxspec.core.keys import REQUEST_TAG, Role, role_tag
from jaxspec.core.verifier import Verdict
from jaxspec.ops.logits.types import (
    Candidates,
    ChainDrafts,
    Cutoff,
    Ending,
    LogitRows,
    Sample,
    Seeds,
    TreeDrafts,
)
from jaxspec.ops.logits.xla.candidates import best_kept
from pallas_kernels.logits import (
    candidates,
    cutoff,
    entropy,
    noise,
    siblings,
    stages,
    summary,
    verify,
)
from pallas_kernels.logits import draw as drawing
from pallas_kernels.logits.kept import Prefix
from pallas_kernels.logits.residual import Side
from pallas_kernels.logits.sources import Filters, Source

_VERIFYING_TAGS = role_tag(Role.ACCEPT), role_tag(Role.RESIDUAL)


def summarise(rows: LogitRows, *, details: bool = True, entropy: bool = False) -> summary.Summary:
    """The summary that `rows` carry, or else a new one."""
    return rows.summary or summary.summarise(
        [_source(rows)], vocab_size=rows.size, details=details, moments=entropy
    )


def find_cutoff(rows: LogitRows, *, details: bool) -> Cutoff:
    return _as_cutoff(_side(rows, details).cutoffs, rows.shape)


def draw(rows: LogitRows, seeds: Seeds, *, details: bool) -> tuple[Sample, Cutoff | None]:
    drawn, found = drawing.draw(
        _source(rows),
        summarise(rows, details=details),
        _seeds(seeds, rows.shape),
        tag=role_tag(Role.TOKEN),
        vocab_size=rows.size,
        details=details,
    )
    found = found and _as_cutoff(found, rows.shape)
    return Sample(*unflatten_rows(drawn, rows.shape), kept=found and found.kept), found


def select_sorted(rows: LogitRows, *, limit: int) -> Candidates:
    if limit > candidates.MAX_LIMIT:
        return best_kept(rows, find_cutoff(rows, details=True), limit)
    source, chunks = _source(rows), summarise(rows)
    best = candidates.select_sorted(source, chunks, vocab_size=rows.size, limit=limit)
    return Candidates(*unflatten_rows(best, rows.shape))


def entropies(rows: LogitRows, cutoff: Cutoff) -> tuple[Array, Array]:
    kept = jax.tree.map(jnp.ravel, (cutoff.value, cutoff.index, cutoff.mass, cutoff.kept))
    source, chunks = _source(rows), summarise(rows, entropy=True)
    filtered, tempered = entropy.entropies(source, chunks, Prefix(*kept), vocab_size=rows.size)
    return unflatten_rows((filtered, tempered), rows.shape)


def verify_chain(
    target: LogitRows,
    draft: LogitRows,
    chain: ChainDrafts,
    seeds: Seeds,
    *,
    as_block: bool,
    details: bool,
) -> tuple[Verdict, Cutoff | None]:
    rows = target.shape[:-1]
    threshold = None if chain.threshold is None else _compact(chain.threshold, rows, jnp.float32)
    count, address = _compact(chain.count, rows, jnp.int32), _seeds(seeds, rows)
    flat = verify.ChainRefs(flatten_rows(chain.tokens, rows), count, threshold)
    if (
        not details
        and _are_alike(target, draft)
        and stages.is_worthwhile(target.logits, draft.logits)
    ):
        sources, tag = [_source(target), _source(draft)], _VERIFYING_TAGS[0]
        p, q, flat = stages.read_in_stages(
            sources, flat, address, tag=tag, size=target.size, as_block=as_block
        )
    else:
        p, q = _sides(target, draft, details)
    verdicts = verify.verify(p, q, flat, address, tags=_VERIFYING_TAGS, as_block=as_block)
    verdict = Verdict(**unflatten_rows(verdicts, rows)._asdict())
    return verdict, _as_cutoff(p.cutoffs, target.shape) if details else None


def verify_tree(
    target: LogitRows, draft: LogitRows, tree: TreeDrafts, seeds: Seeds, *, details: bool
) -> tuple[Ending, Cutoff]:
    rows, sides = target.shape[:-1], _sides(target, draft, details)
    flat = siblings.TreeRefs(flatten_rows(tree.tokens, rows), flatten_rows(tree.parents, rows))
    ending = siblings.walk_tree(*sides, flat, _seeds(seeds, rows), tags=_VERIFYING_TAGS)
    return Ending(*unflatten_rows(ending, rows)), _as_cutoff(sides[0].cutoffs, target.shape)


def _side(rows: LogitRows, details: bool) -> Side:
    """The rows as the verifying kernels take them: with their cutoffs and chunks' maxima."""
    chunks = summarise(rows, details=details)
    found = cutoff.find_cutoffs([_source(rows)], chunks, vocab_size=rows.size, details=details)
    return _as_side(rows, found, chunks, first=0)


def _sides(target: LogitRows, draft: LogitRows, details: bool) -> tuple[Side, Side]:
    """`_side` of the target and of the draft, in shared launches if possible."""
    if not _are_alike(target, draft):
        return _side(target, details), _side(draft, details=False)
    sources, size = [_source(target), _source(draft)], target.size
    chunks = summary.summarise(sources, vocab_size=size, details=details)
    found = cutoff.find_cutoffs(sources, chunks, vocab_size=size, details=details)
    first_draft = math.prod(target.shape)
    return _as_side(target, found, chunks, 0), _as_side(draft, found, chunks, first_draft)


def _are_alike(target: LogitRows, draft: LogitRows) -> bool:
    """Whether the target's and the draft's rows can share their launches."""
    kinds = {(each.logits.shape[-1], each.logits.dtype, each.size) for each in (target, draft)}
    return len(kinds) == 1 and not target.summary


def _as_side(rows: LogitRows, found: cutoff.Cutoffs, chunks: summary.Summary, first: int) -> Side:
    logits = flatten_rows(rows.logits, rows.shape[:-1])
    return Side(logits, found, [chunks.maxima], rows.size, first, strides=(logits.shape[1], 1))


def _as_cutoff(found: cutoff.Cutoffs, rows: tuple[int, ...]) -> Cutoff:
    fields = {name: value for name, value in found._asdict().items() if name != "scale"}
    return Cutoff(**jax.tree.map(lambda array: array[: math.prod(rows)].reshape(rows), fields))


def _source(rows: LogitRows) -> Source:
    filters = Filters(
        temperature=_compact(rows.params.temperature, rows.shape, jnp.float32),
        top_k=_compact(rows.params.top_k, rows.shape, jnp.int32),
        top_p=_compact(rows.params.top_p, rows.shape, jnp.float32),
        min_p=_compact(rows.params.min_p, rows.shape, jnp.float32),
    )
    return Source(flatten_rows(rows.logits, rows.shape), filters)


def _seeds(seeds: Seeds, rows: tuple[int, ...]) -> noise.SeedRefs:
    position = _compact(seeds.position, rows, jnp.int32)
    return noise.SeedRefs(
        seeds.words.reshape(-1, 2), position, REQUEST_TAG if seeds.by_index else None
    )


def _compact(value: ArrayLike, rows: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A vector with an entry for each run of rows. Broadcasting would cost a launch of its own."""
    shape = list(jnp.shape(value))
    while shape and shape[-1] == 1:
        shape.pop()
    return per_row("value", jnp.reshape(value, shape), rows[: len(shape)], dtype).reshape(-1)
