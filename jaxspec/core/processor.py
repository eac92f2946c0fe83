"""The processor protocol, and the chain that runs several processors as one.

A processor edits the logits, or the sampling parameters, according to a row's history.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeGuard, cast, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.core.function_processor import FunctionProcessor, LogitsFunction
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import check_batch_first, gather, map_nodes, put, select
from jaxspec.core.params import SamplingParams
from jaxspec.core.protocols import (
    AdvancesThrough,
    AmendsDrafts,
    AppliesToTree,
    ChecksVocabulary,
    Precedes,
    TakesKeys,
    UnbansEos,
    check_protocol,
    implements,
)
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree

# Unrolled calls of `advance` fuse with `apply`, so that no state is stored for each node.
_UNROLL = 8

_Edited = tuple[Array, SamplingParams]


@runtime_checkable
class Processor(Protocol):
    """A pytree with three pure methods, written for one position of each row.

    Its state is a pytree whose leaves have the batch as their first axis. Rows are copied and
    replaced through the state alone, so `init` puts there every setting that differs by row.
    Under speculation the state branches at every node, and rejected drafts leave no trace in it.

    It may also have these, which `jaxspec.core.protocols` declares:

    - A parameter `keys` in `init`, which then gets each row's request key.
    - `check(vocab_size)`, which refuses bad settings before they are traced.
    - `advance_through` and `apply_to_tree`, fast paths that give what `advance` and `apply` would.
    - `amend_drafts`, which tells drafters what must come next.
    - `unban_eos`, which lets a row end even if another processor has banned EOS.
    - `precedes`, which moves it ahead of the processors that must have the last word.
    """

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> PyTree:
        """The state after the prompts. `stop` has one entry a row."""
        ...

    def advance(self, state: PyTree, token: Int[Array, " B"]) -> PyTree:
        """The state after one more token, which is in range but may be one that `apply` bans."""
        ...

    def apply(
        self, state: PyTree, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        """The float32 logits and the `[B]` parameters for the next token."""
        ...


ProcessorLike: TypeAlias = Processor | LogitsFunction
"""A `Processor`, or a function that maps `[B, V]` logits and the `Sequences` so far to logits."""


@pytree
@dataclass(frozen=True)
class ProcessorChain:
    """Several processors, run in order, as one. An empty chain costs nothing."""

    processors: tuple[Processor, ...] = ()

    @property
    def members(self) -> tuple[Processor, ...]:
        """Its processors in order, with each nested chain replaced by its own members."""
        parts = (each.members if _is_chain(each) else [each] for each in self.processors)
        return tuple(member for part in parts for member in part)

    @property
    def takes_keys(self) -> bool:
        """Whether `init` needs the rows' request keys."""
        return any(map(_takes_keys, self.processors))

    def check(self, vocab_size: int) -> None:
        for each in self.processors:
            if implements(each, ChecksVocabulary):
                each.check(vocab_size=vocab_size)

    def init(
        self, sequences: Sequences, stop: Stop, vocab_size: int, keys: Array | None = None
    ) -> tuple[PyTree, ...]:
        return tuple(_init(each, sequences, stop, vocab_size, keys) for each in self.processors)

    def advance(self, state: PyTree, token: Int[Array, " B"]) -> tuple[PyTree, ...]:
        pairs = zip(self.processors, state, strict=True)
        return tuple(each.advance(own, token) for each, own in pairs)

    def apply(
        self, state: PyTree, logits: Float[Array, "B V"], params: SamplingParams
    ) -> tuple[Float[Array, "B V"], SamplingParams]:
        def unban(logits: Array) -> Array:
            no_drafts = jnp.zeros((len(logits), 1, 0), jnp.int32)
            return self.unban_eos(state, no_drafts, logits[:, None])[:, 0]

        return self._apply_each(_apply, unban, state, logits, params)

    def advance_through(self, state: PyTree, tokens: Int[Array, "B M"]) -> PyTree:
        """The state after each row's `tokens`, of which those below 0 are skipped."""
        pairs = zip(self.processors, state, strict=True)
        return tuple(_advance_through(each, own, tokens) for each, own in pairs)

    def apply_to_tree(
        self, state: PyTree, tree: DraftTree, logits: Float[Array, "B N V"], params: SamplingParams
    ) -> tuple[Float[Array, "B N V"], SamplingParams]:
        """Processes each node's logits with its own history, given the state at the root."""
        nodes = tree.lineages[..., 1:]
        drafts = jnp.where(nodes >= 0, gather(tree.tokens, nodes), -1)

        def at_every_node(
            each: Processor, own: PyTree, logits: Array, params: SamplingParams
        ) -> _Edited:
            return apply_at_nodes(each, own, drafts, logits, params)

        unban = functools.partial(self.unban_eos, state, drafts)
        params = params.broadcast(logits.shape[:2])
        return self._apply_each(at_every_node, unban, state, logits, params)

    def amend_drafts(self, state: PyTree, drafts: Int[Array, "B N K"]) -> Int[Array, "B N K"]:
        """Paths of drafts from the root, as each processor that can has amended them."""
        for each, own in zip(self.processors, state, strict=True):
            if implements(each, AmendsDrafts):
                drafts = each.amend_drafts(own, drafts)
        return drafts

    def unban_eos(
        self, state: PyTree, drafts: Int[Array, "B N K"], logits: Float[Array, "B N V"]
    ) -> Float[Array, "B N V"]:
        """`logits`, with EOS possible again wherever a processor leaves no other token."""
        for each, own in zip(self.processors, state, strict=True):
            if implements(each, UnbansEos):
                logits = each.unban_eos(own, drafts, logits)
        return logits

    def _apply_each(
        self,
        apply: Callable[[Processor, PyTree, Array, SamplingParams], _Edited],
        unban_eos: Callable[[Array], Array],
        state: PyTree,
        logits: Array,
        params: SamplingParams,
    ) -> _Edited:
        flagged = jnp.zeros(logits.shape[:-1], bool)
        for each, own in zip(self.processors, state, strict=True):
            logits, params = apply(each, own, logits.astype(jnp.float32), params)
            params = params.broadcast(logits.shape[:-1])
            flagged |= jnp.isnan(params.temperature)
        if len(self.processors) < 2:
            return logits, params
        # Another processor may have banned EOS, or cleared a flag.
        return flag_unless(~flagged, unban_eos(logits), params)


