"""Prints one answer as it comes."""

import sys
import time
from collections.abc import Iterator

from jaxspec.cli import json_lines
from jaxspec.core.progress import progress_bar
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.reading import Chunk

_WAITING = "Preparing. A first round compiles, which can take minutes."


def print_text(chunks: Iterator[Chunk]) -> None:
    """Streams the text to standard output, and a summary to standard error."""
    with progress_bar(None)(bar_format=_WAITING):
        first = last = next(chunks)
    print(first.text, end="", flush=True)
    start = time.perf_counter()  # The first round also compiles and prefills.
    count = len(first.tokens)
    for last in chunks:
        count += len(last.tokens)
        print(last.text, end="", flush=True)
    seconds = time.perf_counter() - start
    print(flush=True)
    if last.finish_reason == FinishReason.INVALID or last.output is None:
        raise ValueError(json_lines.NO_VALID_TOKEN)
    output = last.output
    facts = [f"{count} tokens", f"ended by {last.finish_reason.name}"]
    tested = output.stats.reached_by_depth
    if tested.any():
        facts.append(f"{float(output.tokens_per_round):.2f} tokens a round")
        facts.append(f"{float(output.stats.acceptance_rate):.0%} of drafts accepted")
    elif tested.size:
        facts.append("no drafts, as none was found or worth its time")
    if last is not first:
        facts.append(f"{(count - len(first.tokens)) / seconds:.1f} tokens/s")
    print(f"[{', '.join(facts)}]", file=sys.stderr)
