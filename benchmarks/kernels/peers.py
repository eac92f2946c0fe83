"""FlashInfer's routes from logits to the same results. It gets scalar parameters, its best case."""
# pyright: reportMissingImports=false

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

from benchmarks.kernels.cases import TOP_K_TOP_P, TOP_P, Case
from benchmarks.kernels.inputs import Inputs


def flashinfer_routes(case: Case, inputs: list[Inputs]) -> dict[str, Callable[[], Any]]:
    """For each route, a function that makes one call on each of `inputs` and waits."""
    if importlib.util.find_spec("flashinfer") is None:
        return {}
    import torch

    tensors = [[torch.from_dlpack(x) for x in call[1:] if x is not None] for call in inputs]

    def run(route: Callable[..., Any]) -> None:
        for arguments in tensors:
            route(*arguments)
        torch.cuda.synchronize()

    return {name: functools.partial(run, route) for name, route in _routes(case).items()}


def _routes(case: Case) -> dict[str, Callable[..., Any]]:
    import torch
    from flashinfer import cake_sampling, sampling

    k, p = case.top_k, case.top_p
    softmaxes = {
        "softmax": lambda x: sampling.softmax(x.flatten(0, -2)).view(x.shape),
        "torch.softmax": lambda x: torch.softmax(x, -1, dtype=torch.float32),
    }

    def verify(softmax: Callable[[Any], Any], target: Any, draft: Any, tokens: Any) -> Any:
        probs = softmax(target)
        if p < 1:
            probs = sampling.top_p_renorm_probs(probs.flatten(0, 1), p).view(target.shape)
        return sampling.chain_speculative_sampling(softmax(draft), tokens, probs)

    def after_softmax(**samplers: Callable[[Any], Any]) -> dict[str, Callable[..., Any]]:
        pairs = itertools.product(softmaxes.items(), samplers.items())
        return {f"{a} + {b}": lambda x, f=f, g=g: g(f(x)) for (a, f), (b, g) in pairs}

    if case.step == "accept":
        return {f"{name} + chain": functools.partial(verify, f) for name, f in softmaxes.items()}
    if case.step == "mask":
        return {"top_k_mask_logits": lambda x: sampling.top_k_mask_logits(x, k)}
    if case.name == TOP_P.name:
        return after_softmax(top_p=lambda x: sampling.top_p_sampling_from_probs(x, p))
    if case.name == TOP_K_TOP_P.name:
        routes = after_softmax(
            cake=lambda x: cake_sampling.top_k_top_p_sampling_from_probs(x, k, p)
        )
        return routes | {
            "from_logits": lambda x: sampling.top_k_top_p_sampling_from_logits(x, k, p)
        }
    return {}
