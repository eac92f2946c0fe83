"""Output that follows a JSON schema, a pattern, a list of choices or a list of tools."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.checks import concrete, flag
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather, put
from jaxspec.core.limits import bucket
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, JsonValue
from jaxspec.core.words import IdTables, pad_table
from jaxspec.grammar.automaton import Automaton, as_graph, determinize, in_bytes
from jaxspec.grammar.budget import building
from jaxspec.grammar.free_text import (
    arguments_of,
    states_after_prompts,
    thought,
    tool_calls,
    with_pattern,
    with_special_tokens,
)
from jaxspec.grammar.json_schema import json_value
from jaxspec.grammar.markers import as_marker, token_texts
from jaxspec.grammar.patterns import pattern_regex
from jaxspec.grammar.pushdown import Subroutine
from jaxspec.grammar.regex import FIRST_SPECIAL, Regex, either, literal, sequence, value
from jaxspec.grammar.spellings import TokenBytes, as_spellings
from jaxspec.grammar.stack import START, walk_in_xla
from jaxspec.grammar.token_automaton import (
    ANYTHING,
    BANNED,
    END,
    FIRST_CLASS,
    MAX_CLASSES,
    TokenAutomaton,
    token_automaton,
)
from jaxspec.ops.logits.automaton import WalkResult, walk
from jaxspec.processors.marker import Marker
from jaxspec.text.replies import Tools, tool_schemas

_LEAST_ENTRIES = 2**17
# The other tables are padded in step with the entries, so that one size decides them all.
_ENTRIES_A_STATE, _ENTRIES_A_CLASS = 2**4, 2**6
# The logit of an EOS that is banned where the row must end. Beside any EOS that is not banned it
# has no mass, and it stays finite when it is divided by a temperature.
_LAST_RESORT = -1e4


@pytree
@dataclass(frozen=True)
class _ConstraintState(IdTables):
    """Each row's automaton and its place in it.

    `entries`, `columns` and `forced` are stored backwards, so padding in front changes nothing.
    """

    entries: Int[Array, "B T"]
    columns: Int[Array, "B C"]
    forced: Int[Array, "B S"]
    classes: Int[Array, "B V"]
    stack: Int[Array, "B D F"]

    def walk(self, tokens: Int[AnyArray, "B N K"], result: WalkResult) -> Array:
        """Reads each path of `tokens` from its row's stack, skipping banned ones and -1s."""
        tables = self.entries, self.columns, self.forced, self.classes
        return _walk(tables, self.stack, jnp.asarray(tokens, jnp.int32), result)

    def masked(self, drafts: Int[Array, "B N K"], logits: Float[Array, "B N V"]) -> Array:
        """`logits`, with only the tokens that may follow each path of `drafts`."""
        allowed = self.walk(drafts, "allowed")
        by_token = _by_token(allowed, self.classes)
        return jnp.where(by_token, self.with_eos_possible(allowed, logits), -jnp.inf)

    def with_eos_possible(
        self, allowed: Bool[Array, "B N _"], logits: Float[Array, "B N V"]
    ) -> Float[Array, "B N V"]:
        """Lifts other processors' bans of the EOS ids where only they are `allowed`."""
        must_end = allowed[..., END] & (allowed.sum(axis=-1) == 1)
        is_last_resort = must_end[..., None] & (self.classes == END)[:, None]
        return jnp.where(is_last_resort & (logits == -jnp.inf), _LAST_RESORT, logits)


@jit_on_mesh(["tables", "stack", "tokens"], static_argnames="result")
def _walk(tables: tuple[Array, ...], stack: Array, tokens: Array, result: WalkResult) -> Array:
    num_classes = min(tables[1].shape[1], tables[3].shape[1] + FIRST_CLASS + 1)
    return walk(walk_in_xla, tables, stack, tokens, result=result, num_classes=num_classes)


@jit_on_mesh(["allowed"], inline=True)
def _by_token(allowed: Bool[Array, "B N _"], classes: Int[Array, "B V"]) -> Bool[Array, "B N V"]:
    """`allowed`, for each id. One lookup serves eight nodes."""
    packed = jnp.packbits(allowed, axis=1, bitorder="little").swapaxes(1, 2)
    packed = gather(packed, classes.astype(jnp.int32)).swapaxes(1, 2)
    nodes = np.arange(allowed.shape[1])[None, :, None]
    return packed.repeat(8, axis=1)[:, : nodes.size] & np.uint8(1 << nodes % 8) > 0


