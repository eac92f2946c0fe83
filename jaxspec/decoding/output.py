"""What a generation returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.core.checks import concrete, static_int
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.keys import key_words
from jaxspec.core.limits import MAX_ROWS, MAX_TOKENS
from jaxspec.core.sequences import FinishReason, RowArray, Sequences
from jaxspec.core.types import IntLike, KeyLike, PyTree

T = TypeVar("T")


@pytree
@dataclass(frozen=True)
class Stats:
    """How each row's speculation went. Drafts past a row's end are not counted.

    Attributes:
        rounds: The passes of the target; prefill is not a round.
        reached_by_depth: In how many rounds a draft at depth 1, 2, ... was put to the test.
        accepted_by_depth: In how many of those it was accepted.
    """

    rounds: Int[Array, " B"]
    reached_by_depth: Int[Array, "B K"]
    accepted_by_depth: Int[Array, "B K"]

    @property
    def acceptance_rate(self) -> Float[Array, ""]:
        """The share of the tested drafts that were accepted, over all rows; 0 if none was."""
        return _ratio(self.accepted_by_depth, self.reached_by_depth)


@pytree
@dataclass(frozen=True, kw_only=True)
class Generation(Sequences):
    """`Sequences`, with statistics and whatever else was asked for about each drawn token.

    In those optional fields, outside `mask`, ids are -1 and numbers are 0.

    Attributes:
        stats: Rounds and acceptance.
        top_tokens: With `top_logprobs=N`, the `N` best tokens by processed logit, best first;
            then -1, if fewer have a logit above `-inf`.
        top_logprobs: Theirs, as in `logprobs`: `-inf` for a token that a filter dropped.
        top_raw_logprobs: Theirs, as in `raw_logprobs`.
        entropy: With `entropy=True`, of the distribution that was drawn from, in nats.
        tempered_entropy: The same without the filters.
        kept_tokens: With `kept_tokens=L`, the tokens that the filters kept, best first, then -1.
        kept: How many they kept. If more than `L`, `kept_tokens` lists only the best.
    """

    stats: Stats
    top_tokens: Int[Array, "B C N"] | None = None
    top_logprobs: Float[Array, "B C N"] | None = None
    top_raw_logprobs: Float[Array, "B C N"] | None = None
    entropy: Float[Array, "B C"] | None = None
    tempered_entropy: Float[Array, "B C"] | None = None
    kept_tokens: Int[Array, "B C L"] | None = None
    kept: Int[Array, "B C"] | None = None

    @property
    def tokens_per_round(self) -> Float[Array, ""]:
        """Drawn tokens for each pass of the target, over all rows: 1 without speculation."""
        return _ratio(self.mask, self.stats.rounds)

    @property
    def kept_overflow(self) -> RowArray:
        """`[B, capacity]`: where the filters kept more tokens than `kept_tokens` has room for."""
        if self.kept_tokens is None or self.kept is None:
            raise ValueError("kept_overflow needs kept_tokens=")
        return self.kept > self.kept_tokens.shape[-1]

    @staticmethod
    def stack(
        completions: "Iterable[Completion | Generation]",
        *,
        capacity: IntLike | None = None,
        prompt_capacity: IntLike | None = None,
        group_size: IntLike = 1,
    ) -> "Rollouts":
        """One batch of completions of any lengths, in the order given. It runs on the host.

        Args:
            completions: From a scheduler. A `Generation` among them adds all its rows.
            capacity: Room for the new tokens of all turns; by default, the most that any has. Set
                both capacities, here or in the scheduler, and every batch has the same shapes.
            prompt_capacity: Room for a prompt, likewise.
            group_size: As in `grouped`.
        """
        if not isinstance(completions, Iterable):
            got = type(completions).__name__
            raise TypeError(f"completions must be a list of Completions; got {got}")
        parts = [_fields_to_stack(index, each) for index, each in enumerate(completions)]
        if not parts:
            raise ValueError("completions must hold at least one; got none")
        if not all("versions" in part for part in parts):
            parts = [_without(part, "versions") for part in parts]
        sizes = (
            _width_to_stack("prompt_capacity", prompt_capacity, [x["prompts"] for x in parts]),
            _width_to_stack("capacity", capacity, [x["tokens"] for x in parts]),
        )
        parts = [resized(part, *sizes) for part in parts]
        _check_same_records(parts)
        stacked = jax.tree.map(lambda *leaves: jax.device_put(np.concatenate(leaves)), *parts)
        return Rollouts(**stacked).grouped(group_size)

    def grouped(self, group_size: IntLike) -> "Rollouts":
        """This batch, marked so that `score` runs each prompt once for all its samples.

        Args:
            group_size: How many rows in a run share each prompt, such as `num_samples`.
        """
        size, rows = static_int("group_size", group_size, 1, MAX_ROWS), len(self.tokens)
        if rows % size:
            raise ValueError(f"group_size must divide the number of rows, {rows}; got {size}")
        if (prompts := concrete(self.prompts)) is not None:
            differs = (prompts != np.repeat(prompts[::size], size, axis=0)).any(axis=1)
            if row := differs.argmax():
                raise ValueError(
                    f"each run of group_size={size} rows must share its prompt; got different "
                    f"ones in rows {row - row % size} and {row}. Sort completions by first_index"
                )
        arrays = jax.tree.map(jnp.asarray, _without(vars(self), "group_size"))
        return Rollouts(**arrays, group_size=size)


@pytree
@dataclass(frozen=True, kw_only=True)
class Rollouts(Generation):
    """A batch to train on, from `Generation.stack` or `Generation.grouped`.

    Attributes:
        versions: The `Scheduler.version` of the weights that drew each token, and -1 outside
            `mask`. None unless every row came from a scheduler.
        key_data: The rows' request keys, if a processor took them.
        group_size: How many rows in a run share each prompt. It is static, so slice whole groups.
    """

    versions: Int[Array, "B C"] | None = None
    key_data: UInt32[Array, "B 2"] | None = None
    group_size: int = field(default=1, metadata={"static": True})

    @property
    def request_keys(self) -> Array | None:
        """`[B]`: the keys in `key_data`."""
        return None if self.key_data is None else _as_keys(self.key_data)


@pytree
@dataclass(frozen=True, kw_only=True)
class KeyedGeneration(Generation):
    """A `Generation` whose processors took the rows' keys, which `score` must give them again.

    Attributes:
        key_data: The request keys as plain integers, so that NumPy can copy and stack them.
    """

    key_data: UInt32[Array, "B 2"]

    @property
    def request_keys(self) -> Array:
        return _as_keys(self.key_data)


@dataclass(frozen=True)
class Completion:
    """One finished sample of one request.

    Attributes:
        index: The request's place in `prompts`, or what `Scheduler.add` returned for it.
        sample: Which of its `num_samples` this is. A later turn keeps the number.
        finish_reason: Why it ended.
        tokens: The new tokens of this turn, without an EOS.
        text: Their text; None without a tokenizer.
        output: All its turns, with their mask, log-probs and statistics, as a batch of one.
        error: Why the request was not run, if it was not; `output` is then None.
        first_index: The `index` of its first turn.
        turn: How many turns came before this one.
        versions: For each token of `output`, the `Scheduler.version` of the weights that drew it;
            -1 for a given token.
    """

    index: int
    sample: int
    finish_reason: FinishReason
    tokens: list[int] = field(default_factory=list)
    text: str | None = None
    output: Generation | None = field(default=None, repr=False)
    error: str | None = None
    first_index: int = 0
    turn: int = 0
    versions: list[int] = field(default_factory=list, repr=False)
    _rollout: PyTree = field(default=None, repr=False, compare=False)  # For the next turn.


def with_keys(output: Generation, keys: KeyLike) -> KeyedGeneration:
    """`output`, with its rows' request keys."""
    key_data = jnp.copy(key_words(keys))  # A state that held one buffer twice could not be donated.
    return KeyedGeneration(**vars(jax.tree.map(jnp.asarray, output)), key_data=key_data)


