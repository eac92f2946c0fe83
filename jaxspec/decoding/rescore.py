"""Scores recorded tokens again, differentiably, as a policy gradient needs."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import as_logits
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import Processor, ProcessorChain, as_processors
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, FloatArrayLike, IntLike, PyTree
from jaxspec.decoding.output import Generation
from jaxspec.processors.replay import state_after_prompts, stop_for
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

    With unchanged weights they equal those recorded, within rounding. With changed weights
    `logprobs` stays finite, because it is normalised over the recorded `kept_tokens`. Where those
    overflowed, it takes the `output.kept` best tokens under `logits`; if none were recorded,
    those that the filters keep now. Either way the drawn token is among them.

    Args:
        logits: Those that predict each new token, `[B, capacity, V]`; for instance
            `output.align(model(output.history(pad=0)))`.
        output: From `generate`.
        params: Those that `output` was drawn with, like `processors` and `stop`, but with settings
            for each of its rows. Only `MinLength` needs `stop`, which must then name the EOS ids.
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
    tokens, drawn = output.tokens, output.mask
    raw = jnp.where(drawn[..., None], raw[..., :vocab_size].astype(jnp.float32), 0)
    with _explaining_samples(len(tokens), (params, chain, stop)):
        logits, params = _processed(raw, output, params, chain, stop)
    kept = _kept(jax.lax.stop_gradient(logits), output, params, backend)

    sampled = drawn & (params.temperature != 0)
    tempered = logits / jnp.where(sampled, params.temperature, 1)[..., None]
    return TokenLogprobs(
        logprobs=_score(jnp.where(kept, tempered, -jnp.inf), tokens, sampled),
        tempered_logprobs=_score(tempered, tokens, sampled),
        raw_logprobs=_score(raw, tokens, drawn),
    )


@contextlib.contextmanager
def _explaining_samples(num_rows: int, settings: PyTree) -> Iterator[None]:
    """Adds the likely cause to an error, if a setting has an entry a prompt and not a row."""
    try:
        yield
    except ValueError as error:
        counts = (len(leaf) for leaf in jax.tree.leaves(settings) if jnp.ndim(leaf))
        count = next((n for n in counts if 1 < n < num_rows and num_rows % n == 0), None)
        if count is None:
            raise
        samples = num_rows // count
        raise ValueError(
            f"{error}. Unlike generate, rescore needs an entry for each sample, and output has "
            f"{num_rows} rows: if they are {count} prompts with num_samples={samples}, repeat "
            f"each entry {samples} times, as np.repeat(values, {samples}, axis=0) does"
        ) from error


def _processed(
    raw: Array, output: Generation, params: SamplingParams, chain: ProcessorChain, stop: Stop
) -> tuple[Array, SamplingParams]:
    """Each position's logits and parameters, given its own history."""
    if not chain.processors:
        return raw, params.broadcast(raw.shape[:2])

    def at_position(
        state: PyTree, inputs: tuple[Array, Array]
    ) -> tuple[PyTree, tuple[Array, SamplingParams]]:
        logits, token = inputs
        result = chain.apply(state, logits, params.broadcast(token.shape))
        return chain.advance(state, jnp.maximum(token, 0)), result

    state = state_after_prompts(chain, output, stop, raw.shape[-1])
    _, results = jax.lax.scan(at_position, state, (raw.swapaxes(0, 1), output.tokens.T))
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), results)


def _kept(
    logits: Array, output: Generation, params: SamplingParams, backend: str
) -> Bool[Array, "B C V"]:
    if output.kept_tokens is None:
        masked = mask_logits(logits, params, backend=backend)
    else:
        best = mask_logits(logits, SamplingParams(top_k=output.kept), backend=backend)
        listed = keep_tokens(logits, output.kept_tokens)
        masked = jnp.where(output.kept_overflow[..., None], best, listed)
    return (masked > -jnp.inf) | (jnp.arange(logits.shape[-1]) == output.tokens[..., None])


def _score(
    logits: Float[Array, "B C V"], tokens: Int[Array, "B C"], where: Bool[Array, "B C"]
) -> Float[Array, "B C"]:
    # Positions that are not scored may have no finite logit, which would poison the gradient.
    scores = jax.nn.log_softmax(jnp.where(where[..., None], logits, 0))
    chosen = jnp.take_along_axis(scores, jnp.maximum(tokens, 0)[..., None], axis=-1)
    return jnp.where(where, chosen[..., 0], 0)
