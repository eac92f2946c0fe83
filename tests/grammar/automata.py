"""Reads and samples automata on the host, as their docstrings describe them."""

import json

import numpy as np

from jaxspec.grammar import token_automaton as layout
from jaxspec.grammar.automaton import in_bytes
from jaxspec.grammar.json_schema import json_value
from jaxspec.grammar.pushdown import Call, Pushdown, pushdown
from jaxspec.grammar.regex import END_SYMBOL, value
from jaxspec.grammar.spellings import as_spellings
from jaxspec.grammar.stack import MAX_FRAMES
from pallas_kernels.logits import automaton_fields as fields

START = ((0, 0, 0),)  # A stack: each frame's place, count and mask of keys, from the top down.


def automaton(regex, tokenizer=None):
    """Over tokens, or with no tokenizer over bytes, which is far quicker to build."""
    if tokenizer is None:
        return pushdown(in_bytes(regex))
    return layout.token_automaton(in_bytes(regex), as_spellings(tokenizer))


def of_schema(schema, tokenizer=None, **options):
    values = [json_value(schema, **options)]
    if tokenizer is None:
        return pushdown(value(0), values)
    return layout.token_automaton(value(0), as_spellings(tokenizer), values)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def after(automaton, stack, token):
    """The stack after `token`, or None if it is banned. The token None is an EOS."""
    if isinstance(automaton, Pushdown):
        kind = automaton.kinds[END_SYMBOL if token is None else token]
        return _entered(automaton, stack, automaton.moves[stack[0][0], kind], kind)
    class_, entries = layout.END if token is None else automaton.classes[token], automaton.entries
    row, first, size = entries[fields.STATE_SIZE * stack[0][0] :][:3]
    listed = dict(entries[first : first + 2 * size].reshape(-1, 2).tolist())
    move, pops = listed.get(class_, entries[row + automaton.columns[class_]]), 0
    if not move or stack[0][1] > entries[move + fields.LIMIT]:
        return None
    move = ~entries[move + fields.POP] if entries[move + fields.POP] >= 0 else move
    while move < 0 and pops < fields.MAX_POPS:
        pops += 1
        move = entries[stack[pops][0] + ~move]
    limit, _, depth, guard, size = entries[move:][: fields.FRAMES] if move > 0 else (-1, 0, 0, 0, 0)
    if stack[pops][1] > limit or len(stack) - pops + depth > MAX_FRAMES:
        return None
    mask = int.from_bytes(entries[guard:][: layout.KEY_WORDS].tobytes(), "little")
    if guard and not mask & ~stack[pops][2]:
        return None
    pairs = entries[move + fields.FRAMES :][: 2 * size].reshape(-1, 2).tolist()
    *frames, (place, count, keys) = [(x, n, 0) if n >= 0 else (x, 0, 1 << ~n) for x, n in pairs]
    return (*frames, (place, count + stack[pops][1], keys | stack[pops][2]), *stack[pops + 1 :])


def _entered(automaton, stack, state, kind):
    count, keys = stack[0][1] + automaton.ticks[state], stack[0][2]
    if state < 0 or count > automaton.limits[state] or not automaton.guards.get(state, -1) & ~keys:
        return None
    keys |= 1 << automaton.keys[state] if state in automaton.keys else 0
    action, fits = automaton.actions.get(state), len(stack) + automaton.depths[state] <= MAX_FRAMES
    if action is None:
        return ((state, count, keys), *stack[1:]) if fits else None
    if isinstance(action, Call):
        pushed = (*START, (action.site, count, keys), *stack[1:])
        return _entered(automaton, pushed, action.entry, kind) if fits else None
    state = automaton.returns[stack[1][0]][action.outcome]
    state = automaton.moves[state, kind] if action.unreads else state
    return _entered(automaton, stack[1:], state, kind)


def read(automaton, ids):
    """The stack after `ids`, or None."""
    stack = START
    for token in ids.encode() if isinstance(ids, str) else ids:
        if (stack := after(automaton, stack, token)) is None:
            return None
    return stack


def accepts(automaton, ids):
    stack = read(automaton, ids)
    return stack is not None and after(automaton, stack, None) is not None


def wander(automaton, rng, ids=()):
    """The ids of a random match that begins with `ids`. It fails at a dead end.

    Each next state is as likely as any other. Once the text is long, it prefers to end values, and
    at last it gives up, with None.
    """
    groups = automaton.kinds[:256] if isinstance(automaton, Pushdown) else automaton.classes
    ids, stack = [*ids], read(automaton, ids)
    for _ in range(400):
        tokens = rng.permutation(len(groups))
        tokens = tokens[np.unique(groups[tokens], return_index=True)[1]]
        if isinstance(automaton, Pushdown):
            tokens = tokens[automaton.moves[stack[0][0], groups[tokens]] >= 0]
        options = {after(automaton, stack, x): x for x in [*rng.permutation(tokens).tolist(), None]}
        options.pop(None, None)
        assert options, f"a dead end after {ids}"
        stacks = [*options]
        if rng.random() < min(len(ids) / 100, 0.9):
            stacks = [each for each in stacks if len(each) == min(map(len, stacks))]
        stack = stacks[rng.integers(len(stacks))]
        if options[stack] is None:
            return ids
        ids.append(options[stack])
    return None


def texts(automaton, count=25):
    """Random matches of an automaton over bytes."""
    rng = np.random.default_rng(0)
    found = [wander(automaton, rng) for _ in range(count)]
    assert found.count(None) < count
    return [bytes(ids).decode() for ids in found if ids is not None]
