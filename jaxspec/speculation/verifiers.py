"""The verifiers that `verifier=` knows by name."""

from collections.abc import Callable
from typing import Any

from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.speculation.block import verify_block
from jaxspec.speculation.match import verify_match
from jaxspec.speculation.rejection import verify_rejection
from jaxspec.speculation.typical import verify_typical


def _verify_auto(key: Any, tree: DraftTree, *args: Any, **kwargs: Any) -> Verdict:
    return (verify_match if tree.logits is None else verify_rejection)(key, tree, *args, **kwargs)


# Each follows the `Verifier` protocol, and takes `backend=` too.
VERIFIERS: dict[str, Callable[..., Verdict]] = {
    "auto": _verify_auto,
    "match": verify_match,
    "rejection": verify_rejection,
    "block": verify_block,
    "typical": verify_typical,
}
