"""Draws a draft tree as text."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxspec.core.checks import static_int
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import IntLike
from jaxspec.core.verifier import Verdict
from jaxspec.speculation.inputs import check_tree


def format_tree(
    tree: DraftTree,
    verdict: Verdict | None = None,
    *,
    row: IntLike = 0,
    decode: Callable[[list[int]], str] | None = None,
) -> str:
    """One row's tree, a node a line, with `*` on the accepted path and `->` before the last draw.

    Args:
        tree: A `DraftTree`, not traced.
        verdict: Its `Verdict`, if any.
        row: Which row of the batch.
        decode: Such as a tokenizer's `decode`, to show text rather than ids.
    """
    check_tree(tree)
    if verdict is not None and not isinstance(verdict, Verdict):
        raise TypeError(f"verdict must be a Verdict or None; got {type(verdict).__name__}")
    row = static_int("row", row, 0, len(tree.tokens) - 1)
    tokens, parents = np.asarray(tree.tokens)[row], np.asarray(tree.parents)[row]
    size = min(int(tree.num_nodes[row]), len(tokens))

    def show(token: IntLike) -> str:
        return str(token) if decode is None else repr(decode([int(token)]))

    marks = {}
    if verdict is not None:
        path = [node for node in np.asarray(verdict.path)[row].tolist() if node >= 0]
        marks = dict.fromkeys(path, " *")
        if path:
            marks[path[-1]] += f" -> {show(np.asarray(verdict.tokens)[row, len(path) - 1])}"

    def lines(node: int, branch: str, indent: str) -> Iterator[str]:
        yield branch + show(tokens[node]) + marks.get(node, "")
        children = [child for child in range(node + 1, size) if parents[child] == node]
        for child in children:
            fork, trunk = ("└─ ", "   ") if child == children[-1] else ("├─ ", "│  ")
            yield from lines(child, indent + fork, indent + trunk)

    return "\n".join(lines(0, "", "")) if size > 0 else ""
