"""Output that follows a JSON schema, a pattern or a list of choices."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import concrete
from jaxspec.core.jax_utils.modes import jit, scan
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, put
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, JsonValue
from jaxspec.core.words import IdTables, pad_table
from jaxspec.grammar.json_schema import json_automaton
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.regex import either, literal
from jaxspec.grammar.token_automaton import (
    BANNED,
    END,
    MUST_END,
    TokenAutomaton,
    TokenBytes,
    as_spellings,
    token_automaton,
)

_LEAST_ENTRIES = 2**17
_ENTRIES_A_STATE = 2**6  # `forced` is padded in step with `moves`, so that one size decides both.
# The logit of an EOS that is banned where the row must end. Beside any EOS that is not banned it
# has no mass, and it stays finite when it is divided by a temperature.
_LAST_RESORT = -1e4
_UNROLL = 8


@pytree
@dataclass(frozen=True)
class _ConstraintState(IdTables):
    """Each row's automaton and its place in it.

    `moves` is flat and, like `forced`, is stored backwards, so padding in front changes nothing.
    """

    moves: Int[Array, "B T"]
    forced: Int[Array, "B S"]
    classes: Int[Array, "B V"]
    num_classes: Int[Array, " B"]
    current: Int[Array, " B"]

    def after(self, states: Int[Array, "B ..."], classes: Int[Array, "B ..."]) -> Array:
        """The state that a token of each class leads to, or -1 where it is banned."""
        width = jnp.expand_dims(self.num_classes, range(1, states.ndim))
        moves = _from_the_end(self.moves, states * width + classes)
        return jnp.where(moves < -1, moves + 2**16, moves)  # States from 2**15 on wrap in int16.

    def step(self, states: Int[Array, "B ..."], tokens: Int[Array, "B ..."]) -> Array:
        """The state that each token leads to, or -1 where it is banned or below 0."""
        return jnp.where(tokens >= 0, self.after(states, gather(self.classes, tokens)), -1)

    def with_eos_possible(
        self, states: Int[Array, "B N"], logits: Float[Array, "B N V"]
    ) -> Float[Array, "B N V"]:
        """Lifts other processors' bans of the EOS ids at the states where only they can follow."""
        must_end = _from_the_end(self.forced, states) == MUST_END
        is_last_resort = must_end[..., None] & (self.classes == END)[:, None]
        return jnp.where(is_last_resort & (logits == -jnp.inf), _LAST_RESORT, logits)


@functools.partial(jit, static_argnames="amend")  # Else each eager call compiles the loop again.
def _walk(
    state: _ConstraintState, tokens: Int[Array, "B N K"], amend: bool = False
) -> tuple[Array, Array]:
    """The state after each path of `tokens`, skipping banned ones, and the tokens that were read.

    With `amend`, forced text takes the place of a token that is banned.
    """

    def read(states: Array, token: Array) -> tuple[Array, Array]:
        if amend:
            forced = _from_the_end(state.forced, states)
            token = jnp.where((state.step(states, token) < 0) & (forced >= 0), forced, token)
        after = state.step(states, token)
        return jnp.where(after < 0, states, after), token

    start = jnp.broadcast_to(state.current[:, None], tokens.shape[:2])
    states, read_tokens = scan(read, start, jnp.moveaxis(tokens, -1, 0), _UNROLL)
    return states, jnp.moveaxis(read_tokens, 0, -1)


