"""The options of `generate`, `stream` and the scheduler: as they are given, and parsed."""

from dataclasses import dataclass, fields
from typing import TypedDict

from jaxspec.core.checks import flag, static_int
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import IntLike
from jaxspec.decoding.prefill import as_chunk_size
from jaxspec.decoding.state import Decoder

# Keywords that other libraries' `generate` takes, and where they go here.
_ELSEWHERE = {
    **{field.name: f"pass SamplingParams({field.name}=...)" for field in fields(SamplingParams)},
    **dict.fromkeys(
        ("tokenizer", "stop_strings", "include_stop_string"), "stream and generate_many take it"
    ),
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
    prefill_chunk_size: IntLike | None


@dataclass(frozen=True)
class Settings:
    """The static settings of a call: its `Options`, checked and complete, and two sizes.

    Attributes:
        vocab_size: The model's. It is here because a model is slow to pass to `jit`.
        max_depth: The drafter's, or 0.
    """

    num_samples: int
    logprobs: bool
    top_logprobs: int
    entropy: bool
    kept_tokens: int
    capacity: int | None
    prompt_capacity: int | None
    prefill_chunk_size: int | None
    vocab_size: int
    max_depth: int


def check_keywords(function: str, options: Options) -> None:
    """Raises for a keyword that `Options` lacks, in the name of the `function` that was called."""
    for name in options:
        if name not in Options.__annotations__:
            hint = f"; {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{hint}")


def parse_options(function: str, options: Options, decoder: Decoder) -> Settings:
    """The settings of a call of `function`."""
    check_keywords(function, options)

    def size(name: str, default: int, low: int, high: int) -> int:
        return static_int(name, options.get(name, default), low, high)

    def capacity(name: str) -> int | None:
        return None if options.get(name) is None else size(name, 1, 1, MAX_TOKENS)

    vocab_size = decoder.model.vocab_size
    top_logprobs = size("top_logprobs", 0, 0, vocab_size)
    hint = ". For the N best alternatives, pass top_logprobs=N"
    return Settings(
        num_samples=size("num_samples", 1, 1, MAX_ROWS),
        logprobs=flag("logprobs", options.get("logprobs", False), hint) or top_logprobs > 0,
        top_logprobs=top_logprobs,
        entropy=flag("entropy", options.get("entropy", False)),
        kept_tokens=size("kept_tokens", 0, 0, vocab_size),
        capacity=capacity("capacity"),
        prompt_capacity=capacity("prompt_capacity"),
        prefill_chunk_size=as_chunk_size(options.get("prefill_chunk_size")),
        vocab_size=vocab_size,
        max_depth=decoder.max_depth,
    )
