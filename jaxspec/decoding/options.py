"""The keywords that `generate`, `stream` and `generate_many` pass on to `init`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TypedDict

from jaxspec.core.params import SamplingParams
from jaxspec.core.types import IntLike

# Keywords that other libraries' `generate` takes, and where they go here.
_ELSEWHERE = {
    **{field.name: f"pass SamplingParams({field.name}=...)" for field in fields(SamplingParams)},
    **dict.fromkeys(("tokenizer", "stop_strings"), "stream and generate_many take it"),
    "num_beams": "call beam_search",
}


class Options(TypedDict, total=False):
    """The less common arguments of `init`, which documents them."""

    num_samples: IntLike
    logprobs: bool
    top_logprobs: IntLike
    entropy: bool
    kept_tokens: IntLike
    capacity: IntLike | None
    prompt_capacity: IntLike | None
    prefill_chunk_size: IntLike


def check_options(function: str, options: Mapping[str, object]) -> None:
    """Raises for a keyword that `init` lacks, under the name of the function that was called."""
    for name in options:
        if name not in Options.__annotations__:
            hint = f"; {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{hint}")
