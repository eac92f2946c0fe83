"""What each token does from each state of a `Pushdown`, whatever else is on the stack.

A token may stay in its frame, push more frames, or pop its frame. After a pop, the token's tail is
left for the frame below to read. All this is a move, which is packed in an integer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxspec.grammar.pushdown import Call, Pushdown, refuse
from jaxspec.grammar.regex import END_SYMBOL
from jaxspec.grammar.spellings import Spellings

MAX_ENTRIES = 2**25
"""The most entries in an automaton's tables, of which each row holds a copy."""
MAX_LISTED = 128
"""The most tokens that a state lists. One that would need more has a row for all classes."""

# The fields of a move, from its lowest bits up: the top frame's state, that frame's count, and
# the number of its context.
_STATES, _COUNTS = 2**18, 2**14
_CONTEXT = _STATES * _COUNTS
_STATES_AT_ONCE = 2048
FIRST_KEY = _COUNTS // 2
"""A frame that remembers keys counts nothing, so a count from this one on stands for a key."""


class Popped(NamedTuple):
    """The context of a move that left its frame by the state `exit`, after counting `count`."""

    exit: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]


class Pushed(NamedTuple):
    """The context of any other move: the site and the count of each frame below the top one."""

    frames: tuple[tuple[int, int], ...]


class Listed(NamedTuple):
    """Moves that states list. Each has the state, the token's node in the trie, and the move."""

    states: np.ndarray
    nodes: np.ndarray
    moves: np.ndarray


