"""The verifiers that `verifier=` knows by name."""

from collections.abc import Callable
from typing import Any

from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.speculation.match import verify_match
from jaxspec.speculation.rejection import verify_rejection


def _verify_auto(key: Any, tree: DraftTree, *args: Any, **kwargs: Any) -> Verdict:
    is_sampled_chain = tree.is_chain and tree.logits is not None
    return (verify_rejection if is_sampled_chain else verify_match)(key, tree, *args, **kwargs)


# Each follows the `Verifier` protocol, and takes `backend=` too.
VERIFIERS: dict[str, Callable[..., Verdict]] = {
    "auto": _verify_auto,
    "match": verify_match,
    "rejection": verify_rejection,
}
