import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core.keys import derive

pytestmark = pytest.mark.kernels


def test_threefry_is_jaxs_own():
    from pallas_kernels.logits.noise import threefry

    words = jnp.asarray(np.random.default_rng(0).integers(2**32, size=(4, 100), dtype=np.uint32))
    ours = jnp.stack(threefry((words[0], words[1]), words[2], words[3]), axis=-1)
    np.testing.assert_array_equal(ours, derive(words[:2].T, words[2], words[3]))


def test_speeds_are_accurate_from_the_first_bit_to_the_last():
    from pallas_kernels.logits.noise import _speed

    bits = np.geomspace(1, 2**32 * 0.99, 500).astype(np.uint32)
    wanted = -1 / np.log1p(-(bits + 0.5) / 2**32)
    np.testing.assert_allclose(_speed(jnp.asarray(bits)), wanted, rtol=3e-6)
