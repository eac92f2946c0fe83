"""Which GPUs take which kernels, and how their launches are sized."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxspec as js
from jaxspec.ops.backend import OPT_IN
from pallas_kernels import support
from pallas_kernels.support import H100, Gpu, assuming
from tests.gpus import GPUS, kernels_in

UNTESTED = [capability for capability in GPUS if capability != "9.0"]


def device(capability):
    sizes = {"core_count": 10, "shared_memory_per_block_optin": 99 * 1024}
    return SimpleNamespace(device_kind=f"GPU {capability}", compute_capability=capability, **sizes)


def test_a_gpu_is_read_from_its_device():
    assert Gpu.of(device("8.6")) == Gpu("GPU 8.6", (8, 6), 10, 99 * 1024, clusters=False)
    assert Gpu.of(device("12.0")) == Gpu("GPU 12.0", (12, 0), 10, 99 * 1024, clusters=True)
    assert Gpu.of(jax.devices("cpu")[0]) is None


@pytest.mark.parametrize(
    ("capabilities", "reason"),
    [
        (["7.5"], "an NVIDIA GPU from Ampere on, and this is GPU 7.5"),
        (["gfx942"], "an NVIDIA GPU from Ampere on, and this is GPU gfx942"),
        (["9.0", "8.6"], "GPUs of one generation"),
    ],
)
def test_other_machines_take_the_twins(capabilities, reason, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: list(map(device, capabilities)))
    monkeypatch.setattr(support, "_local_gpus", support._local_gpus.__wrapped__)
    with assuming(None):
        assert js.backend_info().name == "xla"
        with pytest.raises(ValueError, match=reason):
            js.backend_info("pallas")


@pytest.mark.kernels
@pytest.mark.parametrize("capability", UNTESTED)
def test_auto_waits_for_the_opt_in_on_an_untested_gpu(capability, monkeypatch):
    with assuming(GPUS[capability]):
        monkeypatch.delenv(OPT_IN)
        waiting, asked = js.backend_info(), js.backend_info("pallas")
        monkeypatch.setenv(OPT_IN, "1")
        opted = js.backend_info()
        monkeypatch.setenv(OPT_IN, "yes")
        with pytest.raises(ValueError, match=f"{OPT_IN} must be 0 or 1; got 'yes'"):
            js.backend_info()
    assert [info.name for info in (waiting, asked, opted)] == ["xla", "pallas", "pallas"]
    assert f"`jaxspec check` passes, set {OPT_IN}=1" in waiting.reason
    assert all("untested on NVIDIA" in info.reason for info in (waiting, asked, opted))


@pytest.mark.kernels
def test_hopper_needs_no_opt_in(monkeypatch):
    monkeypatch.delenv(OPT_IN)
    with assuming(H100):
        assert js.backend_info(vocab_size=2**20).name == "pallas"


@pytest.mark.kernels
def test_less_shared_memory_takes_shorter_rows():
    with assuming(GPUS["8.9"]):
        assert js.backend_info(vocab_size=2**19).name == "pallas"
        assert "up to 524,288 tokens" in js.backend_info(vocab_size=2**19 + 1).reason


@pytest.mark.kernels
@pytest.mark.parametrize("capability", ["8.0", "12.0"])
def test_attention_takes_its_kernel_off_hopper(capability):
    def layer(backend):
        sizes = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 64}
        cache = js.KVCache.empty(1, 64, dtype=jnp.bfloat16, **sizes)
        nodes, ids = jnp.zeros((1, 1, 1, 64)), jnp.zeros((1, 1), jnp.int32)
        block = js.Block(ids, ids, jnp.ones((1, 1, 1), bool))
        output, own = js.tree_attention(nodes, nodes, nodes, cache.layer(0), block, backend=backend)
        return output, cache.commit([own], ids, ids[0])

    joining = set() if GPUS[capability].clusters else {"join"}  # A lone row is then cut into parts.
    with assuming(GPUS[capability]):
        assert kernels_in(functools.partial(layer, "auto")) == {"append", "attend"} | joining


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [
        (H100, [8, 8, 2, 2, 1]),
        (H100._replace(multiprocessors=16), [8, 2, 1, 1, 1]),
        (GPUS["8.0"], [1, 1, 1, 1, 1]),
    ],
)
def test_clusters_fill_the_gpu_that_has_them(gpu, sizes):
    from pallas_kernels.launch import cluster_size

    with assuming(gpu):
        assert [cluster_size(rows, 2**17) for rows in (1, 8, 64, 96, 97)] == sizes
