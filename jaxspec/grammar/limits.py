"""The largest automata that are built."""

MAX_STATES = 2**15 - 1
"""So that a state fits in 16 bits."""
MAX_ENTRIES = 2**23
"""In the table of states by classes of tokens, of which each row holds a copy."""
MAX_REGEX_LENGTH = 2**21
"""Of what a schema is spelled out to."""
MAX_PARTS = 2**12
"""Of a schema, with each `$ref` written out."""
MAX_SECONDS = 3
"""Of processor time, to find the states."""


def too_large(excess: str) -> ValueError:
    """The error for a constraint that needs more than `excess`."""
    return ValueError(
        f"the constraint is too large: it needs more than {excess}. Lower or drop its bounds on "
        r"lengths, such as maxLength or {n,m}, and write [A-Za-z0-9_] for \w, which is all of "
        "Unicode's letters"
    )
