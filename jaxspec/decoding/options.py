"""The keywords that `generate`, `stream` and `generate_many` pass on to `init`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypedDict

from jaxspec.core.params import SamplingParams

# Keywords that other libraries' `generate` takes, and where they go here.
_ELSEWHERE = {
    **{field.name: f"pass SamplingParams({field.name}=...)" for field in fields(SamplingParams)},
    **dict.fromkeys(("tokenizer", "stop_strings"), "stream and generate_many take it"),
    "num_beams": "call beam_search",
}


class Options(TypedDict, total=False):
    """The less common arguments of `init`, which documents them."""

    num_samples: int
    logprobs: bool
    top_logprobs: int
    entropy: bool
    kept_tokens: int
    capacity: int | None
    prompt_capacity: int | None
    prefill_chunk_size: int


def check_options(function: str, options: Mapping[str, Any]) -> None:
    """Raises for a keyword that `init` lacks, under the name of the function that was called."""
    for name in options:
        if name not in Options.__annotations__:
            hint = f"; {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{hint}")
