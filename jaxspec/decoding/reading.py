"""Follows a running batch from the host, where text is decoded and stop strings are found."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.rows import take_row
from jaxspec.core.sequences import FinishReason
from jaxspec.core.types import AnyArray
from jaxspec.decoding.output import Generation, Stats, padding_of
from jaxspec.text.streaming import TextStream

_NOT_CUT = "prompts", "turn_limits", "key_data"
"""The fields of a `Generation` with several axes that a stop string leaves as they are."""
_Counts = tuple[AnyArray | int, AnyArray | int]
"""A row's drafts that were reached, and accepted, at each depth."""
_BYTES_PER_FETCH = 2**22
"""Fetching one row takes about as long as a transfer of this size."""
_BYTES_PER_CALL = 2**26
"""Likewise for a call in flight. A row's fetch waits for it, and the device then stands idle."""


@dataclass(frozen=True)
class Chunk:
    """What one round added to one row.

    Attributes:
        row: The row's index in the batch.
        tokens: The new tokens, without an EOS.
        text: The text that they complete; None without a tokenizer.
        logprobs: One for each of `tokens`; None unless asked for.
        num_accepted: How many of `tokens`, from the first on, were drafts.
        finish_reason: `RUNNING`, except in the row's last chunk.
        output: In the row's last chunk, its whole `Generation`, as a batch of one.
    """

    row: int
    tokens: list[int]
    text: str | None
    logprobs: list[float] | None
    num_accepted: int
    finish_reason: FinishReason
    output: Generation | None


class Snapshot(NamedTuple):
    """The part of a batch's output that the host reads between rounds."""

    tokens: np.ndarray
    lengths: np.ndarray
    finish_reason: np.ndarray
    logprobs: np.ndarray | None
    stats: Stats

    @staticmethod
    def of(output: Generation) -> "Snapshot":
        arrays = Snapshot(*(getattr(output, name) for name in Snapshot._fields))
        # Copies, because a view would keep the next round from reusing the buffers.
        return jax.tree.map(np.array, jax.device_get(arrays))

    def as_of(self, progress: np.ndarray) -> "Snapshot":
        """As it was after an earlier round, of which this is the `progress_of`."""
        (lengths, reasons, rounds), by_depth = progress[:, :3].T, np.hsplit(progress[:, 3:], 2)
        stats = jax.tree.unflatten(jax.tree.structure(self.stats), [rounds, *by_depth])
        return self._replace(lengths=lengths, finish_reason=reasons, stats=stats)


def progress_of(output: Generation) -> Int[Array, "B W"]:
    """The counts that a round changes, side by side."""
    counts = output.lengths, output.finish_reason, *jax.tree.leaves(output.stats)
    return jnp.column_stack(counts)


class RowReader:
    """Reads the tokens of one request, each once.

    A stop string is exact only if `read` is called after every round.
    """

    def __init__(self, row: int, text: TextStream | None) -> None:
        self.row, self._length, self._text = row, 0, text
        self._counts: _Counts = (0, 0)

    def skip(self, snapshot: Snapshot) -> None:
        """Passes over what the row has so far: its earlier turns."""
        row, stats = self.row, snapshot.stats
        self._length = int(snapshot.lengths[row])
        self._counts = stats.reached_by_depth[row], stats.accepted_by_depth[row]

    def read(self, snapshot: Snapshot, output: Generation) -> Chunk:
        """What the row has gained since the last call. `output` may be ahead of `snapshot`."""
        row, start = self.row, self._length
        reason = FinishReason(snapshot.finish_reason[row])
        tokens, text = snapshot.tokens[row, start : snapshot.lengths[row]].tolist(), None
        if self._text is not None:
            text, count = decode_text(self._text, tokens, is_last=reason != FinishReason.RUNNING)
            tokens = tokens[:count]
        end = self._length = start + len(tokens)

        before = self._counts
        self._counts = snapshot.stats.reached_by_depth[row], snapshot.stats.accepted_by_depth[row]
        logprobs, whole = snapshot.logprobs, None
        if self._text is not None and self._text.stopped:
            reason = FinishReason.STOP_WORD
            whole = fetch_row(output, row)
            jax.tree.map(lambda own, then: np.copyto(own, then[row]), whole.stats, snapshot.stats)
            whole = _cut_at_stop_string(whole, end, len(tokens), before)
        elif reason != FinishReason.RUNNING:
            whole = fetch_row(output, row)
        return Chunk(
            row=row,
            tokens=tokens,
            text=text,
            logprobs=None if logprobs is None else logprobs[row, start:end].tolist(),
            num_accepted=min(int(np.sum(self._counts[1] - before[1])), len(tokens)),
            finish_reason=reason,
            output=whole,
        )


def decode_text(stream: TextStream, tokens: list[int], is_last: bool) -> tuple[str, int]:
    """The text of `tokens` up to a stop string, and how many of them that took."""
    pieces = [stream.push(token) for token in tokens if not stream.stopped]
    return "".join(pieces) + (stream.flush() if is_last else ""), len(pieces)


@jit_on_mesh(["output"])
def copy_output(output: Generation) -> Generation:
    """A copy on the device, which the host can read after the next round has consumed the state."""
    return jax.tree.map(jnp.copy, output)


def ready_to_fetch(output: Generation, rows: int | np.integer, is_busy: bool) -> Generation:
    """`output`, on the host if that is quicker than a `fetch_row` for each of so many rows."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(output))
    is_quicker = rows and rows * _BYTES_PER_FETCH + is_busy * _BYTES_PER_CALL > size
    return jax.device_get(output) if is_quicker else output


def fetch_row(output: Generation, row: int) -> Generation:
    """A copy of one row on the host, as a batch of one."""
    if isinstance(output.tokens, np.ndarray):
        return jax.tree.map(lambda leaf: leaf[row : row + 1].copy(), output)
    return jax.tree.map(np.array, jax.device_get(take_row(output, row)))


def _cut_at_stop_string(
    output: Generation, length: int, last_round: int, counts_before: _Counts
) -> Generation:
    """Ends a fetched row at `length` tokens, of which `last_round` came in its last round."""
    for field in fields(output):
        buffer = getattr(output, field.name)
        if field.name not in _NOT_CUT and getattr(buffer, "ndim", 0) >= 2:
            buffer[0, length:] = padding_of(field.name)
    np.asarray(output.lengths)[0] = length
    np.asarray(output.finish_reason)[0] = FinishReason.STOP_WORD
    stats = output.stats
    for counts, before in zip(
        (stats.reached_by_depth[0], stats.accepted_by_depth[0]), counts_before, strict=True
    ):
        np.copyto(np.asarray(counts), before, where=np.arange(len(counts)) >= last_round)
    return output