@pytree
@dataclass(frozen=True, eq=False, init=False, repr=False)
class Constraint:
    """Allows only the tokens that keep the new text on the way to a match.

    The row's own EOS ids are allowed where the text may end, and only there. Once nothing else can
    follow, the row ends by EOS even if another processor bans it; a row with no EOS id then ends as
    `INVALID`. `json`, `regex` and `choice` make a constraint, and `Constraint()` allows anything.
    """

    _moves: AnyArray
    _forced: AnyArray
    _classes: AnyArray
    _num_classes: AnyArray

    def __init__(self) -> None:
        # With no `classes`, every id gets the class `BANNED`, which this one state allows.
        self._hold(
            TokenAutomaton(np.zeros((1, 2), np.int16), np.zeros(0, np.int16), np.full(1, -1))
        )

    @staticmethod
    def json(schema: Mapping[str, JsonValue] | str | type, tokenizer: TokenBytes) -> "Constraint":
        """JSON that is valid under `schema`, on one line, as `json.dumps` lays it out.

        Args:
            schema: A JSON schema, as a dict or as text, or a Pydantic class. One with a keyword
                that cannot be enforced is refused. Schemas need the `grammar` extra.
            tokenizer: From `load_tokenizer`, a `ByteTokenizer`, or a list of each id's bytes.
        """
        spellings = as_spellings(tokenizer)
        with _refusing_depth("schema"):
            return _built(json_automaton(schema, spellings))

    @staticmethod
    def regex(pattern: str | re.Pattern[str], tokenizer: TokenBytes) -> "Constraint":
        """The strings that `re.fullmatch(pattern, ...)` matches. See `json` for `tokenizer`."""
        spellings = as_spellings(tokenizer)
        with _refusing_depth("pattern"):
            return _built(token_automaton(pattern_regex(pattern), spellings))

    @staticmethod
    def choice(strings: Sequence[str], tokenizer: TokenBytes) -> "Constraint":
        """Exactly one of `strings`. See `json` for `tokenizer`."""
        spellings = as_spellings(tokenizer)
        for text in _as_list("strings", strings, str):
            if not spellings.can_spell(text.encode()):
                raise ValueError(f"strings must be ones that the tokenizer can spell; got {text!r}")
        return _built(token_automaton(either(map(literal, strings)), spellings))

    @staticmethod
    def stack(constraints: Sequence["Constraint"]) -> "Constraint":
        """The constraint of a batch whose rows have these `constraints`, in order."""
        parts = jax.device_get(_as_list("constraints", constraints, Constraint))
        size = max(each._classes.shape[1] for each in parts)
        parts = [_with(each, _classes=_resized(each._classes, size)) for each in parts]

        def joined(*tables: np.ndarray) -> np.ndarray:
            sizes = max(table.shape[1:] for table in tables)
            return np.concatenate([pad_table(table, sizes) for table in tables])

        return jax.tree.map(joined, *parts)

    def check(self, vocab_size: int) -> None:
        """Raises if the tokenizer has text for an id that the model lacks."""
        classes = concrete(self._classes)
        if classes is not None and (beyond := np.nonzero(classes[:, vocab_size:])[1]).size:
            raise ValueError(
                f"a Constraint's tokenizer must be the model's, with ids below {vocab_size}; "
                f"got one that allows {vocab_size + beyond.max()}"
            )

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _ConstraintState:
        batch_size, count = len(sequences.tokens), len(self._moves)
        if count not in (1, batch_size):
            raise ValueError(f"a Constraint must be shared or one a row, {batch_size}; got {count}")
        moves, forced, classes, num_classes = (
            jnp.broadcast_to(table, (batch_size, *table.shape[1:]))
            for table in (self._moves, self._forced, self._classes, self._num_classes)
        )
        eos = jnp.where(stop.eos >= 0, stop.eos, vocab_size)
        classes = put(jnp.asarray(_resized(classes, vocab_size)), eos, END)
        return _ConstraintState(moves, forced, classes, num_classes, jnp.zeros_like(num_classes))

    def advance(self, state: _ConstraintState, token: Array) -> _ConstraintState:
        return self.advance_through(state, token[:, None])

    def advance_through(
        self, state: _ConstraintState, tokens: Int[Array, "B M"]
    ) -> _ConstraintState:
        return replace(state, current=_walk(state, tokens[:, None])[0][:, 0])

    def apply(
        self, state: _ConstraintState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        allowed = state.after(state.current[:, None], state.classes) >= 0
        logits = state.with_eos_possible(state.current[:, None], logits[:, None])[:, 0]
        return jnp.where(allowed, logits, -jnp.inf), params

    def apply_to_tree(
        self,
        state: _ConstraintState,
        drafts: Int[Array, "B N K"],
        logits: Array,
        params: SamplingParams,
    ) -> tuple[Array, SamplingParams]:
        states = _walk(state, drafts)[0]
        allowed = state.after(states[..., None], state.classes[:, None]) >= 0
        return jnp.where(allowed, state.with_eos_possible(states, logits), -jnp.inf), params

    def unban_eos(
        self, state: _ConstraintState, drafts: Int[Array, "B N K"], logits: Float[Array, "B N V"]
    ) -> Float[Array, "B N V"]:
        return state.with_eos_possible(_walk(state, drafts)[0], logits)

    def amend_drafts(
        self, state: _ConstraintState, drafts: Int[Array, "B N K"]
    ) -> Int[Array, "B N K"]:
        return _walk(state, drafts, amend=True)[1]

    def _hold(self, automaton: TokenAutomaton) -> None:
        """Stores the tables in one of a few sizes, so that a new automaton rarely recompiles."""
        moves, classes, forced = automaton
        size = _LEAST_ENTRIES
        while size < max(moves.size, len(moves) * _ENTRIES_A_STATE):
            size *= 4
        vars(self).update(
            _moves=pad_table(moves.ravel()[None, ::-1].astype(np.int16), [size]),
            _forced=pad_table(forced[None, ::-1].astype(np.int32), [size // _ENTRIES_A_STATE]),
            _classes=classes[None],
            _num_classes=np.array(moves.shape[1:], np.int32),
        )


def _built(automaton: TokenAutomaton) -> Constraint:
    constraint = Constraint()
    constraint._hold(automaton)
    return constraint


def _with(constraint: Constraint, **tables: AnyArray) -> Constraint:
    changed = Constraint()
    vars(changed).update(vars(constraint) | tables)
    return changed


def _from_the_end(table: Int[Array, "B T"], index: Int[Array, "B ..."]) -> Array:
    return gather(table, table.shape[1] - 1 - index).astype(jnp.int32)


def _resized(classes: AnyArray, size: int) -> AnyArray:
    """`classes` for `size` ids. The ids that the tokenizer lacks are banned."""
    pad = np.pad if isinstance(classes, np.ndarray) else jnp.pad
    missing = max(size - classes.shape[1], 0)
    return pad(classes[:, :size], ((0, 0), (0, missing)), constant_values=BANNED)


def _as_list(name: str, items: object, kind: type) -> list[JsonValue]:
    if not (isinstance(items, list | tuple) and all(isinstance(each, kind) for each in items)):
        raise TypeError(f"{name} must be a list of {kind.__name__}; got {items!r:.80}")
    if not items:
        raise ValueError(f"{name} must hold at least one; got none")
    return list(items)


@contextlib.contextmanager
def _refusing_depth(name: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
