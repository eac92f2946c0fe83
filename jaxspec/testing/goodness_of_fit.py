"""Tests whether drawn outputs follow a model's distribution.

The possible outputs are enumerated in NumPy and float64, without the library's sampling, and put
into groups. Pearson's test then compares each group's count with its probability.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special, stats

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import bucket
from jaxspec.core.model import Block, Model, causal_inputs
from jaxspec.core.types import PyTree
from jaxspec.models.whole_pass import real_logits

# Logits or shares this close could come out in either order in float32.
_ROUNDING = 2e-4
_BATCH_SIZE = 32
SMALLEST_MEAN = 32
"""A group must expect this many samples, or the statistic is not close to chi-square."""

_CHOICES_SHOWN = 6


class Case(NamedTuple):
    """A request: `length` tokens after `prompt`, under these parameters and frequency penalty."""

    prompt: tuple[int, ...]
    length: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency: float = 0.0


class Group(NamedTuple):
    """The outputs that start with `prefix`, and go on with one of `choices` if there are any."""

    probability: float
    prefix: tuple[int, ...] = ()
    choices: np.ndarray | None = None


def enumerate_groups(
    model: Model, cases: Sequence[Case], floor: float = 0.5
) -> dict[Case, list[Group]]:
    """Splits each case's possible outputs as finely as groups of probability `floor` allow.

    A likely output is followed to its end. A group stays whole where rounding could move the
    next token's cutoff, so that no correct implementation is blamed for it.
    """
    width = bucket(max(len(case.prompt) + case.length for case in cases))
    width = min(width, model.context_length or width)
    groups: dict[Case, list[Group]] = {case: [] for case in cases}
    frontier = [(case, Group(1.0)) for case in groups]
    while frontier:
        batch, frontier = frontier[:_BATCH_SIZE], frontier[_BATCH_SIZE:]
        texts = [case.prompt + group.prefix for case, group in batch]
        for (case, group), logits in zip(batch, _next_logits(model, texts, width), strict=True):
            kept = _kept(logits, case, group.prefix)
            if kept is None:
                groups[case].append(group)
                continue
            for part in _split(group, *kept, floor):
                unfinished = part.choices is None and len(part.prefix) < case.length
                if unfinished and part.probability >= 2 * floor:
                    frontier.append((case, part))
                else:
                    groups[case].append(part)
    return groups


def _split(group: Group, tokens: np.ndarray, probs: np.ndarray, floor: float) -> Iterator[Group]:
    """Splits `group` by its next token. Rare tokens are pooled with their neighbours in rank."""
    mass, start = np.append(0, np.cumsum(group.probability * probs)), 0
    while start < len(tokens):
        end = int(np.searchsorted(mass, mass[start] + floor))
        if end > len(tokens) or mass[-1] - mass[end] < floor:
            end = len(tokens)
        probability = float(mass[end] - mass[start])
        if end == start + 1:
            yield Group(probability, (*group.prefix, int(tokens[start])))
        else:
            yield Group(probability, group.prefix, tokens[start:end])
        start = end


def _kept(
    logits: np.ndarray, case: Case, output: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The tokens that can follow `output`, best first, and their probabilities.

    None if rounding could change which tokens the filters keep.
    """
    if not np.isfinite(logits.max()):
        raise ValueError(
            f"target must give finite logits; got {logits.max()} after {[*case.prompt, *output]}"
        )
    logits = logits - case.frequency * np.bincount(np.array(output, int), minlength=len(logits))
    tokens = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    ranked = logits[tokens]
    weights = np.exp((ranked - ranked[0]) / (case.temperature or 1))
    count, most = (_num_kept(weights, case, slack) for slack in (1 - _ROUNDING, 1 + _ROUNDING))
    if count != most or (count < len(ranked) and ranked[count - 1] - ranked[count] < _ROUNDING):
        return None
    return tokens[:count], weights[:count] / weights[:count].sum()


def _num_kept(weights: np.ndarray, case: Case, slack: float) -> int:
    if case.temperature == 0:
        return 1
    weights = weights[: case.top_k or None]
    if case.top_p < 1:
        mass = np.cumsum(weights)
        weights = weights[: np.searchsorted(mass, slack * case.top_p * mass[-1]) + 1]
    return int(np.sum(slack * weights >= case.min_p))


