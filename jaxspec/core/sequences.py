"""A batch of sequences as they grow."""

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import concrete, flag, per_row, require, setting, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import LONGER_CONTEXT, MAX_TOKENS, bucket
from jaxspec.core.prompts import as_prompts, check_prompt_ids
from jaxspec.core.types import AnyArray, IntLike, PerRowInt, Prompts

T = TypeVar("T")

# The result of a property. It is a NumPy array if the fields are, as after `jax.device_get`.
if TYPE_CHECKING:
    RowArray = Array
else:
    RowArray = AnyArray


class FinishReason(enum.IntEnum):
    """Why a row ended."""

    RUNNING = 0
    """It has not ended."""
    EOS = 1
    """It drew one of its EOS ids."""
    STOP_WORD = 2
    """It completed a stop word or a stop string."""
    LENGTH = 3
    """It reached its `max_new_tokens`."""
    INVALID = 4
    """Its logits, parameters, draft or prompt were invalid. The tokens before that stand."""


@pytree
@dataclass(frozen=True)
class Sequences:
    """Prompts, and the tokens that follow them, in buffers of fixed size.

    Attributes:
        prompts: Padded at the end with -1.
        prompt_lengths: The number of tokens in each prompt.
        max_new_tokens: Each row's limit on `lengths`.
        tokens: The new tokens, a final EOS included, then -1. Those of `extend` are among them.
        lengths: The number of new tokens, not counting a final EOS.
        finish_reason: Values of `FinishReason`.
        logprobs: Of `tokens`, under the target's processed, tempered and filtered distribution;
            0 outside `mask`. This and the next two are None unless asked for.
        tempered_logprobs: The same without the filters.
        raw_logprobs: The model's own.
        given: Which of `tokens` came from `extend`. This and the next are None outside the loop.
        turn_limits: At the place of each turn's first draw, its `max_new_tokens`; elsewhere -1.
    """

    prompts: Int[Array, "B P"]
    prompt_lengths: Int[Array, " B"]
    max_new_tokens: Int[Array, " B"]
    tokens: Int[Array, "B C"]
    lengths: Int[Array, " B"]
    finish_reason: Int[Array, " B"]
    logprobs: Float[Array, "B C"] | None = None
    tempered_logprobs: Float[Array, "B C"] | None = None
    raw_logprobs: Float[Array, "B C"] | None = None
    given: Bool[Array, "B C"] | None = None
    turn_limits: Int[Array, "B C"] | None = None

    @staticmethod
    def start(
        prompts: Prompts,
        max_new_tokens: PerRowInt,
        *,
        logprobs: bool = False,
        capacity: IntLike | None = None,
        prompt_capacity: IntLike | None = None,
        vocab_size: int | None = None,
        context_length: int | None = None,
    ) -> "Sequences":
        """Sequences with no new tokens yet.

        Args:
            prompts: Lists of ids; an array `[B, T]`; or a tuple of such an array, padded at the
                end, and lengths `[B]`. The last two may be traced.
            max_new_tokens: A scalar or `[B]`.
            logprobs: Whether to keep log-probs.
            capacity: Room for new tokens. Defaults to a concrete `max_new_tokens`, rounded up.
            prompt_capacity: Room for a prompt. Defaults to the longest, rounded up.
            vocab_size: If given, prompts' ids are checked against it.
            context_length: If given, each prompt's length plus its limit is checked against it.

        A concrete value that fails a check raises; a traced one makes its row `INVALID`.
        """
        tokens, lengths = as_prompts(prompts, prompt_capacity)
        check_prompt_ids(tokens, lengths, vocab_size)
        limits = setting("max_new_tokens", max_new_tokens, int)
        capacity = output_capacity(limits, capacity)
        check_context(lengths, limits, context_length)
        logprobs = flag("logprobs", logprobs)
        return _start(tokens, lengths, limits, capacity, logprobs, vocab_size, context_length)

    @property
    def request_keys(self) -> Array | None:
        """`[B]`: the rows' keys, in a `Generation` whose processors took them; otherwise None."""
        return None

    @property
    def running(self) -> Bool[Array, " B"]:
        """Which rows have not finished."""
        return jnp.equal(self.finish_reason, int(FinishReason.RUNNING))

    @property
    def num_drawn(self) -> RowArray:
        """`[B]`: the number of new tokens, counting a final EOS, and any from `extend`."""
        return self.lengths + (self.finish_reason == int(FinishReason.EOS))

    @property
    def total_lengths(self) -> RowArray:
        """`[B]`: the length of the prompt plus `num_drawn`."""
        return self.prompt_lengths + self.num_drawn

    @property
    def total_capacity(self) -> int:
        """Room for a prompt and its new tokens together."""
        return self.prompts.shape[1] + self.tokens.shape[1]

    @property
    def mask(self) -> RowArray:
        """`[B, capacity]`: true at every drawn token, EOS included, and at no given one."""
        return self.tokens >= 0 if self.given is None else (self.tokens >= 0) & ~self.given

    @property
    def cumulative_logprobs(self) -> RowArray:
        """`[B]`: the sum of `logprobs`, EOS included."""
        if self.logprobs is None:
            raise ValueError("cumulative_logprobs needs logprobs=True")
        return self.logprobs.sum(axis=-1)

    def at(self, positions: Int[Array, "B M"]) -> Int[Array, "B M"]:
        """The tokens at `positions` in prompt and output together; -1 where there is none."""
        offsets = positions - self.prompt_lengths[:, None]
        tokens = jnp.where(
            offsets < 0, gather(self.prompts, positions), gather(self.tokens, offsets)
        )
        return jnp.where((positions >= 0) & (offsets < self.num_drawn[:, None]), tokens, -1)

    def last(self, count: int) -> Int[Array, "B M"]:
        """Each row's last `count` tokens, padded in front with -1."""
        return self.at(self.total_lengths[:, None] + jnp.arange(-count, 0))

    def history(self, pad: int = -1) -> Int[Array, "B T"]:
        """Each prompt followed by its output, then `pad`: `[B, total_capacity]`."""
        shape = (len(self.tokens), self.total_capacity)
        tokens = self.at(jax.lax.broadcasted_iota(jnp.int32, shape, 1))
        return jnp.where(tokens < 0, pad, tokens)

    def align(self, values: T) -> T:
        """Picks the entries that predict `tokens` from `[B, T, ...]` outputs over `history`."""
        offsets = jnp.arange(self.tokens.shape[1])
        return gather(values, self.prompt_lengths[:, None] - 1 + offsets)

    def to_lists(self, *, include_eos: bool = False) -> list[list[int]]:
        """The new tokens of each row."""
        lengths = np.asarray(self.num_drawn if include_eos else self.lengths)
        return [row[:n].tolist() for row, n in zip(np.asarray(self.tokens), lengths, strict=True)]


