"""The automaton of a regex, over the bytes of UTF-8."""

import functools
import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from jaxspec.core.checks import import_extra
from jaxspec.grammar import determinize
from jaxspec.grammar.limits import MAX_SECONDS, MAX_STATES, too_large

_MERGING_BUDGET = 2**18  # States times rounds.


class ByteAutomaton(NamedTuple):
    """State 0 is the start.

    Attributes:
        moves: `[S, K]`: the state after a byte of each kind, or -1.
        kinds: `[256]`: each byte's kind.
        may_end: `[S]`: whether the text so far matches.
    """

    moves: np.ndarray
    kinds: np.ndarray
    may_end: np.ndarray


@functools.lru_cache(maxsize=64)
def byte_automaton(regex: str) -> ByteAutomaton:
    """The automaton of the strings that `regex` matches in full."""
    table = _determinized(regex)
    firsts, kinds = distinct_rows(table[:, :-1].T)
    return _merged(ByteAutomaton(table[:, firsts], kinds, table[:, -1] == 0))


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first stands, in order, and each row's place among those."""
    table = np.ascontiguousarray(table)
    rows = table.view((np.void, table[0].nbytes))[:, 0]
    _, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
    return np.sort(firsts), firsts.argsort().argsort()[places]


def _determinized(regex: str) -> np.ndarray:
    import_extra("outlines_core", "a Constraint", "grammar")
    result = subprocess.run(
        [sys.executable, "-P", "-S", determinize.__file__, str(MAX_STATES), str(MAX_SECONDS)],
        input=regex.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if result.returncode == determinize.TOO_MANY_STATES:
        raise too_large(f"{MAX_STATES} states")
    if result.returncode == determinize.TOO_SLOW:
        raise too_large(f"{MAX_SECONDS} seconds to build")
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"the constraint may be nested too deeply; outlines-core: {reason:.200}")
    return np.frombuffer(result.stdout, np.int16).reshape(-1, determinize.END + 1)


def _merged(automaton: ByteAutomaton) -> ByteAutomaton:
    """With one state for those that no text tells apart, as in the two `x` of `x(,x)*`."""
    firsts, groups = distinct_rows(automaton.may_end[:, None])
    for _ in range(_MERGING_BUDGET // len(groups)):
        moves, count = np.append(groups, -1).astype(np.int16)[automaton.moves], len(firsts)
        firsts, groups = distinct_rows(np.column_stack([groups.astype(np.int16), moves]))
        if len(firsts) == count:
            return ByteAutomaton(moves[firsts], automaton.kinds, automaton.may_end[firsts])
    return automaton  # A long count takes a round for each step, and has little to merge.