def _next_logits(model: Model, texts: list[tuple[int, ...]], width: int) -> np.ndarray:
    """The logits after each text, from a full pass with an empty cache."""
    tokens, last = np.zeros((_BATCH_SIZE, width), np.int32), np.zeros(_BATCH_SIZE, np.int32)
    for row, text in enumerate(texts):
        tokens[row, : len(text)], last[row] = text, len(text) - 1
    # Made outside `jit`, or XLA would spend seconds folding attention over a constant cache.
    cache, block = causal_inputs(model, jnp.asarray(tokens))
    logits = _logits_at(model, cache, block, jnp.asarray(last))
    return np.asarray(logits, np.float64)[: len(texts)]


@jit
def _logits_at(model: Model, cache: PyTree, block: Block, last: Array) -> Array:
    return real_logits(model, gather(model.forward(cache, block).hidden, last))


def rejects(counts: np.ndarray, probabilities: np.ndarray, level: float) -> bool:
    """Whether Pearson's test rejects `probabilities`, at the significance `level`."""
    if len(counts) == 1:  # There is no degree of freedom, and SciPy would reject any rounding.
        return False
    return bool(stats.chisquare(counts, probabilities * counts.sum()).pvalue < level)


def visible_distance(num_groups: int, samples: int, level: float, miss: float) -> float:
    """The total variation distance that `rejects` overlooks with a chance of `miss` at most."""
    if num_groups == 1:
        return 1.0
    freedom = num_groups - 1
    noncentrality = special.chndtrinc(stats.chi2.isf(level, freedom), freedom, miss)
    # However a distance d is spread over the groups, the noncentrality is at least 4 n d².
    return min(1.0, math.sqrt(noncentrality / (4 * samples)))


def difference(outputs: np.ndarray, groups: list[Group], level: float) -> str | None:
    """The evidence, in words, that `outputs` do not follow `groups`; None if there is none."""
    membership = _membership(outputs, groups)
    if (membership < 0).any():
        return _impossible(outputs[membership < 0][0].tolist(), groups)
    counts = np.bincount(membership, minlength=len(groups))
    if rejects(counts, np.array([group.probability for group in groups]), level):
        return _clearest_bias(counts, groups)
    return None


def _membership(outputs: np.ndarray, groups: list[Group]) -> np.ndarray:
    """The index of each output's group, or -1."""

    @functools.cache
    def starting_with(prefix: tuple[int, ...]) -> np.ndarray:
        if not prefix:
            return np.arange(len(outputs))
        rows = starting_with(prefix[:-1])
        return rows[outputs[rows, len(prefix) - 1] == prefix[-1]]

    membership = np.full(len(outputs), -1)
    for index, (_, prefix, choices) in enumerate(groups):
        rows = starting_with(prefix)
        if choices is not None:
            rows = rows[np.isin(outputs[rows, len(prefix)], choices)]
        membership[rows] = index
    return membership


def _impossible(output: list[int], groups: list[Group]) -> str:
    starts = {group.prefix[:end] for group in groups for end in range(len(group.prefix) + 1)}
    end = next(end for end in range(len(output)) if tuple(output[: end + 1]) not in starts)
    if output[end] < 0:
        return f"a row was flagged as invalid after the new tokens {output[:end]}"
    return f"an output starts with {output[: end + 1]}, whose last token the target never draws"


def _clearest_bias(counts: np.ndarray, groups: list[Group]) -> str:
    """Describes the group, or the prefix of groups, whose share of the outputs fits worst."""
    shares = defaultdict(lambda: np.zeros(2))
    for count, (probability, prefix, choices) in zip(counts, groups, strict=True):
        starts = [str([*prefix[: end + 1]]) for end in range(len(prefix))]
        if choices is not None:
            listed = np.array2string(choices, separator=", ", threshold=_CHOICES_SHOWN)
            starts.append(f"{[*prefix]} and then one of {listed}")
        for start in starts:
            shares[start] += count / counts.sum(), probability
    start = max(shares, key=lambda start: _squared_z_score(*shares[start]))
    seen, wanted = shares[start]
    return f"{seen:.2%} of {counts.sum()} outputs start with {start}, and {wanted:.2%} should"


def _squared_z_score(seen: float, wanted: float) -> float:
    return (seen - wanted) ** 2 / max(wanted * (1 - wanted), 1e-9)
