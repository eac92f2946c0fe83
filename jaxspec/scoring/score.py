"""Scores given continuations with a model, a few positions at a time, so that logits stay small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import concrete, flag, is_traced, static_int
from jaxspec.core.jax_utils.gradients import scan_with_float32_gradients
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.prompts import Continuations, as_continuations, is_matrix, is_padded
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import AnyArray, Backend, IntLike, Prompts, PyTree
from jaxspec.decoding.round import head_logits
from jaxspec.decoding.slots import explaining_samples
from jaxspec.decoding.state import Decoder, as_decoder
from jaxspec.models.whole_pass import whole_pass
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.replay import Replay
from jaxspec.scoring.rescore import Details, Recorded, scores_from

_LOGITS_AT_ONCE = 20_000_000
# Fewer on a CPU, which also holds a piece's whole gradient of the head until it adds that.
_LOGITS_AT_ONCE_ON_CPU = 5_000_000
_SAVED_STATE_BYTES = 2**26


@pytree
@dataclass(frozen=True)
class Scores:
    """The log-probs of given tokens. Outside `mask`, ids are -1, flags false and numbers 0.

    Attributes:
        logprobs: Under the processed, tempered and filtered distribution, normalised as in
            `rescore`: over a set that holds the token.
        tempered_logprobs: The same without the filters.
        raw_logprobs: The model's own.
        mask: Which positions were scored.
        entropy: With `entropy=True`, in nats, over the tokens that the filters keep now.
        tempered_entropy: The same without the filters.
        top_tokens: With `top_logprobs=N`, the `N` best tokens by processed logit, best first;
            then -1, if fewer have a logit above `-inf`.
        top_logprobs: Theirs, as in `logprobs`: `-inf` for a token that a filter drops now.
        top_raw_logprobs: Theirs, as in `raw_logprobs`.
        is_greedy: With `top_logprobs`, whether the given token is the first of `top_tokens`.
    """

    logprobs: Float[Array, "B T"]
    tempered_logprobs: Float[Array, "B T"]
    raw_logprobs: Float[Array, "B T"]
    mask: Bool[Array, "B T"]
    entropy: Float[Array, "B T"] | None = field(default=None, metadata={"added": True})
    tempered_entropy: Float[Array, "B T"] | None = field(default=None, metadata={"added": True})
    top_tokens: Int[Array, "B T N"] | None = field(default=None, metadata={"added": True})
    top_logprobs: Float[Array, "B T N"] | None = field(default=None, metadata={"added": True})
    top_raw_logprobs: Float[Array, "B T N"] | None = field(default=None, metadata={"added": True})
    is_greedy: Bool[Array, "B T"] | None = field(default=None, metadata={"added": True})


def score(
    model: Model,
    prompts: Prompts | Sequences,
    continuations: Prompts | Sequences | None = None,
    params: SamplingParams | None = None,
    processors: Sequence[ProcessorLike] = (),
    stop: Stop | None = None,
    *,
    entropy: bool = False,
    top_logprobs: IntLike = 0,
    backend: Backend = "auto",
) -> Scores:
    """The log-probs of each continuation after its prompt, differentiable in the model's weights.

    The head runs on a few positions at a time, forward and backward, so all logits never exist at
    once. Its gradient is summed in float32. A row with a traced id out of range, or too long for
    the context, scores NaN.

    Args:
        model: The model to score with.
        prompts: As in `generate`. Or a `Generation`, which brings both prompts and continuations:
            its drawn tokens are scored, in all turns, and `T` is its capacity.
        continuations: Lists of ids, which may be empty; an array `[B, T]` padded at the end with
            -1; or a tuple of an array and lengths `[B]`. Or a `Generation`, to score its tokens
            after other prompts.
        params: A `SamplingParams`; by default, temperature 1 and no filter. Here and in the next
            two, settings that differ by row need an entry for each row, samples included.
        processors: A list of `Processor`s, which are replayed along each row.
        stop: The EOS ids that the processors see; by default, the model's. It cuts nothing short.
        entropy: Whether to give each position's entropies too. They are differentiable.
        top_logprobs: How many of each position's most likely tokens to list.
        backend: As in `generate`.
    """
    decoder = as_decoder(model, None, processors, backend=backend)
    params, stop = as_params("params", params), as_stop(stop, model.eos, model.vocab_size)
    top_logprobs = static_int("top_logprobs", top_logprobs, 0, model.vocab_size)
    details = Details(flag("entropy", entropy), top_logprobs)
    if isinstance(prompts, Sequences):
        if continuations is not None:
            raise TypeError(
                "continuations must be None, as a Generation brings its own; got "
                f"{type(continuations).__name__}. Pass params= by name"
            )
        prompts, continuations = (jnp.asarray(prompts.prompts), prompts.prompt_lengths), prompts
    if continuations is None:
        raise TypeError("continuations must be given, unless prompts is a Generation; got None")

    # What comes from the host is padded to a bucket. An array on a device keeps its width.
    matrix = _matrix(prompts)
    width = matrix.shape[1] if isinstance(matrix, jax.Array) else None
    started = Sequences.start(
        prompts, 0, capacity=1, prompt_capacity=width, vocab_size=model.vocab_size
    )
    if isinstance(continuations, Sequences):
        rollout, tokens = continuations, jnp.asarray(continuations.tokens)
    else:
        rollout, tokens = None, continuations
    given = as_continuations("continuations", tokens, len(started.tokens), model.vocab_size)
    _check_context(started.prompt_lengths, given.counts(), model.context_length)
    scores = _score(decoder, started, given, rollout, params, stop, details)
    matrix = _matrix(tokens)
    length = int(given.counts().max()) if matrix is None else matrix.shape[1]
    return jax.tree.map(lambda leaf: _first_columns(leaf, length), scores)


def _matrix(tokens: Prompts) -> AnyArray | None:
    """The array `[B, T]` that holds the tokens; None if they are lists."""
    array = tokens[0] if is_padded(tokens) else tokens
    return array if is_matrix(array) else None


def _first_columns(array: Array, count: int) -> Array:
    """`array[:, :count]`, cut on the host: a slice on the device compiles for each `count`."""
    if count == array.shape[1] or is_traced(array) or not array.is_fully_addressable:
        return array[:, :count]
    sharding = array.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    return jax.device_put(np.asarray(array)[:, :count], sharding if array.committed else None)


def _check_context(prompts: AnyArray, continuations: AnyArray, context_length: int | None) -> None:
    """Raises if a row's two lengths are known, and together exceed the context."""
    first, second = concrete(prompts), concrete(continuations)
    if context_length is None or first is None or second is None:
        return
    for row in np.flatnonzero(first + second > context_length):
        raise ValueError(
            f"a prompt and its continuation must fit the model's context of {context_length} "
            f"tokens; got {first[row]} + {second[row]} in row {row}. If the model can go further, "
            "load it with a larger context_length="
        )


