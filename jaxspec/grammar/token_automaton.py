"""The automaton over tokens, as the tables that `jaxspec.grammar.stack` reads on the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.grammar.automaton import Automaton, distinct_rows, predecessors
from jaxspec.grammar.pushdown import MAX_KEYS, Call, Exit, Pushdown, Subroutine, pushdown, refuse
from jaxspec.grammar.regex import END_SYMBOL, NO_LIMIT, Regex
from jaxspec.grammar.spellings import Spellings
from jaxspec.grammar.token_moves import FIRST_KEY, Listed, Popped, Pushed, Reader
from pallas_kernels.logits.automaton_fields import (
    DEPTH,
    FRAMES,
    GUARD,
    LIMIT,
    NUM_FRAMES,
    POP,
    STATE_SIZE,
)

BANNED, END, FIRST_CLASS = range(3)
"""The classes of the tokens that no state allows, of the EOS ids, and the first of the others."""
MAX_CLASSES = 2**15
KEY_WORDS = MAX_KEYS // 32
"""The integers in a bit mask of keys."""


class TokenAutomaton(NamedTuple):
    """State 0 is the start, and every move leads to where the text can be finished.

    `entries` holds records, which refer to each other by address. A move's address is 0 if the
    token is banned.

    - A state's record is at `STATE_SIZE` times its number. At `LIST` it has `LIST_SIZE` pairs of a
      class and its move. The move of any other class is in `ROW`, which many states may share.
    - A move is allowed if the top frame's count is at most `LIMIT`, and `DEPTH` more frames fit.
      It replaces that frame by `NUM_FRAMES` pairs of a place and a count, the top one first. The
      last pair's count is added to the old one. A count of `~k` adds the key `k` instead.
    - If its `GUARD` is not 0, the mask there must also have a key that the frame lacks.
    - The place of the top frame is a state. That of any other is the address of its returns.
    - If a move's `POP` is not -1, it pops the frame instead. That offset in the next frame's
      returns then holds the move to make, or `~offset` to pop again.

    Attributes:
        entries: `[T]`, as above.
        columns: `[C]`: each class's place in a state's row.
        classes: `[V]`: each token's class.
        forced: `[S]`: the longest token that spells only bytes that must come next, or -1.
    """

    entries: np.ndarray
    columns: np.ndarray
    classes: np.ndarray
    forced: np.ndarray


ANYTHING = TokenAutomaton(
    np.array([3, 0, 0, 4, NO_LIMIT, -1, 0, 0, 1, 0, 0]),  # A state, its row, and a move to it.
    columns=np.zeros(2, int),
    classes=np.zeros(0, np.int16),
    forced=np.full(1, -1),
)
"""Allows every id. With no `classes`, they all get the class `BANNED`, which its row allows."""


def token_automaton(
    regex: Regex | Automaton, spellings: Spellings, values: Sequence[Subroutine] = ()
) -> TokenAutomaton:
    """The automaton of the sequences of tokens whose symbols `regex` matches in full.

    Args:
        regex: Over bytes and the other symbols of `jaxspec.grammar.regex`.
        spellings: The vocabulary.
        values: What each symbol `value(i)` stands for.
    """
    automaton = pushdown(regex, values)
    reader = Reader(automaton, spellings)
    fallbacks = np.full(reader.banned + 1, reader.banned)
    fallbacks[[*automaton.fallbacks]] = [*automaton.fallbacks.values()]
    listed, wide = reader.listed(fallbacks)
    fallbacks[wide] = wide
    effects, of_node = reader.effects(wide)
    used, of_token = np.unique(np.append(0, of_node[spellings.nodes]), return_inverse=True)
    effects = effects[used]
    returns = reader.after_tails(np.array([x for site in automaton.returns for x in site], int))

    if any(bytes([x]) not in spellings.ids for x in _bytes_read(automaton)):
        live = _can_finish(reader, effects, listed, fallbacks)
        effects, moves, returns = (
            np.where(live[reader.unpacked(each)[0]], each, reader.banned)
            for each in (effects, listed.moves, returns)
        )
        listed = listed._replace(moves=moves)
    is_needed = (listed.moves != reader.banned) | (fallbacks[listed.states] != reader.banned)
    listed = Listed(*(each[is_needed] for each in listed))
    if (effects[:, wide == 0] == reader.banned).all() and 0 not in listed.states:
        raise ValueError("the tokenizer cannot spell any text that the constraint allows")

    # Tokens of one effect share a column. They share a class too, unless some state lists them.
    firsts, places = distinct_rows(effects)
    column_of = places[of_token[1:]]
    keys = np.where(np.isin(spellings.nodes, listed.nodes), -spellings.nodes, column_of)[:-1]
    distinct, tokens, classes = np.unique(keys, return_index=True, return_inverse=True)
    if len(distinct) + FIRST_CLASS > MAX_CLASSES:
        # A listed token counts for the first state that lists it. Wide states share the others.
        listers = listed.states[np.unique(listed.nodes, return_index=True)[1]]
        shares = np.bincount(listers, minlength=len(fallbacks)).astype(float)
        shares[wide] += np.count_nonzero(distinct >= 0) / len(wide)
        refuse(f"{MAX_CLASSES} classes of tokens", automaton.scopes, shares)
    classes = np.where(keys == 0, BANNED, classes + FIRST_CLASS)
    columns = np.concatenate([[0], column_of[-1:], column_of[tokens]])
    listed_classes = np.append(classes, END)[spellings.tokens[listed.nodes]]
    rows = np.searchsorted(wide, fallbacks)
    tables = _tables(reader, effects[firsts].T, rows, listed, listed_classes, returns)
    forced = _forced_tokens(automaton, spellings)
    return TokenAutomaton(tables, columns, classes.astype(np.int16), forced)


def _tables(
    reader: Reader,
    rows: np.ndarray,
    row_of_state: np.ndarray,
    listed: Listed,
    listed_classes: np.ndarray,
    returns: np.ndarray,
) -> np.ndarray:
    """Lays out the states, the rows, the lists, the returns, the guards and the moves, in order."""
    sizes = [STATE_SIZE * len(row_of_state), rows.size, 2 * len(listed.moves), returns.size]
    rows_at, lists_at, returns_at, guards_at = np.cumsum(sizes).tolist()
    moves = np.unique(np.concatenate([np.unique(x) for x in (rows, listed.moves, returns)]))
    records = _records(reader, moves, returns_at)
    masks, places = _guards(reader, moves)
    records[:, GUARD] = np.where(places > 0, guards_at + KEY_WORDS * places, 0)
    moves_at = guards_at + masks.size

    def shares() -> np.ndarray:
        """The entries of each state. A record counts for the first state that has its move."""
        wide = np.unique(row_of_state, return_index=True)[1]
        resumed = np.array([x for site in reader.automaton.returns for x in site], int)
        users = np.r_[wide.repeat(rows.shape[1]), listed.states, resumed.repeat(returns.shape[1])]
        _, firsts = np.unique(np.r_[rows.ravel(), listed.moves, returns.ravel()], return_index=True)
        count = functools.partial(np.bincount, minlength=len(row_of_state))
        own = STATE_SIZE + count(users) + count(listed.states)
        return own + records.shape[1] * count(users[firsts])

    reader.check_entries(moves_at + records.size, shares)
    addresses = (moves_at + records.shape[1] * np.arange(len(moves))) * (moves != reader.banned)
    # The frames that a tail pops are not checked against their limits, so it must not count.
    counts = np.array([isinstance(each, Popped) and each.count > 0 for each in reader.contexts])
    in_returns = np.where(records[:, POP] < 0, addresses, ~records[:, POP])
    in_returns[counts[reader.unpacked(moves)[2]]] = 0

    order = np.argsort(listed.states, kind="stable")
    lengths = np.bincount(listed.states, minlength=len(row_of_state))
    lists = np.column_stack([listed_classes, addresses[np.searchsorted(moves, listed.moves)]])
    first_pairs = np.cumsum(lengths) - lengths
    parts = [
        np.column_stack(
            [rows_at + rows.shape[1] * row_of_state, lists_at + 2 * first_pairs, lengths]
        ),
        addresses[np.searchsorted(moves, rows)],
        lists[order],
        in_returns[np.searchsorted(moves, returns)],
        masks,
        records,
    ]
    return np.concatenate([part.ravel() for part in parts], dtype=np.int32)


def _records(reader: Reader, moves: np.ndarray, returns_at: int) -> np.ndarray:
    """The record of each of the `moves`."""
    automaton, width = reader.automaton, len(reader.tails)
    sites = (returns_at + width * np.cumsum([0, *map(len, automaton.returns)])).tolist()
    limits, depths = automaton.limits.tolist(), automaton.depths.tolist()

    def of_context(number: int) -> list[int]:
        """What a context decides of a record. The top frame is left for later."""
        context = reader.contexts[number]
        if isinstance(context, Popped):
            action = automaton.actions[context.exit]
            assert isinstance(action, Exit)
            return [action.limit - context.count, action.outcome * width, 0, 0, 0]
        limit, depth, frames = NO_LIMIT, 0, []
        for level, (site, count) in reversed([*enumerate(context.frames)]):
            limit = max(limits[state] for state in automaton.returns[site]) - count
            depth = max(depth, level + min(depths[state] for state in automaton.returns[site]))
            frames += [sites[site], count]
        return [limit, -1, depth, 0, len(context.frames) + 1, 0, 0, *frames]

    states, counts, contexts = reader.unpacked(moves)
    numbers, places = np.unique(contexts, return_inverse=True)
    partial = [*map(of_context, numbers.tolist())]
    size = max(map(len, partial))
    records = np.array([each + [0] * (size - len(each)) for each in partial])[places]
    pops, stays = states > reader.banned, states < reader.banned
    records[pops, POP] += states[pops] - (reader.banned + 1)
    states, counts, pushes = states[stays], counts[stays], records[stays, NUM_FRAMES] - 1
    records[stays, FRAMES], records[stays, FRAMES + 1] = states, counts
    records[stays, DEPTH] = np.maximum(records[stays, DEPTH], pushes + automaton.depths[states])
    own_limits = automaton.limits[states] - counts
    records[stays, LIMIT] = np.where(pushes > 0, records[stays, LIMIT], own_limits)
    counts = records[:, FRAMES + 1 :: 2]
    counts[counts >= FIRST_KEY] = ~(counts[counts >= FIRST_KEY] - FIRST_KEY)
    return records


def _guards(reader: Reader, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct masks of keys, of which the first is empty, and the index of each move's.

    Only the frame in which a move begins has a guard. Those that it pushes have no keys yet.
    """
    numbers, guards = {0: 0}, reader.automaton.guards

    def number(mask: int) -> int:
        return numbers.setdefault(mask, len(numbers))

    def of_context(context: Pushed | Popped) -> int:
        count = context.frames[0][1] if isinstance(context, Pushed) and context.frames else 0
        return number(1 << count - FIRST_KEY) if count >= FIRST_KEY else 0

    states, _, contexts = reader.unpacked(moves)
    of_state = np.zeros(reader.banned + 1 + len(reader.tails), int)
    of_state[[*guards]] = [*map(number, guards.values())]
    of_contexts = np.array([*map(of_context, reader.contexts)])
    masks = b"".join(mask.to_bytes(MAX_KEYS // 8, "little") for mask in numbers)
    return np.frombuffer(masks, "<i4"), np.where(contexts, of_contexts[contexts], of_state[states])


def _bytes_read(automaton: Pushdown) -> list[int]:
    return np.flatnonzero((automaton.moves >= 0).any(axis=0)[automaton.kinds[:256]]).tolist()


def _can_finish(
    reader: Reader, effects: np.ndarray, listed: Listed, fallbacks: np.ndarray
) -> np.ndarray:
    """From which states tokens lead to an exit or an end, if the vocabulary lacks some bytes."""
    automaton, size = reader.automaton, reader.banned + 1 + len(reader.tails)
    wide = np.flatnonzero(fallbacks == np.arange(len(fallbacks)))
    targets = np.ascontiguousarray(reader.unpacked(effects)[0].T)
    sources = [wide[each].tolist() for each in predecessors(targets, size)]
    edges = zip(listed.states.tolist(), reader.unpacked(listed.moves)[0].tolist(), strict=True)
    for source, target in (*edges, *enumerate(fallbacks.tolist())):
        sources[target].append(source)
    ends = np.flatnonzero(automaton.moves[:, automaton.kinds[END_SYMBOL]] >= 0).tolist()
    live, waiting = np.zeros(size, bool), [*ends, *range(reader.banned + 1, size)]
    while waiting:
        if not live[state := waiting.pop()]:
            live[state] = True
            waiting += sources[state]
    return live


def _forced_tokens(automaton: Pushdown, spellings: Spellings) -> np.ndarray:
    allowed = automaton.moves >= 0
    _, symbols, sizes = np.unique(automaton.kinds, return_index=True, return_counts=True)
    symbols, targets = symbols[allowed.argmax(axis=1)], automaton.moves.max(axis=1)
    is_forced = (allowed @ sizes == 1) & (symbols < END_SYMBOL)
    entries = np.arange(len(targets))
    for state, action in automaton.actions.items():
        entries[state] = action.entry if isinstance(action, Call) else state

    forced = np.full(len(targets), -1)
    origins = states = np.flatnonzero(is_forced)
    nodes = np.zeros_like(origins)
    while origins.size:
        nodes, states = spellings.child(nodes, symbols[states]), entries[targets[states]]
        tokens = np.where(nodes >= 0, spellings.tokens[nodes], -1)
        forced[origins[tokens >= 0]] = tokens[tokens >= 0]
        going = (nodes >= 0) & is_forced[states]
        origins, states, nodes = origins[going], states[going], nodes[going]
    return forced
