"""The sampling rules in NumPy and float64, by sorting. Shares no code with the library."""

import numpy as np


def ranking(logits):
    """Ids by descending logit, the lower id first on a tie."""
    return np.argsort(-np.asarray(logits, np.float64), kind="stable")


def probs(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution of one row."""
    logits = np.asarray(logits, np.float64)
    order = ranking(logits)[: num_kept(logits, temperature, top_k, top_p, min_p)]
    weights = _weights(logits[order], temperature or 1.0)
    result = np.zeros_like(logits)
    result[order] = weights / weights.sum()
    return result


def num_kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """How long a prefix of the ranking the filters keep."""
    if temperature == 0:
        return 1
    ranked = -np.sort(-np.asarray(logits, np.float64))
    ranked = ranked[ranked == np.inf] if ranked[0] == np.inf else ranked[ranked > -np.inf]
    weights = _weights(ranked[:top_k] if top_k > 0 else ranked, temperature)
    if top_p < 1:
        mass = np.cumsum(weights)
        weights = weights[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    return int(np.sum(weights >= min_p))


def kept_range(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, rounding=2e-6):
    """The least and the most tokens that may be kept, given float32 rounding."""
    return tuple(
        num_kept(
            logits,
            temperature,
            top_k,
            top_p if top_p >= 1 else top_p * (1 + sign * rounding),
            min(min_p * (1 - sign * 4 * rounding), 1.0),
        )
        for sign in (-1, 1)
    )


def _weights(ranked, temperature):
    if ranked[0] == np.inf:
        return (ranked == np.inf).astype(np.float64)
    return np.exp((ranked - ranked[0]) / temperature)