class Reader:
    """Extends moves by a symbol. The move that has read nothing is the number of its state.

    Attributes:
        banned: The move of a token that cannot be read. It is the state after the automaton's.
        tails: The trie of tails, as each one's parent and kind of symbol. They are states too,
            from `banned + 1` on: the state of a move that has popped is its tail so far.
        contexts: Each context by its number.
    """

    def __init__(self, automaton: Pushdown, spellings: Spellings) -> None:
        self.automaton, self.spellings = automaton, spellings
        self.banned = len(automaton.moves)
        self.tails = self._possible_tails()
        self.contexts: list[Pushed | Popped] = [Pushed(())]
        self._numbers: dict[Pushed | Popped, int] = {Pushed(()): 0}
        self._acted: dict[int, int] = {}
        self._kinds = automaton.kinds_of(spellings.symbols)

        more = (0, 1 + len(self.tails))
        self._after = np.pad(automaton.moves, (more, (0, 0)), constant_values=-1)
        for tail, (parent, kind) in enumerate(self.tails[1:], 1):
            self._after[self.banned + 1 + parent, kind] = self.banned + 1 + tail
        self._after[self._after < 0] = self.banned
        self._ticks, self._limits = np.pad(automaton.ticks, more), np.pad(automaton.limits, more)
        self._ticks[[*automaton.keys]] = [FIRST_KEY + each for each in automaton.keys.values()]
        self._limits[self.banned] = -1
        self._acts = np.zeros(len(self._after), bool)
        self._acts[[*automaton.actions]] = True

    @staticmethod
    def unpacked(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The state, the count and the number of the context."""
        return moves % _STATES, moves // _STATES % _COUNTS, moves // _CONTEXT

    def step(self, moves: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """`moves`, each after one more symbol. The two arrays broadcast."""
        before, width = moves & (_STATES - 1), self._after.shape[1]
        states = self._after.take(before * width + kinds)
        moves = moves - before + states + self._ticks.take(states) * _STATES
        moves[(moves & (_CONTEXT - 1)) // _STATES > self._limits.take(states)] = self.banned
        acts = np.nonzero(self._acts.take(moves & (_STATES - 1)))
        events = moves[acts] * width + np.broadcast_to(kinds, moves.shape)[acts]
        events, places = np.unique(events, return_inverse=True)
        for event in events.tolist():
            if event not in self._acted:
                self._acted[event] = self._act(*divmod(event, width))
        moves[acts] = np.array([self._acted[event] for event in events.tolist()], int)[places]
        return moves

    def listed(self, fallbacks: np.ndarray) -> tuple[Listed, np.ndarray]:
        """The tokens that each state treats unlike its fallback, and the states with too many."""
        is_wide = np.zeros(self.banned + 1, bool)
        is_wide[fallbacks] = is_wide[self.banned] = True
        narrow = np.flatnonzero(~is_wide & ~self._acts[: len(is_wide)])
        chunks = np.array_split(narrow, len(narrow) // _STATES_AT_ONCE + 1)
        found = [each for chunk in chunks for each in self._differences(chunk, fallbacks, is_wide)]
        listed = Listed(*map(np.concatenate, zip(*found, strict=True)))
        return Listed(*(each[~is_wide[listed.states]] for each in listed)), np.flatnonzero(is_wide)

    def effects(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct effects `[E, S]` of the trie's nodes, and the index of each node's effect.

        An effect is the move from each of the `states`. Few nodes differ in effect, so no table
        of all states by all tokens is made. Effect 0 is banned everywhere.
        """
        trie, width = self.spellings, self._after.shape[1]
        known = [np.full_like(states, self.banned).tobytes(), states.tobytes()]
        numbers = {effect: index for index, effect in enumerate(known)}
        extended = dict.fromkeys(range(width), 0)
        of_node = np.ones(len(trie.parents), int)
        for level in trie.levels:
            pairs = of_node[trie.parents[level]] * width + self._kinds[level]
            pairs, places = np.unique(pairs, return_inverse=True)
            new = np.array([pair for pair in pairs.tolist() if pair not in extended], int)
            for chunk in np.array_split(new, len(new) * len(states) // 2**16 + 1):
                before = b"".join(known[index] for index in (chunk // width).tolist())
                before = np.frombuffer(before, states.dtype).reshape(-1, len(states))
                after = self.step(before, chunk[:, None] % width)
                for pair, effect in zip(chunk.tolist(), map(bytes, after), strict=True):
                    extended[pair] = numbers.setdefault(effect, len(known))
                    if extended[pair] == len(known):
                        known.append(effect)
                self.check_entries(len(known) * len(states), lambda: np.bincount(states))
            of_node[level] = np.array([extended[pair] for pair in pairs.tolist()])[places]
        return np.frombuffer(b"".join(known), states.dtype).reshape(-1, len(states)), of_node

    def after_tails(self, states: np.ndarray) -> np.ndarray:
        """`[S, T]`: the move that each tail makes from each of the `states`."""
        self.check_entries(len(states) * len(self.tails), lambda: np.bincount(states))
        columns = [states]
        for parent, kind in self.tails[1:]:
            columns.append(self.step(columns[parent], np.array(kind)))
        return np.column_stack(columns)

    def check_entries(self, count: int, shares: Callable[[], np.ndarray]) -> None:
        """Raises if a table has too many entries, at the place whose states' `shares` are most."""
        if count > MAX_ENTRIES:
            refuse(f"{MAX_ENTRIES} entries in its tables", self.automaton.scopes, shares())

    def _differences(
        self, origins: np.ndarray, fallbacks: np.ndarray, is_wide: np.ndarray
    ) -> list[Listed]:
        """Walks down the trie from each state and its fallback, for as long as the two differ."""
        trie, found, totals = self.spellings, [], np.zeros(len(is_wide), int)
        level = trie.levels[0]
        differs = self._after[origins] != self._after[fallbacks[origins]]
        rows, nodes = np.nonzero(differs[:, self._kinds[level]])
        origins, nodes = origins[rows], nodes + level.start
        own, other = origins, fallbacks[origins]
        while True:
            own, other = self.step(own, self._kinds[nodes]), self.step(other, self._kinds[nodes])
            is_listed = (own != other) & (trie.tokens[nodes] >= 0)
            found.append(Listed(origins[is_listed], nodes[is_listed], own[is_listed]))
            totals += np.bincount(origins[is_listed], minlength=len(totals))
            is_wide |= totals > MAX_LISTED
            firsts = trie.children[nodes]
            counts = (trie.children[nodes + 1] - firsts) * ((own != other) & ~is_wide[origins])
            if not counts.any():
                return found
            rows = np.repeat(np.arange(len(nodes)), counts)
            nodes = np.arange(len(rows)) + (firsts - np.cumsum(counts) + counts)[rows]
            # Most children are banned from both, which is quick to see.
            lives = self._after[own & (_STATES - 1)] != self.banned
            lives |= self._after[other & (_STATES - 1)] != self.banned
            kept = lives[rows, self._kinds[nodes]]
            rows, nodes = rows[kept], nodes[kept]
            origins, own, other = origins[rows], own[rows], other[rows]

    def _act(self, move: int, kind: int) -> int:
        """`move`, after the call or the exit that its state stands for, if it stands for one."""
        state, count = move % _STATES, move // _STATES % _COUNTS
        context, action = self.contexts[move // _CONTEXT], self.automaton.actions.get(state)
        if action is None or isinstance(context, Popped):
            return move
        if isinstance(action, Call):
            pushed = Pushed((*context.frames, (action.site, count)))
            return self._act(self._packed(action.entry, 0, pushed), kind)
        if context.frames:
            site, count = context.frames[-1]
            if count >= FIRST_KEY:  # A move is checked against only one key.
                return self.banned
            state = self.automaton.returns[site][action.outcome]
            move = self._packed(state, count, Pushed(context.frames[:-1]))
        else:
            move = self._packed(self.banned + 1, 0, Popped(state, count))
        return int(self.step(np.array([move]), np.array(kind))[0]) if action.unreads else move

    def _packed(self, state: int, count: int, context: Pushed | Popped) -> int:
        number = self._numbers.setdefault(context, len(self.contexts))
        if number == len(self.contexts):
            self.contexts.append(context)
        return state + count * _STATES + number * _CONTEXT

    def _possible_tails(self) -> list[tuple[int, int]]:
        """The trie of the vocabulary's tails that some stack may read. The empty one is first."""
        automaton = self.automaton
        returns = {state for site in automaton.returns for state in site}

        def after(states: set[int], kind: int) -> set[int]:
            reached = set(automaton.moves[[*states], kind].tolist()) - {-1}
            for action in [automaton.actions[x] for x in reached & automaton.actions.keys()]:
                if isinstance(action, Call) and action.entry not in automaton.actions:
                    reached.add(action.entry)
                elif not returns <= reached:
                    reached |= returns  # An exit, after which the symbol may be read again.
                    reached |= after(returns, kind) if states is not returns else set()
            return reached

        tails, states, children = [(0, 0)], [returns], dict[tuple[int, int], int]()
        kinds = automaton.kinds.tolist()
        for text in ([END_SYMBOL], *self.spellings.tails):
            tail = 0
            for symbol in text:
                edge = tail, kinds[symbol]
                if edge not in children:
                    reached = after(states[tail], edge[1])
                    children[edge] = len(tails) if reached else -1
                    if reached:
                        tails.append(edge)
                        states.append(reached)
                if (tail := children[edge]) < 0:
                    break
        return tails
