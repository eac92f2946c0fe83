"""The pure steps of sampling: from logits to tokens, masks and probabilities."""

from jaxspec.ops import Candidates, Sample
from jaxspec.sampling.distribution import TokenLogprobs, probs, softmax, token_logprobs
from jaxspec.sampling.filters import (
    keep_tokens,
    mask_logits,
    min_p,
    sorted_candidates,
    top_k,
    top_p,
)
from jaxspec.sampling.sample import sample

__all__ = [
    "Candidates",
    "Sample",
    "TokenLogprobs",
    "keep_tokens",
    "mask_logits",
    "min_p",
    "probs",
    "sample",
    "softmax",
    "sorted_candidates",
    "token_logprobs",
    "top_k",
    "top_p",
]
