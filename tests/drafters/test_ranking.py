import jax.numpy as jnp
import numpy as np

from jaxspec.drafters.shared.sampled import best_tokens
from tests import oracle


def test_both_backends_rank_alike(backend):
    logits = np.random.default_rng(0).integers(1, 9, (2, 2, 40)).astype(np.float32)
    logits[0, 1, 3:] = -np.inf
    logits[1, 0] *= 100  # All but the best have a probability that rounds to 0.
    expected = np.apply_along_axis(oracle.ranking, -1, logits)[..., :12]
    expected[0, 1, 3:] = -1
    np.testing.assert_array_equal(best_tokens(jnp.asarray(logits), 12, backend), expected)
