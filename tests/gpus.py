"""GPUs that the tests build kernels for without having them, by NVIDIA's published figures."""

import re

import jax

from pallas_kernels.support import H100, Gpu

GPUS = {
    "8.0": Gpu("NVIDIA A100", (8, 0), 108, 163 * 1024, clusters=False),
    "8.6": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 99 * 1024, clusters=False),
    "8.9": Gpu("NVIDIA L4", (8, 9), 58, 99 * 1024, clusters=False),
    "9.0": H100,
    "10.0": Gpu("NVIDIA B200", (10, 0), 148, 227 * 1024, clusters=True),
    "12.0": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * 1024, clusters=True),
}


def kernels_in(function, *arguments):
    """The names of the kernels that `function` launches on a GPU."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return set(re.findall(r"jaxspec_([a-z]+)", lowered.as_text()))
