"""Rows and parameters of the kinds that break samplers, and checks against the oracle."""

import itertools

import numpy as np

from jaxspec.core.params import SamplingParams
from tests import oracle

# temperature, top_k, top_p, min_p
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.0, 0, 0.9, 0.0),
    (1.0, 50, 1.0, 0.0),
    (1.0, 0, 0.9, 0.0),
    (0.7, 50, 0.9, 0.0),
    (1.0, 0, 1.0, 0.05),
    (1.5, 3000, 0.95, 0.001),
    (2.0, 0, 0.999, 0.0),
    (1.0, 0, 0.1, 0.0),
    (1.0, 2, 0.5, 0.0),
    (1.3, 0, 0.8, 0.2),
    (1.0, 50_000, 1.0, 0.0),
    (0.01, 1000, 0.99, 0.0),
    (50.0, 0, 0.5, 0.0),
    (1.0, 0, 1.0, 1.0),
]


def kinds_of_row(size, seed=0):
    rng = np.random.default_rng(seed)
    flat = 2 * rng.normal(size=size)
    peaked = flat.copy()
    peaked[rng.integers(size, size=12)] += rng.uniform(8, 18, size=12)
    clustered = flat.copy()
    clustered[:20] += 12
    return {
        "flat": flat,
        "peaked": peaked,
        "few values": rng.choice([-3.0, -0.0, 0.0, 0.5, 4.0], size),
        "equal": np.full(size, 1.5),
        "mostly -inf": np.where(rng.random(size) * size < 30, flat, -np.inf).clip(
            np.where(np.arange(size) == size - 1, 0, -np.inf)
        ),
        "some +inf": np.where(rng.permutation(size) < 5, np.inf, flat),
        "ascending": np.sort(flat),
        "descending": -np.sort(flat),
        "clustered": clustered,
        "negative": peaked - 120,
        "large": flat * 30 + 3000,
        "tiny": flat * 1e-3,
        "masked by a constant": np.where(rng.random(size) < 0.9, -60_000.0, flat),
    }


def cases(size, dtype, stride=1):
    """Logits `[R, size]`, their parameters, and each row's as a tuple. `stride` thins them out."""
    pairs = list(itertools.product(kinds_of_row(size).values(), SETTINGS))[::stride]
    rows, settings = zip(*pairs, strict=True)
    settings = [tuple(np.float32(x) if isinstance(x, float) else x for x in s) for s in settings]
    params = SamplingParams(*map(np.array, zip(*settings, strict=True)))
    return np.stack(rows).astype(dtype), params, [tuple(map(_widen, s)) for s in settings]


def _widen(value):
    return value if isinstance(value, int) else float(value)


def assert_may_keep(row, setting, kept):
    least, most = oracle.kept_range(row, *setting)
    assert least <= kept <= most, f"{setting} keeps {least} to {most} tokens, not {kept}"


def expected_probs(row, setting, kept):
    """The oracle's distribution over the first `kept` tokens, once that count is shown valid."""
    assert_may_keep(row, setting, kept)
    return oracle.probs(row, setting[0], int(kept))


def padded(rows, width=8, count=8):
    """Small rows in one shape, which compiles once: -inf on the right, and zeros below."""
    logits = np.zeros((count, width), np.float32)
    for index, row in enumerate(rows):
        logits[index] = np.pad(np.float32(row), (0, width - len(row)), constant_values=-np.inf)
    return logits


def per_row(count=8, **values):
    """Parameters for `padded` rows, neutral where not given."""
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    lists = {name: list(values.get(name, [])) for name in neutral}
    return SamplingParams(**{n: v + [neutral[n]] * (count - len(v)) for n, v in lists.items()})
