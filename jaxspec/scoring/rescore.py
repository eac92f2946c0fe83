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
from jaxspec.core.processor import Processor, ProcessorChain, as_processors
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, FloatArrayLike, IntLike, PyTree
from jaxspec.decoding.output import Generation
from jaxspec.decoding.slots import explaining_samples
from jaxspec.ops import Cutoff, Rows
from jaxspec.ops.logits.weights import logprobs_of
from jaxspec.processors.replay import Replay, stop_for
from jaxspec.sampling import TokenLogprobs, keep_tokens, mask_logits
from jaxspec.sampling.arguments import checked_vocab_size


def rescore(
    logits: FloatArrayLike,
    output: Generation,
    params: SamplingParams | None,
    *,
    processors: Sequence[Processor] = (),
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
        params: Those that `output` was drawn with, like `processors` and `stop`, but with settings
            for each of its rows. `MinLength` and `Constraint` need a `stop` that names the EOS ids.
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
    return logprobs_from(replay, state, 0, raw, Recorded.of(output), params, backend)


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


def logprobs_from(
    replay: Replay,
    state: PyTree,
    start: Int[Array, ""] | int,
    raw: Float[Array, "B M W"],
    recorded: Recorded,
    params: SamplingParams,
    backend: str,
) -> TokenLogprobs:
    """Scores the `M` places from `start` on, where the processors have `state`.

    It hands the operations what a round hands them, so equal logits give equal bits.
    """
    tokens, size = recorded.tokens, replay.vocab_size
    raw = jnp.where(tokens[..., None] >= 0, raw[..., :size], 0)
    logits, params = replay.process(state, start, raw, params)

    def scored(logits: Array, params: SamplingParams) -> tuple[dict[str, Array], Cutoff]:
        rows = Rows(logits, params, size, backend)
        cutoff = ops.differentiable(ops.find_cutoff(rows, details=True), rows)
        return logprobs_of(rows, tokens, cutoff), cutoff

    # A greedy row costs least, and the ties of a blank one would cost most.
    scores, cutoff = scored(logits, params.replace(top_k=jnp.where(tokens < 0, 1, params.top_k)))
    if logits is not raw:
        scores["raw_logprobs"] = scored(raw, SamplingParams())[0]["raw_logprobs"]

    values = jax.lax.stop_gradient(logits)
    kept_now = cutoff.keeps(values, jnp.arange(size)) & (values > -jnp.inf)
    kept = _kept_then(values, recorded, backend) if recorded.kept is not None else kept_now
    kept |= jnp.arange(size) == tokens[..., None]
    greedy = params.temperature == 0
    changed = jnp.any(kept != kept_now, axis=-1) & (tokens >= 0) & ~greedy
    over_kept = _normalised_over(kept, logits, params.temperature, tokens, changed)
    return TokenLogprobs(
        logprobs=jnp.where(changed, over_kept, jnp.where(greedy, 0, scores["logprobs"])),
        tempered_logprobs=jnp.where(greedy, 0, scores["tempered_logprobs"]),
        raw_logprobs=scores["raw_logprobs"],
    )


def _normalised_over(
    kept: Bool[Array, "B M V"],
    logits: Float[Array, "B M V"],
    temperature: Float[Array, "B M"],
    tokens: Int[Array, "B M"],
    needed: Bool[Array, "B M"],
) -> Float[Array, "B M"]:
    """Log-probs within another set than the filters keep now, which no cutoff describes."""
    tempered = logits.astype(jnp.float32) / jnp.where(needed, temperature, 1)[..., None]
    # A place that is not needed may have no finite logit, which would poison the gradient.
    tempered = jnp.where(needed[..., None], jnp.where(kept, tempered, -jnp.inf), 0)
    own = jnp.take_along_axis(tempered, jnp.maximum(tokens, 0)[..., None], axis=-1)
    return own[..., 0] - jax.nn.logsumexp(tempered, axis=-1)


def _kept_then(logits: Array, recorded: Recorded, backend: str) -> Bool[Array, "B M V"]:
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
