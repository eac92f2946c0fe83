"""The verifiers that `verifier=` knows by name."""

from collections.abc import Callable

from jaxspec.core.tree import DraftTree
from jaxspec.core.verifier import Verdict, Verifier
from jaxspec.ops import Cutoff, Rows, Seeds
from jaxspec.speculation.block import block_rule, verify_block
from jaxspec.speculation.match import match_rule, verify_match
from jaxspec.speculation.rejection import rejection_rule, verify_rejection
from jaxspec.speculation.typical import typical_rule, verify_typical

Rule = Callable[[Seeds, DraftTree, Rows, bool], tuple[Verdict, Cutoff | None]]
"""A verifier on checked arguments. If the last, `details`, is true and it has found the cutoffs of
the target's nodes, it returns them too, so that the records need not."""


def _auto_rule(
    seeds: Seeds, tree: DraftTree, target: Rows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    return (match_rule if tree.logits is None else rejection_rule)(seeds, tree, target, details)


RULES: dict[str, Rule] = {
    "auto": _auto_rule,
    "match": match_rule,
    "rejection": rejection_rule,
    "block": block_rule,
    "typical": typical_rule,
}
VERIFIERS: dict[str, Verifier] = {
    "match": verify_match,
    "rejection": verify_rejection,
    "block": verify_block,
    "typical": verify_typical,
}
"""The public functions that stand for those names."""
