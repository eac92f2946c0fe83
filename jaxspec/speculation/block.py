"""Block verification: a chain of sampled drafts, judged as a whole."""

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, FloatArrayLike, KeyLike, PerRowInt, VocabAxis
from jaxspec.core.verifier import Verdict
from jaxspec.ops import Cutoff, Rows, Seeds
from jaxspec.speculation.chains import judge_chain_tree
from jaxspec.speculation.inputs import verifier_arguments


def verify_block(
    key: KeyLike,
    tree: DraftTree,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt = 0,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Verdict:
    """Exact, and accepts at least as many drafts on average as `verify_rejection` does.

    A draft that would fail alone can be saved by likely ones after it (Sun et al., arXiv
    2403.10444). `tree` is a `DraftTree.chain`; the arguments are those of `verify_match`.
    """
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis, backend)
    return block_rule(*arguments, False)[0]


@jit_on_mesh(["target.logits"], static_argnames="details")
def block_rule(
    seeds: Seeds, tree: DraftTree, target: Rows, details: bool
) -> tuple[Verdict, Cutoff | None]:
    if not tree.is_chain:
        raise ValueError(
            "verifier='block' is exact only for a chain of drafts, made by DraftTree.chain; "
            "got a tree. Use verifier='auto'"
        )
    return judge_chain_tree(seeds, tree, target, as_block=True, details=details)
