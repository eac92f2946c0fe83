"""Other libraries' routes from logits to the same results, if they are installed."""
# pyright: reportMissingImports=false

import functools
import importlib.util
import itertools
from collections.abc import Callable

from benchmarks.kernels.cases import TOP_K_TOP_P, TOP_P, Case
from benchmarks.kernels.inputs import Inputs

_Route = Callable[..., object]


def peer_routes(case: Case, inputs: list[Inputs]) -> dict[tuple[str, str], Callable[[], None]]:
    """For each peer and route, a function that makes one call on each of `inputs` and waits."""
    peers = {"FlashInfer": _flashinfer_routes, "vLLM": _vllm_routes}
    routes = {
        (peer, name): route
        for peer, its_routes in peers.items()
        if importlib.util.find_spec(peer.lower())
        for name, route in its_routes(case).items()
    }
    if not routes:
        return {}
    import torch

    tensors = [[torch.from_dlpack(x) for x in call[1:] if x is not None] for call in inputs]

    def run(route: _Route) -> None:
        for arguments in tensors:
            route(*arguments)
        torch.cuda.synchronize()

    return {name: functools.partial(run, route) for name, route in routes.items()}


def _vllm_routes(case: Case) -> dict[str, _Route]:
    """Its kernel masks float32 logits in place, so it gets a copy, which is not charged to it."""
    if case.step != "mask" or case.dtype != "float32":
        return {}
    import torch
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    def per_row(value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((case.batch,), value, dtype=dtype, device="cuda")

    k = per_row(case.top_k, torch.int32) if case.top_k else None
    p = per_row(case.top_p, torch.float32) if case.top_p < 1 else None
    # CUPTI's list of kernels leaves out a copy between buffers of the device.
    return {"Triton": lambda x: apply_top_k_top_p_triton(x.clone(), k, p)}


def _flashinfer_routes(case: Case) -> dict[str, _Route]:
    """It gets scalar parameters, its best case."""
    import torch
    from flashinfer import cake_sampling, sampling

    k, p = case.top_k, case.top_p
    softmaxes = {
        "softmax": lambda x: sampling.softmax(x.flatten(0, -2)).view(x.shape),
        "torch.softmax": lambda x: torch.softmax(x, -1, dtype=torch.float32),
    }

    def verify(
        softmax: Callable[..., torch.Tensor],
        target: torch.Tensor,
        draft: torch.Tensor,
        tokens: torch.Tensor,
    ) -> object:
        probs = softmax(target)
        if p < 1:
            probs = sampling.top_p_renorm_probs(probs.flatten(0, 1), p).view(target.shape)
        return sampling.chain_speculative_sampling(softmax(draft), tokens, probs)

    def after_softmax(**samplers: _Route) -> dict[str, _Route]:
        pairs = itertools.product(softmaxes.items(), samplers.items())
        return {f"{a} + {b}": lambda x, f=f, g=g: g(f(x)) for (a, f), (b, g) in pairs}

    if case.step == "accept":
        return {f"{name} + chain": functools.partial(verify, f) for name, f in softmaxes.items()}
    if case.step == "mask" and case.top_k:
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
