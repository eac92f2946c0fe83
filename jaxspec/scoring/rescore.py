"""Scores recorded tokens again, differentiably, as a policy gradient needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec import ops
from jaxspec.core.checks import as_logits
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorChain, ProcessorLike, as_processors
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, FloatArrayLike, IntLike, PyTree
from jaxspec.decoding.output import Generation
from jaxspec.decoding.records import EmittedNodes
from jaxspec.decoding.slots import explaining_samples
from jaxspec.ops import Cutoff, LogitRows
from jaxspec.ops.logits.weights import logprobs_of
from jaxspec.processors.replay import Replay, stop_for
from jaxspec.sampling import TokenLogprobs, keep_tokens, mask_logits
from jaxspec.sampling.arguments import checked_vocab_size


def rescore(
    logits: FloatArrayLike,
    output: Generation,
    params: SamplingParams | None,
    *,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    vocab_size: IntLike | None = None,
    backend: Backend = "auto",
) -> TokenLogprobs:
    """The three kinds of log-prob of `output.tokens` under `logits`; 0 outside `output.mask`.

    The logits that the tokens were drawn from give those recorded: on the kernels bit for bit,
    elsewhere within rounding. The processors restart with each turn, as they did then.

    With changed weights `logprobs` stays finite, because it is normalised over the recorded
    `kept_tokens`. Where those overflowed, it takes the `output.kept` best tokens under `logits`; if
    none were recorded, those that the filters keep now. Either way the drawn token is among them.

    Args:
        logits: Those that predict each new token, `[B, capacity, V]`; for instance
            `output.align(model(output.history(pad=0)))`.
        output: From `generate`, or a state's.
        params: The `SamplingParams` that `output` was drawn with. Here and in the next two,
            settings that differ by row need an entry for each row, samples included.
        processors: The processors that it was drawn with.
        stop: Its `Stop`. `MinLength` and `Constraint` need one that names the EOS ids.
        vocab_size: The number of real ids, if the logits are padded.
        backend: As in `generate`.
    """
    if not isinstance(output, Generation):
        raise TypeError(f"output must be a Generation; got {type(output).__name__}")
    logits = as_logits("logits", logits)
    if logits.shape[:-1] != output.tokens.shape:
        batch_size, capacity = output.tokens.shape
        raise ValueError(
            f"logits must have shape ({batch_size}, {capacity}, V), as output.align gives; "
            f"got {logits.shape}"
        )
    size = checked_vocab_size(vocab_size, logits)
    chain = as_processors(processors, size)
    stop = stop_for(chain, stop, size)
    return _rescore(logits, output, as_params("params", params), chain, stop, size, backend)


@jit_on_mesh(["output"], static_argnames=("vocab_size", "backend"))
def _rescore(
    raw: Array,
    output: Generation,
    params: SamplingParams,
    chain: ProcessorChain,
    stop: Stop,
    vocab_size: int,
    backend: str,
) -> TokenLogprobs:
    replay = Replay(chain, output, stop, vocab_size)
    with explaining_samples("rescore", len(raw), (params, chain, stop)):
        state, params = replay.first_state(), params.broadcast(raw.shape[:1])
    recorded = Recorded.of(output)
    raw = jnp.where(recorded.tokens[..., None] >= 0, raw[..., :vocab_size], 0)  # It may hold NaN.
    scores = scores_from(replay, state, 0, raw, recorded, params, backend, Details())
    return TokenLogprobs(**scores)


@dataclass(frozen=True)
class Details:
    """What `score` is asked for beside the log-probs."""

    entropy: bool = False
    top_logprobs: int = 0


@pytree
@dataclass(frozen=True)
class Recorded:
    """The tokens to score, with -1 where there is none, and the sets that they were drawn from."""

    tokens: Array
    kept_tokens: Array | None = None
    kept: Array | None = None

    @staticmethod
    def of(sequences: Sequences) -> "Recorded":
        tokens = jnp.where(sequences.mask, sequences.tokens, -1)
        if isinstance(sequences, Generation):
            return Recorded(tokens, sequences.kept_tokens, sequences.kept)
        return Recorded(tokens)


def scores_from(
    replay: Replay,
    state: PyTree,
    start: Int[Array, ""] | int,
    raw: Float[Array, "B M V"],
    recorded: Recorded,
    params: SamplingParams,
    backend: str,
    details: Details,
) -> dict[str, Array]:
    """The fields of `Scores` at the `M` positions from `start` on, given the processors' `state`.

    It gives the operations the same operands as decoding does, so equal logits give equal bits.
    """
    tokens, size = recorded.tokens, replay.vocab_size
    # Every derivative goes through this one cast, so the terms of a logit's gradient are summed in
    # float32. For a likely token they nearly cancel, and 16 bits would lose what is left.
    wide = raw.astype(jnp.float32)
    logits, params = replay.process(state, start, wide, params)
    values = jax.lax.stop_gradient(raw if logits is wide else logits)

    def with_cutoff(
        values: Array, logits: Array, params: SamplingParams
    ) -> tuple[LogitRows, Cutoff]:
        """Finds the cutoff from `values`, and differentiates through the equal `logits`."""
        cutoff = ops.find_cutoff(LogitRows(values, params, size, backend), details=True)
        rows = LogitRows(logits, params, size, backend)
        return rows, ops.differentiable(cutoff, rows)

    # Padding is made greedy, which is cheapest. Its logits all tie, which is a filter's worst case.
    top_k = jnp.where(tokens < 0, 1, params.top_k)
    rows, cutoff = with_cutoff(values, logits, params.replace(top_k=top_k))
    own = None if logits is wide else with_cutoff(raw, wide, SamplingParams())
    scores = logprobs_of(rows, tokens, cutoff)
    if own:
        scores["raw_logprobs"] = logprobs_of(own[0], tokens, own[1])["raw_logprobs"]

    kept_now = cutoff.keeps(values, jnp.arange(size)) & (values > -jnp.inf)
    kept = kept_now if recorded.kept is None else _recorded_sets(values, recorded, backend)
    kept |= jnp.arange(size) == tokens[..., None]
    greedy = params.temperature == 0
    changed = jnp.any(kept != kept_now, axis=-1) & (tokens >= 0) & ~greedy
    over_kept = _normalised_over(kept, logits, params.temperature, tokens, changed)
    scores["logprobs"] = jnp.where(changed, over_kept, jnp.where(greedy, 0, scores["logprobs"]))
    scores["tempered_logprobs"] = jnp.where(greedy, 0, scores["tempered_logprobs"])

    if details.entropy:
        scores["entropy"], scores["tempered_entropy"] = ops.entropies(rows, cutoff)
    if count := details.top_logprobs:
        every = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        scores |= EmittedNodes(every, rows, cutoff, own).lists({"top": count})
    return scores


def _normalised_over(
    kept: Bool[Array, "B M V"],
    logits: Float[Array, "B M V"],
    temperature: Float[Array, "B M"],
    tokens: Int[Array, "B M"],
    needed: Bool[Array, "B M"],
) -> Float[Array, "B M"]:
    """The log-probs of `tokens`, normalised over the set `kept`, which no cutoff describes."""
    tempered = logits.astype(jnp.float32) / jnp.where(needed, temperature, 1)[..., None]
    # A position that is not needed may have no finite logit, which would poison the gradient.
    tempered = jnp.where(needed[..., None], jnp.where(kept, tempered, -jnp.inf), 0)
    own = jnp.take_along_axis(tempered, jnp.maximum(tokens, 0)[..., None], axis=-1)
    return own[..., 0] - jax.nn.logsumexp(tempered, axis=-1)


def _recorded_sets(logits: Array, recorded: Recorded, backend: str) -> Bool[Array, "B M V"]:
    """The recorded kept sets. One that overflowed is replaced by as many of the best `logits`."""
    assert recorded.kept_tokens is not None
    assert recorded.kept is not None
    overflowed = recorded.kept > recorded.kept_tokens.shape[-1]
    best = SamplingParams(top_k=jnp.where(overflowed, recorded.kept, 1))
    masked = jnp.where(
        overflowed[..., None],
        mask_logits(logits, best, backend=backend),
        keep_tokens(logits, recorded.kept_tokens),
    )
    return masked > -jnp.inf
