"""GPUs that the tests build kernels for without having them, by NVIDIA's published figures."""

import re

import jax

from pallas_kernels.support import H100, Gpu

A100 = Gpu("NVIDIA A100", (8, 0), 108, 163 * 1024, clusters=False)
RTX_3090 = Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 99 * 1024, clusters=False)
L4 = Gpu("NVIDIA L4", (8, 9), 58, 99 * 1024, clusters=False)
B200 = Gpu("NVIDIA B200", (10, 0), 148, 227 * 1024, clusters=True)
RTX_5090 = Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * 1024, clusters=True)
GPUS = (A100, RTX_3090, L4, H100, B200, RTX_5090)


def kernels_in(function, *arguments):
    """The names of the kernels that `function` launches on a GPU."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return set(re.findall(r"jaxspec_([a-z]+)", lowered.as_text()))