def starting_reason(limits: Int[Array, " B"]) -> Int[Array, " B"]:
    """The `FinishReason` of rows that may draw `limits` tokens, and have drawn none."""
    return jnp.where(limits == 0, FinishReason.LENGTH, FinishReason.RUNNING).astype(jnp.int32)


def check_max_new_tokens(limits: PerRowInt) -> None:
    """Raises if a concrete limit on new tokens is negative or too large."""
    allowed = f"from 0 to {MAX_TOKENS}"
    require("max_new_tokens", limits, lambda n: (n >= 0) & (n <= MAX_TOKENS), allowed)


def output_capacity(limits: PerRowInt, capacity: IntLike | None) -> int:
    """The argument `capacity`, or its default, checked against the limits on new tokens."""
    check_max_new_tokens(limits)
    if capacity is not None:
        capacity = static_int("capacity", capacity, 1, MAX_TOKENS)
        require("max_new_tokens", limits, lambda n: n <= capacity, f"at most capacity={capacity}")
        return capacity
    known = concrete(limits)
    if known is None:
        raise ValueError("capacity must be given when max_new_tokens is traced; got None")
    return bucket(int(known.max(initial=0)))


def check_context(
    prompt_lengths: PerRowInt, max_new_tokens: PerRowInt, context_length: int | None
) -> None:
    """Raises if a concrete prompt length plus its limit on new tokens exceeds the context."""
    lengths, limits = concrete(prompt_lengths), concrete(max_new_tokens)
    if context_length is None or lengths is None or limits is None:
        return
    if limits.shape not in ((), (1,), lengths.shape):
        return  # `per_row` reports this.
    limits = np.broadcast_to(limits, lengths.shape)
    row = np.argmax(lengths + limits)
    if lengths[row] + limits[row] > context_length:
        where = f" in row {row}" if len(lengths) > 1 else ""
        raise ValueError(
            f"a prompt and its max_new_tokens must fit the model's context of {context_length} "
            f"tokens; got {lengths[row]} + {limits[row]}{where}. {LONGER_CONTEXT}"
        )


@jit_on_mesh(
    ["tokens", "lengths"], static_argnames=("capacity", "logprobs", "vocab_size", "context_length")
)
def _start(
    tokens: AnyArray,
    lengths: AnyArray,
    limits: PerRowInt,
    capacity: int,
    logprobs: bool,
    vocab_size: int | None,
    context_length: int | None,
) -> Sequences:
    batch_size, width = tokens.shape
    limits = per_row("max_new_tokens", limits, (batch_size,), jnp.int32)
    inside = jnp.arange(width) < lengths[:, None]
    known = (tokens >= 0) if vocab_size is None else (tokens >= 0) & (tokens < vocab_size)
    ok = jnp.all(known | ~inside, axis=1) & (lengths >= 1)
    ok &= (limits >= 0) & (limits <= capacity)
    if context_length is not None:
        ok &= lengths + limits <= context_length
    scores = jnp.zeros((batch_size, capacity), jnp.float32) if logprobs else None
    return Sequences(
        prompts=jnp.where(inside, jnp.where(known, tokens, 0), -1),
        prompt_lengths=jnp.maximum(lengths, 1),
        max_new_tokens=limits,
        tokens=jnp.full((batch_size, capacity), -1, jnp.int32),
        lengths=jnp.zeros(batch_size, jnp.int32),
        finish_reason=jnp.where(ok, starting_reason(limits), int(FinishReason.INVALID)),
        logprobs=scores,
        tempered_logprobs=scores,
        raw_logprobs=scores,
    )
