"""Which requests' processors can run as one, with the settings of each in its row's state."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import PyTree
from jaxspec.core.words import is_tables
from jaxspec.processors.gated import Gated


@dataclass(frozen=True)
class Kind:
    """Chains of equal kinds differ only in what `init` puts in their states."""

    signature: Hashable
    chain: ProcessorChain = field(compare=False)

    @staticmethod
    def of(chain: ProcessorChain, vocab_size: int) -> "Kind":
        """Raises if the chain has settings for several rows."""
        leaves, structure = jax.tree.flatten(chain)
        types = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
        state, is_read = _inspect(structure, types, vocab_size)
        read = (leaf for leaf, chosen in zip(leaves, is_read, strict=True) if chosen)
        return Kind((structure, state, *(np.asarray(leaf).tobytes() for leaf in read)), chain)


def batch_chain(kinds: Sequence[Kind], own: Kind) -> ProcessorChain:
    """The processors of a batch that holds `kinds`, with the settings of a row that has `own`."""
    if len(kinds) == 1:
        return own.chain
    chains = [(own.chain, True) if kind == own else (kind.chain, False) for kind in kinds]
    return ProcessorChain(
        tuple(Gated(each, is_on) for chain, is_on in chains for each in chain.processors)
    )


@functools.lru_cache(maxsize=256)
@standard_promotion
def _inspect(
    structure: PyTree, types: tuple[PyTree, ...], vocab_size: int
) -> tuple[Hashable, list[bool]]:
    """The layout of a row's state, and which of the chain's leaves are read after `init`."""

    def start(chain: ProcessorChain) -> PyTree:
        return chain.init(Sequences.start([[0]], 1), Stop().broadcast(1), vocab_size)

    def run(chain: ProcessorChain, state: PyTree) -> PyTree:
        logits, params = jnp.zeros((1, vocab_size), jnp.float32), SamplingParams().broadcast((1,))
        return chain.apply(chain.advance(state, jnp.zeros(1, jnp.int32)), logits, params)

    with jax.disable_jit(False):
        chain = structure.unflatten(jax.ShapeDtypeStruct(*each) for each in types)
        state = jax.eval_shape(start, chain)
        jaxpr = jax.make_jaxpr(run)(chain, state).jaxpr
    used = {*map(id, jaxpr.outvars), *(id(each) for step in jaxpr.eqns for each in step.invars)}
    # A batch makes room for larger tables of ids, so their sizes do not count.
    parts = jax.tree.leaves(state, is_leaf=is_tables)
    sizes = tuple((part.shape, part.dtype) for part in parts if not is_tables(part))
    is_read = [id(each) in used for each in jaxpr.invars[: len(types)]]
    return (jax.tree.structure(state), sizes), is_read
