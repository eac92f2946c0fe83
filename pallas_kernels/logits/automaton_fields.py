"""The layout of a constraint's tables and stack, for the kernel, its twin and their builder.

`jaxspec.grammar.token_automaton.TokenAutomaton` says what each field means.
"""

ROW, LIST, LIST_SIZE, STATE_SIZE = range(4)
"""The fields of a state's record, and their number."""
LIMIT, POP, DEPTH, GUARD, NUM_FRAMES, FRAMES = range(6)
"""The fields of a move's record."""
PLACE, COUNT, KEYS = range(3)
"""The fields of a frame. The last is the first word of a bit mask."""
MAX_POPS = 4
"""The most values that one token may end. Text that ends more takes several tokens."""
