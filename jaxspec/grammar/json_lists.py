"""The regexes of what stands, with commas, inside a JSON object or array."""

from collections.abc import Sequence

from jaxspec.grammar.regex import either, repeated


def in_order(members: Sequence[tuple[str, bool]]) -> str:
    """The regexes in order, with commas. Each comes with whether it is required."""
    anchor = next((index for index, (_, required) in enumerate(members) if required), None)
    if anchor is None:  # Then any of them may be the last.
        options = (in_order([*members[:i], (last, True)]) for i, (last, _) in enumerate(members))
        return either(["", *options])
    before = (f"(?:{regex}, )?" for regex, _ in members[:anchor])
    after = (f"(?:, {regex})" + "?" * (not required) for regex, required in members[anchor + 1 :])
    return "".join([*before, members[anchor][0], *after])


def separated(firsts: list[str], other: str | None, least: int, most: int | None) -> str | None:
    """From `least` to `most` items, with commas: `firsts`, and then any number of `other`."""
    most = len(firsts) if other is None else most
    if most is not None and most < least:
        return None
    firsts = (firsts or [other or ""])[:most]
    count, regex = len(firsts), ""
    if other is not None and count != most:
        regex = repeated(f", {other}", max(least - count, 0), most and most - count)
    for index, item in reversed(list(enumerate(firsts))):
        regex = f"(?:{', ' * (index > 0)}{item}{regex})" + "?" * (index >= least)
    return regex