@jit_on_mesh(["started", "given"], static_argnames="details")
def _score(
    decoder: Decoder,
    started: Sequences,
    given: Continuations,
    rollout: Sequences | None,
    params: SamplingParams,
    stop: Stop,
    details: Details,
) -> Scores:
    model, counts = decoder.model, jnp.asarray(given.counts())
    ids = jnp.clip(given.tokens, 0, model.vocab_size - 1)
    tokens = jnp.where(jnp.arange(ids.shape[1]) < counts[:, None], ids, -1)
    sequences = replace(
        rollout or replace(started, max_new_tokens=counts, lengths=counts),
        prompts=started.prompts,
        prompt_lengths=started.prompt_lengths,
        tokens=tokens,
    )
    ok = given.are_valid(model.vocab_size) & (started.finish_reason != FinishReason.INVALID)
    if model.context_length is not None:
        ok &= sequences.total_lengths <= model.context_length

    with backend_scope(decoder.backend):
        history = sequences.history(pad=0)[:, : model.context_length]
        hidden = sequences.align(whole_pass(model, history).hidden)
        scores = _in_pieces(decoder, hidden, sequences, params, stop, details)
    mask = sequences.mask

    def masked(leaf: Array) -> Array:
        kept, sound = (jnp.expand_dims(x, range(x.ndim, leaf.ndim)) for x in (mask, ok))
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            return jnp.where(kept & sound, leaf, -1)
        return jnp.where(kept, jnp.where(sound, leaf, jnp.nan), 0)

    scores = jax.tree.map(masked, scores)
    if details.top_logprobs:
        scores["is_greedy"] = mask & (scores["top_tokens"][..., 0] == tokens)
    return Scores(**scores, mask=mask)


def _in_pieces(
    decoder: Decoder,
    hidden: Float[Array, "B T D"],
    sequences: Sequences,
    params: SamplingParams,
    stop: Stop,
    details: Details,
) -> dict[str, Array]:
    """Runs the head and scores its logits a piece at a time. The backward pass recomputes each."""
    model, (batch_size, length) = decoder.model, sequences.tokens.shape
    most = _LOGITS_AT_ONCE_ON_CPU if jax.default_backend() == "cpu" else _LOGITS_AT_ONCE
    count = -(-length // max(most // (batch_size * model.vocab_size), 1))
    size = -(-length // count)
    replay = Replay(jax.lax.stop_gradient(decoder.processors), sequences, stop, model.vocab_size)
    with explaining_samples("score", batch_size, (params, decoder.processors, stop)):
        state_at, params = _processor_states(replay, count, size), params.broadcast((batch_size,))

    def cut(array: Array, fill: int) -> Array:
        widths = [(0, 0), (0, count * size - length)] + [(0, 0)] * (array.ndim - 2)
        padded = jnp.pad(array, widths, constant_values=fill)
        return padded.reshape(batch_size, count, size, *array.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def score_piece(_: None, piece: tuple[Array, Array, Recorded]) -> tuple[None, PyTree]:
        start, hidden, recorded = piece
        # A NaN in the padding would reach the gradient of the head's weights.
        logits = head_logits(model, jnp.where(recorded.tokens[..., None] >= 0, hidden, 0))
        state, backend = state_at(start), decoder.backend
        return None, scores_from(replay, state, start, logits, recorded, params, backend, details)

    recorded = jax.tree.map(lambda leaf: cut(leaf, -1), Recorded.of(sequences))
    pieces = size * jnp.arange(count), cut(hidden, 0), recorded
    _, scores = scan_with_float32_gradients(score_piece, None, pieces)
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], scores)


def _processor_states(replay: Replay, count: int, size: int) -> Callable[[Array], PyTree]:
    """Gives the processors' state at the start of any of `count` pieces of `size` positions.

    The backward pass takes the pieces in reverse, and a state may be as wide as the vocabulary. So
    only some are saved, and the others are reached from the last before them.
    """
    first = replay.first_state()
    num_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(first))
    if not num_bytes:
        return lambda start: first
    stride = size * -(-count // max(_SAVED_STATE_BYTES // num_bytes, 1))

    def save(state: PyTree, start: Array) -> tuple[PyTree, PyTree]:
        return jax.lax.fori_loop(start, start + stride, replay.advance, state), state

    _, saved = jax.lax.scan(save, first, jnp.arange(0, count * size, stride))

    def state_at(start: Array) -> PyTree:
        state = jax.tree.map(lambda leaf: leaf[start // stride], saved)
        return jax.lax.fori_loop(start - start % stride, start, replay.advance, state)

    return state_at
