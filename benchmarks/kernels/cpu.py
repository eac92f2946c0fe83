"""The XLA twins on a CPU, against sorting and against transformers' top-p."""
# pyright: reportMissingImports=false

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.kernels import steps
from benchmarks.kernels.cases import CPU_CASES, Case
from benchmarks.kernels.checks import check
from benchmarks.kernels.inputs import Inputs, make_inputs, make_params
from benchmarks.kernels.measure import Record
from benchmarks.kernels.timing import wall_time


def measure_cpu() -> list[Record]:
    records = []
    for case in CPU_CASES:
        inputs, params = make_inputs(case)[:4], make_params(case)
        programs = {
            "jaxspec": steps.JAXSPEC["sample"],
            "with log-probs": steps.JAXSPEC["logprobs"],
            "logsumexp": lambda x, _: jax.nn.logsumexp(x.logits.astype("float32"), axis=-1),
            "sorting": steps.top_p_by_sorting,
        }
        calls: dict[str, list[Callable[[], object]]] = {
            family: [functools.partial(jax.jit(step), call, params) for call in inputs]
            for family, step in programs.items()
        }
        for family in ("jaxspec", "with log-probs"):
            check(case, inputs, [call() for call in calls[family]])
        if all(map(importlib.util.find_spec, ("torch", "transformers"))):
            calls["transformers"] = [_transformers_top_p(case, call) for call in inputs]
        for family, each in calls.items():
            time = float(np.mean([wall_time(call) for call in each]))
            records.append(dataclasses.asdict(case) | {"family": family, "time": time})
    return records


def _transformers_top_p(case: Case, inputs: Inputs) -> Callable[[], object]:
    """Its processor alone, on float32 logits: it is not charged for a softmax or a draw."""
    import torch
    from transformers import TopPLogitsWarper

    logits: Any = torch.from_numpy(np.array(inputs.logits, np.float32))
    no_history: Any = None
    return functools.partial(TopPLogitsWarper(case.top_p), no_history, logits)
