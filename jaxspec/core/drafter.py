"""The drafter protocol, and what a drafter is given. A drafter guesses the next few tokens."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.keys import Role, draw_keys
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.protocols import ReadsLayers, ReadsPromptStates, check_protocol, implements
from jaxspec.core.sequences import Sequences
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree


@pytree
@dataclass(frozen=True)
class DraftContext:
    """What a drafter may read to make its proposal.

    Attributes:
        target: The target model, for its `embed` and `head`.
        sequences: All tokens so far.
        keys: `[B]` request keys.
        params: The `[B]` parameters of the target's draws.
        processors: The target's processors as one, with `advance` and `apply`. Using them can
            raise acceptance; exactness never depends on it.
        processor_state: Their state at the root.
        matched: Whether the verifier is `"match"`.
        backend: The `backend=` of the call.
    """

    target: Model
    sequences: Sequences
    keys: Array
    params: SamplingParams
    processors: ProcessorChain
    processor_state: PyTree
    matched: bool = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})

    @property
    def root(self) -> Int[Array, " B"]:
        """Each row's last token, which the target has not run yet."""
        return jnp.maximum(self.sequences.last(1)[:, 0], 0)

    @property
    def root_position(self) -> Int[Array, " B"]:
        """The root's index in its sequence, which is the number of committed tokens."""
        return self.sequences.total_lengths - 1

    def amend(self, drafts: Int[Array, "B *paths K"]) -> Int[Array, "B *paths K"]:
        """Paths of drafts from the root, with the text that a `Constraint` forces.

        That takes the place of a banned draft, and of a -1. Never amend drafts that come with their
        `logits`: apply `processors` to those instead.
        """
        if not drafts.size:
            return drafts
        paths = drafts.reshape(len(drafts), -1, drafts.shape[-1]) if drafts.ndim != 3 else drafts
        amended = self.processors.amend_drafts(self.processor_state, paths)
        return drafts if amended is paths else amended.reshape(drafts.shape)

    def address(self, node: int | Array, depth: int | Array) -> tuple[Array, Array | int]:
        """The `key` and `position` with which `sample` should draw the draft at `node`.

        Under `"match"` they are those of the target's own draw at that `depth`, so that the two
        agree often. Otherwise they are independent of every other draw, as exactness requires.
        """
        start = self.sequences.lengths
        if self.matched:
            return self.keys, start + depth - 1
        return draw_keys(self.keys, start, Role.DRAFT, node), 0


@pytree
@dataclass(frozen=True)
class TargetPass:
    """One forward pass of the target over `N` nodes, of which it committed up to `M`.

    Attributes:
        tokens: Each node's token.
        positions: Each node's index in its sequence.
        mask: Which nodes each node saw: its ancestors and itself.
        hidden: The input of the target's `head` at each node.
        layers: The hidden states after each of the drafter's `target_layers`.
        logits: The processed logits at each node. None in prefill: apply `head` where needed.
        path: The committed nodes, in order; in prefill, 0, 1, 2 and so on.
        next_tokens: The token that follows each node of `path` in the sequence.
        count: How many entries of `path` and `next_tokens` hold. The others are in range.
        backend: The `backend=` of the call. Prefill takes none, and gives `"xla"`.
    """

    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]
    mask: Bool[Array, "B N N"]
    hidden: Float[Array, "B N D"]
    layers: tuple[Array, ...]
    logits: Float[Array, "B N V"] | None
    path: Int[Array, "B M"]
    next_tokens: Int[Array, "B M"]
    count: Int[Array, " B"]
    backend: str = field(default="xla", metadata={"static": True})


@runtime_checkable
class Drafter(Protocol):
    """A pytree whose leaves are its weights and settings.

    Its state is a pytree whose leaves have the batch as their first axis. Rows are copied and
    replaced through the state alone, so `init` puts there every setting that differs by row.
    `prefill` and `update` leave a row as it is where `seen.count` is 0.

    It may also have these, which `jaxspec.core.protocols` declares:

    - `target_layers`, a tuple of the layers whose hidden states it reads.
    - `reads_prompt_states = False`, if `prefill` needs the target's hidden states only at the last
      token that it is given. The target then need not run a cached prefix.
    - `shortened(length)` and `confidences(tree)`, for `Adaptive`.
    - `max_length`, the greatest `length` that `tune` may try.
    """

    @property
    def max_depth(self) -> int:
        """The most drafts along one path of any tree that it proposes."""
        ...

    def init(self, target: Model, sequences: Sequences) -> PyTree:
        """The state before prefill; `sequences` holds the prompts and the capacities."""
        ...

    def prefill(self, state: PyTree, target: Model, seen: TargetPass) -> PyTree:
        """The state after a chunk of the prompts. A prompt's last token is in no chunk.

        `extend` calls it too, after `update`, with chunks that begin at the row's root.
        """
        ...

    def propose(self, state: PyTree, context: DraftContext) -> DraftTree:
        """Drafts that follow `context.root`."""
        ...

    def update(self, state: PyTree, target: Model, tree: DraftTree, seen: TargetPass) -> PyTree:
        """The state after the target has verified `tree`."""
        ...


def check_drafter(drafter: Drafter) -> None:
    """Raises TypeError unless the argument `drafter` follows the `Drafter` protocol."""
    if isinstance(drafter, Model):
        raise TypeError("drafter must be a Drafter; got a model. Pass ModelDrafter(model)")
    check_protocol("drafter", drafter, Drafter)


def target_layers(drafter: Drafter | None) -> tuple[int, ...]:
    """The layers whose hidden states a drafter reads; none without a drafter."""
    return tuple(drafter.target_layers) if implements(drafter, ReadsLayers) else ()


def reads_prompt_states(drafter: Drafter) -> bool:
    """Whether the target must run a whole prompt for this drafter; by default it must."""
    return drafter.reads_prompt_states if implements(drafter, ReadsPromptStates) else True