@pytree
@dataclass(frozen=True, eq=False, init=False, repr=False)
class Constraint:
    """Allows only the tokens that keep the new text on the way to a match.

    The row's own EOS ids are allowed where the text may end, and only there. Once nothing else can
    follow, the row ends by EOS even if another processor bans it; a row with no EOS id then ends as
    `INVALID`. `json`, `regex`, `choice` and `tools` make one, and `Constraint()` allows anything.
    """

    _entries: AnyArray
    _columns: AnyArray
    _forced: AnyArray
    _classes: AnyArray  # Negated for special tokens in free text, which a model may lack.
    # With `after`: its marker, and backwards, the first state for each progress of a prompt.
    _marker: Marker | None = field(default=None, metadata={"added": True})
    _starts: AnyArray | None = field(default=None, metadata={"added": True})

    def __init__(self) -> None:
        self._hold(ANYTHING)

    @staticmethod
    def json(
        schema: Mapping[str, JsonValue] | str | type,
        tokenizer: TokenBytes,
        *,
        after: str | None = None,
        strict_order: bool = False,
    ) -> "Constraint":
        """JSON that is valid under `schema`, on one line, as `json.dumps` lays it out.

        Args:
            schema: A JSON schema, as a dict or as text, or a Pydantic class. It may be wrapped, as
                in OpenAI's `response_format`. One that cannot be enforced is refused.
            tokenizer: From `load_tokenizer`, a `ByteTokenizer`, or a list of each id's bytes.
            after: A marker, such as `"</think>"`. The text is free up to it, unless the prompt ends
                with it, white space aside. Up to four characters of white space may follow it.
            strict_order: Whether keys come only in the order of `properties`, as a Pydantic class's
                always do. By default an optional key may also come late, and the required ones may
                also come in the order of `required`.
        """
        with building("schema"):
            read = json_value(schema, strict_order=flag("strict_order", strict_order))
            return _built(tokenizer, after, values=[read])

    @staticmethod
    def regex(
        pattern: str | re.Pattern[str], tokenizer: TokenBytes, *, after: str | None = None
    ) -> "Constraint":
        """The strings that `re.fullmatch(pattern, ...)` matches. See `json` for the rest."""
        with building("pattern"):
            return _built(tokenizer, after, pattern=in_bytes(pattern_regex(pattern)))

    @staticmethod
    def choice(
        strings: Sequence[str], tokenizer: TokenBytes, *, after: str | None = None
    ) -> "Constraint":
        """Exactly one of `strings`. See `json` for the rest."""
        spellings = as_spellings(tokenizer)
        for text in _as_list("strings", strings, str):
            if not spellings.can_spell(text.encode()):
                raise ValueError(f"strings must be ones that the tokenizer can spell; got {text!r}")
        choices = determinize(either(literal(each.encode()) for each in strings))
        return _built(tokenizer, after, pattern=choices)

    @staticmethod
    def tools(
        tools: Tools,
        tokenizer: TokenBytes,
        *,
        required: bool = False,
        parallel: bool | None = None,
        answer: Mapping[str, JsonValue] | str | type | None = None,
        after: str | None = None,
        call_format: str | None = None,
        strict_order: bool = False,
    ) -> "Constraint":
        """Free text, in which every call names one of `tools` and has arguments that fit it.

        Args:
            tools: Those that `encode_chat` is given.
            tokenizer: As in `json`.
            required: Whether the text must be calls, and nothing else.
            parallel: Whether it may have several calls, which Llama 3's format never has. By
                default only free text may: a model that is denied prose tends to repeat its call.
            answer: A schema. The text must then be either calls or JSON that is valid under it.
            after: As in `json`.
            call_format: `"hermes"`, `"llama3"`, `"mistral"` or `"mistral_args"`. By default, the
                one that the tokenizer's chat template shows.
            strict_order: As in `json`.
        """
        schemas, strict_order = tool_schemas(tools), flag("strict_order", strict_order)
        call_format = call_format or getattr(tokenizer, "call_format", None)
        if parallel is None:
            parallel = not required and answer is None
        replies = tool_calls(call_format, [*schemas], flag("parallel", parallel))
        if flag("required", required) and answer is not None:
            raise ValueError("answer must be None if a call is required; got a schema")
        with building("schema"):
            values = [arguments_of(*each, strict_order) for each in schemas.items()]
            text = either([replies.calls, replies.untagged]) if required else replies.any
            if answer is not None:
                text = either([replies.calls, value(len(values))])
                values.append(json_value(answer, strict_order=strict_order))
            return _built(tokenizer, after, text, values)

    @staticmethod
    def stack(constraints: Sequence["Constraint"]) -> "Constraint":
        """The constraint of a batch whose rows have these `constraints`, in order."""
        parts = jax.device_get(_as_list("constraints", constraints, Constraint))
        size = max(each._classes.shape[1] for each in parts)
        parts = [_with(each, _classes=_resized(each._classes, size)) for each in parts]
        if any(each._marker for each in parts):
            parts = [each if each._marker else _with_absent_marker(each) for each in parts]

        def joined(*tables: np.ndarray) -> np.ndarray:
            sizes = max(table.shape[1:] for table in tables)
            return np.concatenate([pad_table(table, sizes) for table in tables])

        return jax.tree.map(joined, *parts)

    def check(self, vocab_size: int) -> None:
        """Raises if the tokenizer has text for an id that the model lacks."""
        classes = concrete(self._classes)
        if classes is not None and (beyond := np.nonzero(classes[:, vocab_size:] > 0)[1]).size:
            raise ValueError(
                f"a Constraint's tokenizer must be the model's, with ids below {vocab_size}; "
                f"got one that allows {vocab_size + beyond.max()}"
            )

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _ConstraintState:
        batch_size, count = len(sequences.tokens), len(self._entries)
        if count not in (1, batch_size):
            raise ValueError(f"a Constraint must be shared or one a row, {batch_size}; got {count}")
        entries, columns, forced, classes, stack = (
            jnp.broadcast_to(table, (batch_size, *table.shape[1:]))
            for table in (self._entries, self._columns, self._forced, self._classes, START[None])
        )
        eos = jnp.where(stop.eos >= 0, stop.eos, vocab_size)
        classes = put(jnp.abs(_resized(classes, vocab_size)), eos, END)
        if self._marker is not None and self._starts is not None:
            progress = self._marker.broadcast(batch_size).progress_of(sequences)
            starts = jnp.broadcast_to(self._starts[:, ::-1], (batch_size, self._starts.shape[1]))
            stack = stack.at[:, 0, 0].set(gather(starts, progress))
        return _ConstraintState(entries, columns, forced, classes, stack)

    def advance(self, state: _ConstraintState, token: Array) -> _ConstraintState:
        return self.advance_through(state, token[:, None])

    def advance_through(
        self, state: _ConstraintState, tokens: Int[Array, "B M"]
    ) -> _ConstraintState:
        return replace(state, stack=state.walk(tokens[:, None], "stack")[:, 0])

    def apply(
        self, state: _ConstraintState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        no_drafts = jnp.zeros((len(logits), 1, 0), jnp.int32)
        return state.masked(no_drafts, logits[:, None])[:, 0], params

    def apply_to_tree(
        self,
        state: _ConstraintState,
        drafts: Int[Array, "B N K"],
        logits: Array,
        params: SamplingParams,
    ) -> tuple[Array, SamplingParams]:
        return state.masked(drafts, logits), params

    def unban_eos(
        self, state: _ConstraintState, drafts: Int[Array, "B N K"], logits: Float[Array, "B N V"]
    ) -> Float[Array, "B N V"]:
        return state.with_eos_possible(state.walk(drafts, "allowed"), logits)

    def amend_drafts(
        self, state: _ConstraintState, drafts: Int[Array, "B N K"]
    ) -> Int[Array, "B N K"]:
        return state.walk(drafts, "amended")

    def _hold(self, automaton: TokenAutomaton) -> None:
        """Stores the tables in one of a few sizes, so that a new automaton rarely recompiles."""
        entries, columns, classes, forced = automaton
        size = _LEAST_ENTRIES
        while size < max(
            len(entries), len(forced) * _ENTRIES_A_STATE, len(columns) * _ENTRIES_A_CLASS
        ):
            size *= 4

        def stored(table: np.ndarray, size: int) -> AnyArray:
            return pad_table(table[None, ::-1].astype(np.int32), [size])

        vars(self).update(
            _entries=stored(entries, size),
            _columns=stored(columns, min(size // _ENTRIES_A_CLASS, MAX_CLASSES)),
            _forced=stored(forced, size // _ENTRIES_A_STATE),
            _classes=classes[None],
        )


def _built(
    tokenizer: TokenBytes,
    after: str | None,
    text: Regex | None = None,
    values: Sequence[Subroutine] = (),
    pattern: Automaton | None = None,
) -> Constraint:
    """The constraint of `text`, or by default of `pattern` or the first of `values`.

    Special tokens may stand for the bytes of `text` and of a thought, but for none in a value.
    """
    spellings, constraint = as_spellings(tokenizer), Constraint()
    if after is None and text is None:
        constraint._hold(
            token_automaton(value(0) if pattern is None else pattern, spellings, values)
        )
        return constraint
    marker = None if after is None else as_marker("after", after)
    texts, whole = token_texts(tokenizer), value(0) if text is None else text
    special = np.flatnonzero(spellings.symbols[spellings.nodes[: len(texts)]] >= FIRST_SPECIAL)
    graph = with_special_tokens(
        sequence(thought(marker), whole) if marker else whole,
        {token: texts[token] for token in special.tolist()},
    )
    outer = determinize(graph if pattern is None else with_pattern(graph, as_graph(pattern)))
    automaton = token_automaton(outer, spellings, values)
    automaton.classes[special] *= -1
    constraint._hold(automaton)
    if marker is None:
        return constraint
    starts = states_after_prompts(outer, marker)
    starts = pad_table(starts[None, ::-1], [bucket(len(starts))])
    return _with(constraint, _marker=Marker.of(marker, texts), _starts=starts)


def _with_absent_marker(constraint: Constraint) -> Constraint:
    count = len(constraint._entries)
    marker = jax.tree.map(lambda table: table.repeat(count, axis=0), Marker.absent())
    return _with(constraint, _marker=marker, _starts=np.zeros((count, 1), np.int32))


def _with(constraint: Constraint, **tables: AnyArray | Marker) -> Constraint:
    changed = Constraint()
    vars(changed).update(vars(constraint) | tables)
    return changed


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
