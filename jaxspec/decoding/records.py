"""The optional records of each drawn token: log-probs, alternatives, entropy and kept sets."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import flag, static_int
from jaxspec.core.params import SamplingParams
from jaxspec.core.rows import append, gather
from jaxspec.core.verdict import Verdict
from jaxspec.decoding.output import Generation
from jaxspec.sampling import probs, sorted_candidates, token_logprobs


@dataclass(frozen=True)
class Records:
    """Which records to keep; the fields are the arguments of `generate`."""

    top_logprobs: int
    entropy: bool
    kept_tokens: int

    @staticmethod
    def checked(vocab_size: int, top_logprobs: Any, entropy: Any, kept_tokens: Any) -> "Records":
        return Records(
            static_int("top_logprobs", top_logprobs, 0, vocab_size),
            flag("entropy", entropy),
            static_int("kept_tokens", kept_tokens, 0, vocab_size),
        )

    def buffers(self, shape: tuple[int, ...]) -> dict[str, Array]:
        """Blank fields of a `Generation` whose `tokens` have this shape."""
        buffers = {}
        if count := self.top_logprobs:
            buffers["top_tokens"] = jnp.full((*shape, count), -1, jnp.int32)
            buffers["top_logprobs"] = jnp.zeros((*shape, count), jnp.float32)
            buffers["top_raw_logprobs"] = jnp.zeros((*shape, count), jnp.float32)
        if self.entropy:
            buffers["entropy"] = buffers["tempered_entropy"] = jnp.zeros(shape, jnp.float32)
        if count := self.kept_tokens:
            buffers["kept_tokens"] = jnp.full((*shape, count), -1, jnp.int32)
            buffers["kept"] = jnp.zeros(shape, jnp.int32)
        return buffers


@dataclass(frozen=True)
class Draws:
    """The distributions that a round's tokens come from, one for each slot of its verdict."""

    raw_logits: Float[Array, "B K1 V"]
    logits: Float[Array, "B K1 V"]
    params: SamplingParams
    backend: str

    @staticmethod
    def along(
        path: Int[Array, "B K1"], raw: Array, logits: Array, params: SamplingParams, backend: str
    ) -> "Draws":
        raw, logits, params = gather((raw, logits, params), path)
        return Draws(raw, logits, params, backend)

    def with_logprobs(self, verdict: Verdict) -> Verdict:
        """`verdict` with the three kinds of log-prob."""
        processed = token_logprobs(self.logits, verdict.tokens, self.params, backend=self.backend)
        return replace(
            verdict,
            logprobs=processed.logprobs,
            tempered_logprobs=processed.tempered_logprobs,
            raw_logprobs=self._raw_logprobs(verdict.tokens),
        )

    def record(self, output: Generation, start: Array, count: Array) -> Generation:
        """`output` with the other records of each row's first `count` draws, from `start` on."""
        blocks = {}
        if output.top_tokens is not None:
            blocks |= self._alternatives(output.top_tokens.shape[-1])
        if output.entropy is not None:
            blocks["entropy"] = self._entropy(self.params)
            blocks["tempered_entropy"] = self._entropy(self.params.without_filters())
        if output.kept_tokens is not None:
            listed = self._candidates(output.kept_tokens.shape[-1])
            blocks |= {"kept_tokens": listed.tokens, "kept": listed.kept}
        buffers = {
            name: append(getattr(output, name), start, block, count)
            for name, block in blocks.items()
        }
        return replace(output, **buffers)

    def _alternatives(self, count: int) -> dict[str, Array]:
        unfiltered = replace(self, params=SamplingParams())
        tokens = unfiltered._candidates(count).tokens
        raw = jax.vmap(self._raw_logprobs, 2, 2)(tokens)
        return {
            "top_tokens": tokens,
            "top_logprobs": jnp.log(self._candidates(count).probs),
            "top_raw_logprobs": jnp.where(tokens < 0, -jnp.inf, raw),
        }

    def _raw_logprobs(self, tokens: Int[Array, "B K1"]) -> Float[Array, "B K1"]:
        return token_logprobs(self.raw_logits, tokens, backend="xla").raw_logprobs

    def _entropy(self, params: SamplingParams) -> Float[Array, "B K1"]:
        return jax.scipy.special.entr(probs(self.logits, params, backend=self.backend)).sum(axis=-1)

    def _candidates(self, limit: int) -> Any:
        return sorted_candidates(self.logits, self.params, limit=limit, backend=self.backend)
