"""Finds where a kernel's results differ from its twin's."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxspec.cli.kernel_check.rows import Rows
from jaxspec.core.types import PyTree
from jaxspec.core.verifier import LOGPROB_FIELDS, Verdict
from jaxspec.ops import Sample

Run = Callable[[int], PyTree]  # A step's results at a turn.

_FALSE_ALARM = 1e-7  # For each of about a hundred comparisons.
_LOGPROB_TOLERANCE = 1e-4


def faults_in_values(kernel: Run, twin: Run, rows: Rows, tolerance: float) -> Iterator[str]:
    """For a step that draws nothing. Each row is tried under each setting."""
    for turn in range(len(rows.settings)):
        yield from _differences(kernel(turn), twin(turn), tolerance)


def faults_in_draws(kernel: Run, twin: Run, rows: Rows, draws: int) -> Iterator[str]:
    """For a step that gives a `Sample` or a `Verdict`: from about `draws` draws on each backend."""
    turns = np.arange(-(-draws // len(rows.logits)))
    found, wanted = (_stacked([run(turn) for turn in turns.tolist()]) for run in (kernel, twin))
    if any(_differences(kernel(0), jax.tree.map(lambda leaf: leaf[0], found), 0)):
        yield "one key gave two different results"
    if not found.ok.all():
        yield "a valid row was flagged"
    tokens, kinds = found.tokens, rows.kinds(turns)
    if tokens.min() < -1 or tokens.max() >= rows.logits.shape[-1]:
        yield "an id was out of range"
        return

    (depths, logits), (twin_depths, twin_logits) = (
        _last_draws(found, rows),
        _last_draws(wanted, rows),
    )
    for kind, setting in enumerate(rows.settings):
        own = kinds == kind
        if logits[own].min() < setting.floor:
            yield f"{setting.name}: a dropped token was drawn"
        if _unlike(logits[own], twin_logits[own]):
            yield f"{setting.name}: the tokens have another distribution"
        if _unlike(depths[own], twin_depths[own]):
            yield f"{setting.name}: the numbers of accepted drafts have another distribution"
    if found.logprobs is not None:
        temperatures = np.array([each.temperature or 1 for each in rows.settings])[kinds]
        sides = (
            _normalisers(found, logits, temperatures),
            _normalisers(wanted, twin_logits, temperatures),
        )
        yield from _differences(*sides, _LOGPROB_TOLERANCE)


def _differences(found: PyTree, wanted: PyTree, tolerance: float) -> Iterator[str]:
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True)
    for (path, ours), theirs in pairs:
        allowed = tolerance if jnp.issubdtype(ours.dtype, jnp.floating) else 0
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        wrong = ~np.isclose(ours, theirs, rtol=0, atol=allowed)
        if wrong.any():
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the result"
            yield f"{name} has {ours[wrong][0]:.7g} where the twin has {theirs[wrong][0]:.7g}"


def _stacked(results: list[Sample | Verdict]) -> Sample | Verdict:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(results))


def _last_draws(results: Sample | Verdict, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """`[turns, B]`: how many drafts came before each row's last token, and that token's logit."""
    if isinstance(results, Sample):
        tokens, depths = results.tokens, np.zeros_like(results.tokens)
        nodes = depths
    else:
        depths = np.asarray(results.num_accepted)
        tokens, nodes = (
            np.take_along_axis(np.asarray(each), depths[..., None], axis=-1)[..., 0]
            for each in (results.tokens, results.path)
        )
    return depths, rows.logits[np.arange(len(rows.logits)), nodes, tokens].astype(np.float64)


def _normalisers(results: Sample | Verdict, logits: np.ndarray, temperatures: np.ndarray) -> PyTree:
    """What is left of each log-prob without its token's logit is the same for all tokens."""
    scores = logits / temperatures, logits / temperatures, logits
    rest = {
        f"the normaliser of {name}": getattr(results, name) - score
        for name, score in zip(LOGPROB_FIELDS, scores, strict=True)
    }
    return rest | {"kept": getattr(results, "kept", None)}


def _unlike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    test = stats.ks_2samp(ours, theirs, method="asymp")
    return bool(test.pvalue < _FALSE_ALARM)  # pyright: ignore[reportAttributeAccessIssue]