def without_keys(output: Generation) -> Generation:
    """Undoes `with_keys`."""
    if not isinstance(output, KeyedGeneration):
        return output
    return Generation(**_without(vars(jax.tree.map(jnp.asarray, output)), "key_data"))


def padding_of(name: str) -> int:
    """What the field `name` of a `Generation` holds past a row's end."""
    return -1 if name.endswith(("prompts", "tokens", "turn_limits", "versions")) else 0


def resized(output: T, prompt_capacity: int, capacity: int) -> T:
    """A NumPy copy of a `Generation`, or of a dict of its fields, padded or cut to these sizes."""

    def resize(path: jax.tree_util.KeyPath, leaf: PyTree) -> np.ndarray:
        name, leaf = jax.tree_util.keystr(path[:1], simple=True), np.asarray(leaf)
        if leaf.ndim < 2 or name in ("stats", "key_data"):
            return leaf.copy()
        width = prompt_capacity if name == "prompts" else capacity
        buffer = np.full((len(leaf), width, *leaf.shape[2:]), padding_of(name), leaf.dtype)
        buffer[:, : leaf.shape[1]] = leaf[:, :width]
        return buffer

    return jax.tree.map_with_path(resize, output)


def _fields_to_stack(index: int, given: Completion | Generation) -> dict[str, PyTree]:
    """The arrays of a completion's output, or of a `Generation`, by name."""
    output = getattr(given, "output", given)
    if output is None and (error := getattr(given, "error", None)):
        raise ValueError(f"completions[{index}] has no output, because it was refused: {error}")
    if not isinstance(output, Generation):
        got = type(output).__name__
        raise TypeError(f"completions[{index}] must be a finished Completion; got a {got} output")
    fields = _without(vars(output), "group_size")
    if not isinstance(given, Generation):
        fields["versions"] = np.array([given.versions], np.int32)
    return jax.device_get({name: value for name, value in fields.items() if value is not None})


def _width_to_stack(name: str, given: IntLike | None, buffers: Sequence[np.ndarray]) -> int:
    """The argument `name`, or its default, checked against the ids in `buffers`."""
    if given is None:
        return max(buffer.shape[1] for buffer in buffers)
    width = static_int(name, given, 1, MAX_TOKENS)
    longest = max(np.sum(buffer >= 0, axis=1).max() for buffer in buffers)
    if width < longest:
        raise ValueError(f"{name} must hold the longest row, of {longest} tokens; got {width}")
    return width


def _check_same_records(parts: Sequence[dict[str, PyTree]]) -> None:
    shapes = [jax.tree.map(lambda leaf: str(leaf.shape[1:]), part) for part in parts]
    for index, own in enumerate(shapes):
        if differing := [x for x in own | shapes[0] if own.get(x) != shapes[0].get(x)]:
            raise ValueError(
                "completions must all have the same records, and drafters of one depth; "
                f"got a difference in {', '.join(differing)} between those at 0 and {index}"
            )


def _without(fields: dict[str, PyTree], name: str) -> dict[str, PyTree]:
    return {own: value for own, value in fields.items() if own != name}


def _as_keys(key_data: RowArray) -> Array:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def _ratio(counts: RowArray, totals: RowArray) -> Float[Array, ""]:
    return (counts.sum() / jnp.maximum(totals.sum(), 1)).astype(jnp.float32)
