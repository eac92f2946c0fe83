"""The tokens that a resting drafter has missed, and the target's states at the latest of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.drafter import Drafter, TargetPass, reads_prompt_states, target_layers
from jaxspec.core.jax_utils.rows import gather, put, select
from jaxspec.core.model import Model, ModelOutput, causal_inputs

_REMEMBERED = 32


class Backlog(NamedTuple):
    """Position `t`'s states are in slot `t % W`."""

    missed: Int[Array, " B"]
    states: tuple[Array, ...]  # `[B, W, D]`: the head's input, and then the drafter's layers.

    @staticmethod
    def empty(drafter: Drafter, target: Model, batch_size: int) -> "Backlog":
        def run(token: Array) -> ModelOutput:
            return target.forward(*causal_inputs(target, token), layers=target_layers(drafter))

        output = jax.eval_shape(run, jax.ShapeDtypeStruct((1, 1), jnp.int32))
        shape = batch_size, _REMEMBERED if reads_prompt_states(drafter) else 1
        states = (output.hidden, *output.layers)
        blank = tuple(jnp.zeros(shape + each.shape[2:], each.dtype) for each in states)
        return Backlog(jnp.zeros(batch_size, jnp.int32), blank)

    def with_missed(self, seen: TargetPass, count: Int[Array, " B"]) -> "Backlog":
        """With the first `count` nodes of the pass's path."""
        size = self.states[0].shape[1]
        steps = count[:, None] - 1 - jnp.arange(min(size, seen.path.shape[1]))
        nodes = gather(seen.path, steps)
        slots = jnp.where(steps >= 0, gather(seen.positions, nodes) % size, size)
        fresh = gather((seen.hidden, *seen.layers), nodes)
        states = (put(old, slots, new) for old, new in zip(self.states, fresh, strict=True))
        return Backlog(self.missed + count, tuple(states))

    def output_at(self, positions: Int[Array, "B N"], end: Int[Array, " B"]) -> ModelOutput:
        """The states at `positions`, of which it has those shortly before `end`; others are 0."""
        size = self.states[0].shape[1]
        found = gather(self.states, positions % size)
        is_recent = positions >= end[:, None] - size
        hidden, *layers = select(is_recent, found, jax.tree.map(jnp.zeros_like, found))
        return ModelOutput(hidden, None, tuple(layers))

    def cleared(self, rows: Bool[Array, " B"]) -> "Backlog":
        return self._replace(missed=jnp.where(rows, 0, self.missed))
