"""The kernels compile for GPUs that are not here. docs/contributing/tests.md has the setup."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import jax
import pytest

from jaxspec.cli.kernel_check.cases import CheckedLogits
from jaxspec.core.jax_utils.gradients import as_stored
from pallas_kernels.support import assuming
from tests.gpus import GPUS
from tests.pallas_kernels.compile_for import absent_device, kernel_bodies, traced_steps

pytestmark = pytest.mark.compile

ROOT = Path(__file__).parents[2]
NEW_CUDA, OLD_CUDA = Path(sysconfig.get_path("purelib")), Path(sys.prefix, "cuda-12.6")


def assembled(capability, which, packages):
    """The kernels that the assembler among `packages` says it made for this capability."""
    cuda = packages / "nvidia" / "cuda_nvcc"
    assert (cuda / "bin" / "ptxas").exists(), f"install nvidia-cuda-nvcc-cu12 in {packages}"
    environment = os.environ | {
        "CUDA_ROOT": str(cuda),
        "PATH": f"{cuda / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
    }
    command = [sys.executable, "-m", "tests.pallas_kernels.compile_for", capability, which]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    entry = rf"function 'jaxspec_(\w+)_mosaic_gpu_kernel' for 'sm_{capability.replace('.', '')}a?'"
    return set(re.findall(entry, child.stdout + child.stderr))


@pytest.mark.parametrize("capability", GPUS)
def test_every_kernel_compiles(capability):
    # The oldest GPU has the fewest instructions, so every step is compiled for it.
    kernels = assembled(capability, "all" if capability == "8.0" else "each", NEW_CUDA)
    assert kernels >= {"summarise", "draw", "candidates", "verify", "walk", "append"}
    assert kernels >= {"attend", "linear", "norm", "route", "experts", "mix"}
    assert kernels >= {"delta_net", "absorb"}


def test_attentions_backward_pass_compiles():
    assert assembled("9.0", "backward", NEW_CUDA) >= {"querygrad", "keygrad"}


def test_weights_that_are_cast_for_a_pass_are_rounded():
    device = jax.sharding.SingleDeviceSharding(absent_device(GPUS["9.0"]))
    master = jax.ShapeDtypeStruct((256,), "float32", sharding=device)

    def is_rounded(keep):
        widen = jax.jit(lambda weight: keep(weight.astype("bfloat16")).astype("float32") * 3)
        return "bf16" in widen.lower(master).compile().as_text()

    assert is_rounded(as_stored)
    assert not is_rounded(lambda weight: weight)  # Left alone, XLA drops the pair of casts.


def test_clusters_compile_with_the_oldest_assembler_that_jax_takes():
    assert "draw" in assembled("9.0", "first", OLD_CUDA)


def test_the_longest_rows_fit_the_least_shared_memory():
    from jax._src.pallas.mosaic_gpu import lowering  # Lowering itself would take minutes.

    context = lowering.ResourceEstimatorContext(
        reduction_scratch_bytes=2048,
        axis_names=lowering._AxisNames(("row",)),
        lowering_semantics=lowering.mgpu.LoweringSemantics.Lane,
    )

    gpu = GPUS["8.6"]
    with assuming(gpu):
        steps = list(traced_steps(CheckedLogits(1, gpu.max_vocab_size, "float32")))
    bodies = [body for step in steps for _, body in kernel_bodies(step.jaxpr)]
    most = max(lowering._estimate_resources(context, body).smem_scratch_bytes for body in bodies)
    assert 4 * gpu.max_vocab_size // 128 < most <= gpu.shared_memory
