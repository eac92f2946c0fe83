"""What a round can record about each token: log-probs, alternatives, entropy and the kept set."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec import ops
from jaxspec.core.jax_utils.rows import append, gather
from jaxspec.core.params import SamplingParams
from jaxspec.core.verifier import Verdict
from jaxspec.decoding.options import Settings
from jaxspec.decoding.output import Generation
from jaxspec.ops import Cutoff, LogitRows
from jaxspec.ops.logits.weights import logprobs_at


def blank_records(settings: Settings, shape: tuple[int, ...]) -> dict[str, Array]:
    """A `Generation`'s optional fields that `settings` ask for, for `tokens` of this shape."""
    buffers = {}
    if count := settings.top_logprobs:
        buffers["top_tokens"] = jnp.full((*shape, count), -1, jnp.int32)
        buffers["top_logprobs"] = jnp.zeros((*shape, count), jnp.float32)
        buffers["top_raw_logprobs"] = jnp.zeros((*shape, count), jnp.float32)
    if settings.entropy:
        buffers["entropy"] = buffers["tempered_entropy"] = jnp.zeros(shape, jnp.float32)
    if count := settings.kept_tokens:
        buffers["kept_tokens"] = jnp.full((*shape, count), -1, jnp.int32)
        buffers["kept"] = jnp.zeros(shape, jnp.int32)
    return buffers


def keeps_records(output: Generation) -> bool:
    """Whether anything is recorded beside the tokens."""
    return any(each is not None for each in (output.logprobs, output.entropy, output.kept_tokens))


@dataclass(frozen=True)
class EmittedNodes:
    """The distributions that a round's tokens come from.

    Attributes:
        path: The node of each slot of the verdict.
        rows: Every node's processed logits. Those off the path are greedy, which costs least.
        cutoff: The filters' cutoff in each of `rows`.
        raw: The model's own logits and their cutoffs, if processors stand between.
    """

    path: Int[Array, "B K1"]
    rows: LogitRows
    cutoff: Cutoff
    raw: tuple[LogitRows, Cutoff] | None

    @staticmethod
    def along(
        path: Int[Array, "B K1"], rows: LogitRows, cutoff: Cutoff | None, raw: Float[Array, "B N V"]
    ) -> "EmittedNodes":
        """The draws along `path`. `cutoff` is that of `rows`, if the verifier has found it."""
        rows = replace(rows, params=_only_along(path, rows.params, rows.shape))
        cutoff = cutoff or ops.find_cutoff(rows, details=True)
        if raw is rows.logits:
            return EmittedNodes(path, rows, cutoff, None)
        own = LogitRows(raw, SamplingParams(), rows.size, rows.backend)
        return EmittedNodes(path, rows, cutoff, (own, ops.find_cutoff(own, details=True)))

    def with_logprobs(self, verdict: Verdict) -> Verdict:
        """`verdict` with the three kinds of log-prob."""
        scores = self._logprobs(verdict.tokens[..., None], padding=0)
        return replace(verdict, **{name: score[..., 0] for name, score in scores.items()})

    def record(self, output: Generation, start: Array, count: Array) -> Generation:
        """`output` with the other records of each row's first `count` draws, from `start` on."""
        lists = {"top": output.top_tokens, "kept": output.kept_tokens}
        lengths = {name: ids.shape[-1] for name, ids in lists.items() if ids is not None}
        blocks = self.lists(lengths) if lengths else {}
        if output.entropy is not None:
            entropies = gather(ops.entropies(self.rows, self.cutoff), self.path)
            blocks["entropy"], blocks["tempered_entropy"] = entropies
        buffers = {
            name: append(getattr(output, name), start, block, count)
            for name, block in blocks.items()
        }
        return replace(output, **buffers)

    def lists(self, lengths: dict[str, int]) -> dict[str, Array]:
        """The alternatives and the kept tokens, which are both prefixes of one ranking."""
        temperature = self.rows.params.temperature
        unfiltered = SamplingParams(jnp.where(temperature == 0, 1, temperature))
        rows = replace(self.rows, params=_only_along(self.path, unfiltered, self.rows.shape))
        best = gather(ops.select_sorted(rows, limit=max(lengths.values())).tokens, self.path)
        blocks = {}
        if length := lengths.get("top"):
            scores = self._logprobs(best[..., :length], padding=-jnp.inf)
            blocks["top_tokens"] = best[..., :length]
            blocks["top_logprobs"] = scores["logprobs"]
            blocks["top_raw_logprobs"] = scores["raw_logprobs"]
        if length := lengths.get("kept"):
            assert self.cutoff.kept is not None
            blocks["kept"] = gather(self.cutoff.kept, self.path)
            is_kept = jnp.arange(length) < blocks["kept"][..., None]
            blocks["kept_tokens"] = jnp.where(is_kept, best[..., :length], -1)
        return blocks

    def _logprobs(self, tokens: Int[Array, "B K1 n"], padding: float) -> dict[str, Array]:
        ids = jnp.maximum(tokens, 0)

        def scored(rows: LogitRows, cutoff: Cutoff) -> dict[str, Array]:
            logits = jax.vmap(lambda x, nodes, ids: x[nodes[:, None], ids])(
                rows.logits, self.path, ids
            )
            at_nodes = (
                ops.differentiable(cutoff, rows),
                rows.params.broadcast(rows.shape).temperature,
            )
            return logprobs_at(logits, ids, *gather(at_nodes, self.path))

        scores = scored(self.rows, self.cutoff)
        if self.raw is not None:
            scores["raw_logprobs"] = scored(*self.raw)["raw_logprobs"]
        return {name: jnp.where(tokens < 0, padding, score) for name, score in scores.items()}


def _only_along(path: Array, params: SamplingParams, shape: tuple[int, ...]) -> SamplingParams:
    """`params` at the nodes of `path`, and greedy ones at the others."""
    if shape[1] == 1:
        return params
    on_path = jnp.any(path[:, None] == jnp.arange(shape[1])[:, None], axis=-1)
    params = params.broadcast(shape)
    return params.replace(top_k=jnp.where(on_path, params.top_k, 1))
