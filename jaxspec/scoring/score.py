"""Scores given continuations with a model, a few positions at a time, so that logits stay small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import concrete, flag, is_traced, static_int
from jaxspec.core.jax_utils.chunks import map_chunks
from jaxspec.core.jax_utils.gradients import as_stored
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Model
from jaxspec.core.packing import Groups, num_streams
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.prompts import Continuations, as_continuations, is_matrix, is_padded
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import AnyArray, Backend, IntLike, Prompts, PyTree
from jaxspec.decoding.output import Rollouts
from jaxspec.decoding.round import head_logits
from jaxspec.decoding.slots import explaining_samples
from jaxspec.decoding.state import Decoder, as_decoder
from jaxspec.models.network.sharding import with_head_gathered
from jaxspec.models.whole_pass import whole_pass
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.replay import Replay
from jaxspec.scoring.rescore import Details, Recorded, scores_from

# Each piece adds to the gradient of the whole head, so it must not be small.
_LOGITS_AT_ONCE = 250_000_000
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
    group_size = _group_size(prompts)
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
    scores = _score(decoder, started, given, rollout, params, stop, details, group_size)
    matrix = _matrix(tokens)
    length = int(given.counts().max()) if matrix is None else matrix.shape[1]
    return jax.tree.map(lambda leaf: _first_columns(leaf, length), scores)


def _group_size(batch: Prompts | Sequences) -> int:
    """A batch's stated group size, or 1 if its rows are seen to have been sliced or shuffled."""
    if not isinstance(batch, Rollouts) or len(batch.prompts) % batch.group_size:
        return 1
    size, known = batch.group_size, concrete(batch.prompts)
    return size if known is None or (known == known[::size].repeat(size, axis=0)).all() else 1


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


@jit_on_mesh(["started", "given"], static_argnames=("details", "group_size"))
def _score(
    decoder: Decoder,
    started: Sequences,
    given: Continuations,
    rollout: Sequences | None,
    params: SamplingParams,
    stop: Stop,
    details: Details,
    group_size: int,
) -> Scores:
    model, counts = as_stored(decoder.model), jnp.asarray(given.counts())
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
        width = history.shape[1]
        groups = Groups(group_size, width + (group_size - 1) * min(tokens.shape[1], width))
        hidden = whole_pass(model, history, lengths=sequences.total_lengths, groups=groups).hidden
        decoder = replace(decoder, model=with_head_gathered(model))
        scores = _in_pieces(decoder, sequences.align(hidden), sequences, params, stop, details)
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
    """Runs the head and scores its logits a piece at a time. The backward pass recomputes each.

    Processors walk along the rows, so a piece is then some columns of all rows. Without any, the
    positions to score are moved to the front, and the head never sees the others.
    """
    model, shape, backend = decoder.model, sequences.tokens.shape, decoder.backend
    in_order = bool(decoder.processors.processors)
    rows = shape[0] if in_order else num_streams(shape[0], (model, hidden))
    length = sequences.tokens.size // rows
    most = _LOGITS_AT_ONCE_ON_CPU if jax.default_backend() == "cpu" else _LOGITS_AT_ONCE
    count = -(-length // max(most // (rows * model.vocab_size), 1))
    size = -(-length // count)
    replay = Replay(jax.lax.stop_gradient(decoder.processors), sequences, stop, model.vocab_size)
    with explaining_samples("score", shape[0], (params, decoder.processors, stop)):
        state_at, params = _processor_states(replay, count, size), params.broadcast(shape[:1])

    def score_piece(start: Array, piece: PyTree) -> dict[str, Array]:
        mask, hidden, recorded, own_params = piece
        # A NaN in the padding would reach the gradient of the head's weights.
        logits = head_logits(model, jnp.where(mask[..., None], hidden, 0))
        recorded = replace(recorded, tokens=jnp.where(mask, recorded.tokens, -1))
        settings = params if in_order else own_params
        state = state_at(start)
        return scores_from(replay, state, start, logits, recorded, settings, backend, details)

    positions = sequences.mask, hidden, Recorded.of(sequences), params.broadcast(shape)
    if in_order:
        return map_chunks(score_piece, positions, positions[0], size)
    positions = jax.tree.map(lambda x: x.reshape(rows, length, *x.shape[2:]), positions)
    order = jnp.argsort(~positions[0], axis=1)
    positions = gather(positions, order)
    scores = gather(map_chunks(score_piece, positions, positions[0], size), order.argsort(axis=1))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]), scores)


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
