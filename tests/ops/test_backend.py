import jax
import numpy as np
import pytest

import jaxspec as js
from pallas_kernels import support

pytestmark = pytest.mark.quick

LOGITS = np.zeros((2, 5), np.float32)


def test_auto_says_what_it_runs():
    info = js.backend_info()
    program = jax.jit(js.sample).lower(jax.random.key(0), LOGITS).as_text()
    assert ("mosaic_gpu" in program) == (info.name == "pallas")
    assert info.reason


def test_pallas_runs_or_raises_with_the_reason():
    too_wide = np.zeros(2**20 + 1, np.float32)
    info = js.backend_info(vocab_size=too_wide.size)
    assert info.name == "xla"
    with pytest.raises(ValueError, match="backend='pallas' cannot run") as raised:
        js.top_k(too_wide, 1, backend="pallas")
    assert info.reason in str(raised.value)


@pytest.mark.gpu
def test_auto_follows_arrays_that_live_on_the_cpu():
    logits = jax.device_put(np.float32([[0, 9, 1]]), jax.devices("cpu")[0])
    assert js.backend_info().name == "pallas"
    assert js.top_k(logits, 1).tolist() == [[-np.inf, 9, -np.inf]]


@pytest.mark.kernels
@pytest.mark.parametrize("renamed", [False, True])
def test_a_newer_jax_gets_the_kernels_only_if_their_private_names_fit(monkeypatch, renamed):
    monkeypatch.setattr(support, "NEWEST_JAX", (0, 11, 1))
    monkeypatch.setattr(support, "_lowering_error", support._lowering_error.__wrapped__)
    if renamed:
        monkeypatch.delattr("jax.experimental.mosaic.gpu.utils.is_smem_ref")
    with support.assuming(support.H100):
        info = js.backend_info()
    assert info.name == ("xla" if renamed else "pallas")
    assert ("is_smem_ref" in info.reason) == renamed
