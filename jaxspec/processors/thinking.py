"""A limit on the tokens that a model may think for."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row, require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, put
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import flag_unless
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, IntLike, PerRowInt, TokenIds
from jaxspec.core.words import IdTables, check_ids, ends_with, id_table, table_rows
from jaxspec.grammar.markers import MAX_SPACES, as_marker, token_texts
from jaxspec.grammar.spellings import TokenBytes
from jaxspec.processors.constraint import Constraint
from jaxspec.processors.marker import Marker

# A forced token's logit. It takes all the mass, but leaves the other logits as they were, in case a
# later processor bans it. A power of two is scaled by a temperature without rounding.
_FORCED = 2.0**30
_LEAST_FORCED = 2.0**20  # A later penalty may have divided it.


@pytree
@dataclass(frozen=True)
class _BudgetState(IdTables):
    end: Int[Array, "B L"]
    recent: Int[Array, "B L"]
    left: Int[Array, " B"]
    is_open: Bool[Array, " B"]
    marker: Marker | None
    progress: Int[Array, " B"]

    @property
    def forced(self) -> Int[Array, " B"]:
        """The token that must come next, or -1. If `recent` has begun `end`, it goes on with it."""
        size = self.end.shape[1]
        padded = jnp.pad(self.end, ((0, 0), (size, 0)), constant_values=-1)
        beginnings = padded[:, np.arange(size)[:, None] + np.arange(size)]
        next_index = jnp.where(ends_with(self.recent, beginnings), jnp.arange(size), 0).max(axis=1)
        return jnp.where(self.is_open & (self.left == 0), gather(self.end, next_index), -1)


@pytree
@dataclass(frozen=True, eq=False, init=False, repr=False)
class ThinkingBudget:
    """Writes `end` once a turn has drawn `max_tokens` without closing its thought.

    Forced tokens have `logprobs` of 0. They win over the bans of processors listed earlier. A
    `Constraint`, or a ban listed later, makes the budget wait until the marker is allowed. A prompt
    that ends with the marker, white space aside, has closed its thought.

    Args:
        max_tokens: A scalar or `[B]`.
        end: The closing marker, as ids or, with `tokenizer`, as text.
        tokenizer: With it the marker is found however it is split into tokens, and `end` may have
            white space around it. Without it only those very ids close a thought, and up to four
            tokens after them at the end of a prompt are taken for white space.
    """

    max_tokens: PerRowInt
    end: AnyArray
    _marker: Marker | None

    def __init__(
        self,
        max_tokens: PerRowInt,
        end: IntLike | TokenIds | str,
        tokenizer: TokenBytes | None = None,
    ) -> None:
        limit = setting("max_tokens", max_tokens, int)
        require("max_tokens", limit, lambda n: n >= 0, "at least 0")
        ids = _encoded(end, tokenizer) if isinstance(end, str) else setting("end", end, int)
        if np.ndim(ids) > 1 or not np.size(ids):
            raise ValueError(f"end must be one list of at least one id; got {end!r:.80}")
        ids = np.reshape(ids, -1)
        require("end", ids, lambda ids: ids >= 0, "token ids, which are not negative")
        marker = None
        if tokenizer is not None:
            texts = token_texts(tokenizer)
            check_ids("end", ids, len(texts))
            text = b"".join(texts[token] for token in ids.tolist()).decode(errors="replace")
            marker = Marker.of(as_marker("end", text.strip() or text), texts)
        vars(self).update(max_tokens=limit, end=id_table("end", ids, 1), _marker=marker)

    def check(self, vocab_size: int) -> None:
        check_ids("ThinkingBudget.end", self.end, vocab_size)

    def precedes(self, other: object) -> bool:
        return isinstance(other, Constraint)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _BudgetState:
        batch_size = len(sequences.tokens)
        left = per_row("max_tokens", self.max_tokens, (batch_size,), jnp.int32)
        end = table_rows("end", self.end, batch_size)
        marker = self._marker and self._marker.broadcast(batch_size)
        if marker is None:
            progress, is_closed = jnp.zeros_like(left), _ends_near(sequences, end, stop)
        else:
            progress = marker.progress_of(sequences)
            is_closed = progress >= marker.size
        return _BudgetState(end, sequences.last(end.shape[1]), left, ~is_closed, marker, progress)

    def advance(self, state: _BudgetState, token: Array) -> _BudgetState:
        recent = jnp.column_stack([state.recent, token])[:, 1:]
        closes, progress = ends_with(recent, state.end[:, None])[:, 0], state.progress
        if state.marker is not None:
            progress, completes = state.marker.read(progress, token)
            # A forced `end` goes on to its last token, which may be white space after the marker.
            closes |= (completes | (state.progress >= state.marker.size)) & (token != state.forced)
        left, is_open = state.left - (state.left > 0), state.is_open & ~closes
        return replace(state, recent=recent, left=left, is_open=is_open, progress=progress)

    def apply(
        self, state: _BudgetState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        forced = state.forced[:, None]
        logits = put(logits, jnp.where(forced < 0, logits.shape[1], forced), _FORCED)
        return flag_unless(state.left >= 0, logits, params)


def with_forced_tokens_certain(logprobs: Float[Array, "B V"]) -> Float[Array, "B V"]:
    """Renormalises the rows in which a budget has forced a token, whose log-prob is then 0."""
    best = logprobs.max(axis=-1, keepdims=True)
    is_forced = (best >= _LEAST_FORCED) & (best < jnp.inf)
    return jnp.where(is_forced, jnp.where(logprobs == best, 0, -jnp.inf), logprobs)


def _encoded(text: str, tokenizer: TokenBytes | None) -> list[int]:
    encode = getattr(tokenizer, "encode", None)
    if encode is None:
        raise TypeError(f"end must be ids, unless a tokenizer can encode it; got {text!r:.80}")
    return [token for token in encode(text) if token not in encode("")]


def _ends_near(sequences: Sequences, end: Int[Array, "B L"], stop: Stop) -> Bool[Array, " B"]:
    """Whether at most `MAX_SPACES` tokens follow `end` in each row, none of them an EOS."""
    size = end.shape[1]
    last = sequences.last(size + MAX_SPACES)
    windows = last[:, np.arange(MAX_SPACES + 1)[:, None] + np.arange(size)]
    found = jnp.all((end[:, None] < 0) | (windows == end[:, None]), axis=-1)
    is_eos = jnp.any(last[:, size:, None] == stop.eos[:, None], axis=-1)
    eos_follows = jax.lax.cummax(jnp.pad(is_eos, ((0, 0), (0, 1))).astype(jnp.int8), 1, True)
    return jnp.any(found & (eos_follows == 0), axis=1)