def apply_at_nodes(
    processor: Processor,
    state: PyTree,
    drafts: Int[Array, "B N K"],
    logits: Float[Array, "B N V"],
    params: SamplingParams,
) -> _Edited:
    """A processor's `apply_to_tree`, or the same from its other methods if it has none."""
    # A chain's own `apply_to_tree` takes a tree, not paths of drafts.
    if not isinstance(processor, ProcessorChain) and implements(processor, AppliesToTree):
        return processor.apply_to_tree(state, drafts, logits, params)

    def at_node(drafts: Array, logits: Array, params: SamplingParams) -> _Edited:
        return _apply(processor, _advance_through(processor, state, drafts), logits, params)

    return map_nodes(at_node, drafts, logits, params)


def flag_unless(
    valid: Bool[Array, "..."], logits: Float[Array, "..."], params: SamplingParams
) -> tuple[Float[Array, "..."], SamplingParams]:
    """Flags the rows that are not `valid`, so that their draws have `ok = False`.

    It writes one NaN logit, which needs no pass over the row. A later processor could overwrite
    that logit, so it also sets the temperature to NaN, from which the chain writes it again.
    """
    rows = logits.shape[:-1]
    valid, params = per_row("valid", valid, rows), params.broadcast(rows)
    flagged = params.replace(temperature=jnp.where(valid, params.temperature, jnp.nan))
    first = jnp.where(valid, logits.shape[-1], 0)[..., None]
    return put(logits, first, jnp.nan), flagged


