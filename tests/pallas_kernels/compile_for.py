"""`python -m tests.pallas_kernels.compile_for 8.6 all`: compiles kernels for an absent GPU.

The second argument chooses the steps: "all", "first", or "each" for the fewest that hold each
kernel. "backward" compiles attention's gradient. An instruction that the GPU lacks aborts the
process, which is why this is a program.
"""

import functools
import sys
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.core import jaxprs_in_params

from jaxspec.cli.kernel_check.cases import CallArguments, CheckedLogits, cases
from jaxspec.core.packing import Groups, Packing
from jaxspec.ops.backend import KernelUnavailableError
from jaxspec.ops.layers.operands import HeadSettings
from jaxspec.ops.layers.packed_attention import attend_packed
from pallas_kernels.support import Gpu, assuming
from tests.gpus import GPUS


def absent_device(gpu):
    return absent_devices(gpu, 1)[0]


def absent_devices(gpu, count):
    """What XLA needs to be told of a GPU. Sizes that `gpu` lacks steer only XLA's own fusions."""
    major, minor = gpu.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # As XLA reports a real one.
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
          core_count: {gpu.multiprocessors}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {gpu.shared_memory}
          shared_memory_per_core: {gpu.shared_memory + 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          fpus_per_core: 128 clock_rate_ghz: 1.5 l2_cache_size: 40000000
          memory_bandwidth: 1000000000000 device_memory_size: 24000000000
        }}"""
    options = {"platform": "cuda", "target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(**options).devices


def traced_steps(rows, sharding=None):
    """Each step that has kernels on the assumed GPU."""
    turn = CallArguments(jax.random.key(0), rows.usual_params())
    for case in cases(rows):
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            (turn, *case.arrays),
        )
        try:
            yield jax.jit(functools.partial(case.step, backend="pallas")).trace(*shapes)
        except KernelUnavailableError as error:
            print(f"{case.name}: {error}")


def traced_backward(sharding):
    """The gradient of attention over packed rows, with the widest heads that its kernels take."""

    def total(groups, tokens):
        packing = Packing.of(tokens, tokens[:, 0], Groups(1, 512), streams=1)
        return attend_packed((groups, None, None), HeadSettings(0.1), packing, None).sum()

    shapes = ((1, 1024, 2, 6, 128), "bfloat16"), ((2, 512), "int32")
    return jax.jit(jax.grad(total)).trace(
        *(jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes)
    )


def kernel_bodies(jaxpr):
    """The name and the program of each kernel in `jaxpr`."""
    for equation in jaxpr.eqns:
        name = str(equation.params.get("name"))
        for inner in jaxprs_in_params(equation.params):
            yield from [(name, inner)] if name.startswith("jaxspec_") else kernel_bodies(inner)


def main(capability, which):
    device = absent_device(GPUS[capability])
    gpu, seen = Gpu.of(device), set()
    assert gpu == GPUS[capability]
    # Few rows of two tiles each take clusters, where there are any.
    rows = CheckedLogits(8, 20_000, "bfloat16" if which == "each" else "float32")
    # Without a device, Mosaic lowers for Hopper, and has no setting for another.
    arch = mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=gpu.capability)
    with assuming(gpu), arch:
        sharding = jax.sharding.SingleDeviceSharding(device)
        if which == "backward":
            return traced_backward(sharding).lower().compile()
        for step in traced_steps(rows, sharding):
            kernels = {name for name, _ in kernel_bodies(step.jaxpr)}
            if which == "all" or kernels - seen:
                step.lower().compile()
            if which == "first":
                return
            seen |= kernels


if __name__ == "__main__":
    main(*sys.argv[1:])