def init_samples(
    chain: ProcessorChain, sequences: Sequences, stop: Stop, vocab_size: int, keys: Array
) -> tuple[PyTree, ...]:
    """`chain.init` for several samples of each prompt, which stand next to each other.

    Each processor's `init` sees a row for every sample, as it does when `score` replays them.

    Args:
        sequences: A row for each prompt, like `stop`.
        keys: The request key of each sample.
    """
    num_prompts = len(sequences.tokens)

    def repeat(leaf: Array) -> Array:
        by_prompt = jnp.shape(leaf)[:1] == (num_prompts,)
        return jnp.repeat(leaf, len(keys) // num_prompts, axis=0) if by_prompt else leaf

    samples, stops = jax.tree.map(repeat, (sequences, stop))

    def init(processor: Processor) -> PyTree:
        # A processor does not say which of its arrays have an entry for each prompt. If any has,
        # its `init` fails on the samples' rows until those arrays are repeated too.
        with contextlib.suppress(Exception):
            return _init(processor, samples, stops, vocab_size, keys)
        with contextlib.suppress(Exception):
            return _init(jax.tree.map(repeat, processor), samples, stops, vocab_size, keys)
        # Its settings fit only the prompts' rows, or they are wrong and this raises.
        states = map_nodes(
            lambda keys: _init(processor, sequences, stop, vocab_size, keys),
            keys.reshape(num_prompts, -1),
        )
        return jax.tree.map(lambda leaf: leaf.reshape(len(keys), *leaf.shape[2:]), states)

    return tuple(map(init, chain.processors))


def _init(
    processor: Processor, sequences: Sequences, stop: Stop, vocab_size: int, keys: Array | None
) -> PyTree:
    name = type(processor).__name__
    if not _takes_keys(processor):
        state = processor.init(sequences, stop, vocab_size)
    elif keys is None:
        raise ValueError(
            f"{name}.init takes keys, but these rows have none. beam_search has no keys, and score "
            "finds them only in a Generation that was drawn with such a processor"
        )
    else:
        state = cast(TakesKeys, processor).init(sequences, stop, vocab_size, keys=keys)
    check_batch_first(f"{name}'s state", state, len(sequences.tokens))
    return state


def _takes_keys(processor: Processor) -> bool:
    if isinstance(processor, ProcessorChain):
        return processor.takes_keys
    return implements(processor, TakesKeys)


def _apply(processor: Processor, state: PyTree, logits: Array, params: SamplingParams) -> _Edited:
    edited, params = processor.apply(state, logits, params)
    if edited.shape != logits.shape:
        raise ValueError(
            f"{type(processor).__name__}.apply must return logits of shape {logits.shape}; "
            f"got {edited.shape}"
        )
    return edited, params.broadcast(logits.shape[:1])


def _advance_through(processor: Processor, state: PyTree, tokens: Int[Array, "B M"]) -> PyTree:
    if not tokens.shape[1]:
        return state
    if implements(processor, AdvancesThrough):
        return processor.advance_through(state, tokens)

    def advance(state: PyTree, token: Array) -> tuple[PyTree, None]:
        return select(token >= 0, processor.advance(state, jnp.maximum(token, 0)), state), None

    return jax.lax.scan(advance, state, tokens.T, unroll=_UNROLL)[0]


def as_processors(
    processors: Sequence[ProcessorLike] | ProcessorChain, vocab_size: int
) -> ProcessorChain:
    """The argument `processors`, checked. Call it outside `jit`, where settings have values."""
    if isinstance(processors, ProcessorChain):
        processors = processors.processors
    if not isinstance(processors, list | tuple):
        raise TypeError(f"processors must be a list; got {type(processors).__name__}")
    given = _as_chain("processors", processors)
    ordered: list[Processor] = []
    for each in given.members:
        ordered.insert(_place_among(ordered, each), each)
    chain = _with_members(given, iter(ordered))
    chain.check(vocab_size)
    return chain


def _place_among(earlier: list[Processor], processor: object) -> int:
    ahead_of = [implements(processor, Precedes) and processor.precedes(each) for each in earlier]
    return [*ahead_of, True].index(True)


def _is_chain(value: object) -> TypeGuard[ProcessorChain]:
    return type(value) is ProcessorChain  # A subclass is a processor like any other.


def _with_members(chain: ProcessorChain, members: Iterator[Processor]) -> ProcessorChain:
    """A chain of `members`, nested as `chain` is, so that its state keeps the same structure."""
    parts = (_with_members(x, members) if _is_chain(x) else next(members) for x in chain.processors)
    return ProcessorChain(tuple(parts))


def _as_chain(name: str, values: Sequence[ProcessorLike]) -> ProcessorChain:
    return ProcessorChain(tuple(_as_processor(f"{name}[{i}]", x) for i, x in enumerate(values)))


def _as_processor(name: str, value: ProcessorLike) -> Processor:
    if _is_chain(value):
        return _as_chain(name, value.processors)
    if callable(value) and not isinstance(value, type) and not hasattr(value, "advance"):
        return FunctionProcessor.of(name, value)
    check_protocol(name, value, Processor)
    return cast(Processor, value)


def ban(
    logits: Float[Array, "B V"], tokens: Int[Array, "B M"], where: Bool[Array, "B _"]
) -> Float[Array, "B V"]:
    """Sets the logits of the chosen `tokens` to `-inf`. Ids out of range are ignored."""
    index = jnp.where(where & (tokens >= 0), tokens, logits.shape[1])
    return put(logits, index, -jnp.inf)
