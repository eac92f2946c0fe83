"""How many tokens a round drafts: a controller that the loops ask, constant by default."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import PyTree
from jaxspec.decoding.prefill import prefill_drafter
from jaxspec.drafters.adaptive import Adaptive, AdaptiveState, at_length, fastest

_CATCH_UP_CHUNK = 32
# A plain round tells `Adaptive` little, and choosing anew after each would slow a small model.
_PLAIN_ROUNDS_PER_CHOICE = 8
_ASSUMED_COST_OF_A_DRAFT = 0.1
"""As a share of a plain round, where no costs were given or measured."""


class Length(NamedTuple):
    """One draft length that a controller may choose.

    Attributes:
        drafter: What proposes and updates in a round of this length.
        rounds_per_choice: How many such rounds a loop runs before it chooses again.
    """

    drafter: PyTree
    rounds_per_choice: int = 1


@dataclass(frozen=True)
class LengthController:
    """Chooses the draft length of the next round, for the whole batch.

    This one keeps it constant: every round runs the drafter as it was given.
    """

    drafter: Drafter | None

    default_verifier = "auto"
    """What `verifier="auto"` means."""

    @property
    def names(self) -> tuple[str, ...]:
        """The name of the drafter's class, if there is a drafter."""
        return () if self.drafter is None else (type(self.drafter).__name__,)

    @property
    def lengths(self) -> list[Length]:
        """The candidates, shortest first. All run on one drafter state."""
        return [Length(self.drafter)]

    @property
    def needs_costs(self) -> bool:
        """Whether it would choose better if each length were timed."""
        return False

    def with_costs(self, costs: np.ndarray) -> Drafter | None:
        """The drafter, told a round's time at each of `lengths`."""
        return self.drafter

    def cost(self, choice: Array | None) -> ArrayLike:
        """A round's time at a length that `choose` gave, as a multiple of a plain round's."""
        return 1 if self.drafter is None else _assumed_cost(self.drafter.max_depth)

    def choose(
        self, state: PyTree, output: Sequences, rows: Bool[Array, " B"], refilled: ArrayLike
    ) -> Int[Array, ""] | None:
        """An index into `lengths`, or None if there is nothing to choose.

        Args:
            state: The drafter's state.
            output: The sequences so far.
            rows: The rows that are to run.
            refilled: Whether a row that finishes is replaced by another.
        """
        return None

    def prepare(
        self, state: PyTree, model: Model, output: Sequences, rows: Bool[Array, " B"], choice: Array
    ) -> PyTree:
        """The drafter's state, ready for rounds of the chosen length."""
        return state


@dataclass(frozen=True)
class _AdaptiveLength(LengthController):
    """Every round runs the length of an `Adaptive` drafter that should be fastest."""

    drafter: Adaptive
    default_verifier = "match"  # Under it, the text does not depend on the lengths.

    @property
    def names(self) -> tuple[str, ...]:
        return (f"{type(self.drafter).__name__}({type(self.drafter.drafter).__name__})",)

    @property
    def lengths(self) -> list[Length]:
        return [
            Length(at_length(self.drafter, length), 1 if length else _PLAIN_ROUNDS_PER_CHOICE)
            for length in self.drafter.lengths
        ]

    @property
    def needs_costs(self) -> bool:
        return self.drafter.costs is None

    def with_costs(self, costs: np.ndarray) -> Adaptive:
        return replace(self.drafter, costs=costs)

    def cost(self, choice: Array | None) -> ArrayLike:
        shortest = _assumed_cost(self.drafter.lengths[0])
        return shortest * jnp.maximum(self._costs[choice] / self._costs[0], 1)

    @property
    def _costs(self) -> Array:
        lengths, costs = self.drafter.lengths, self.drafter.costs
        return jnp.asarray([*map(_assumed_cost, lengths)] if costs is None else costs, jnp.float32)

    def choose(
        self, state: AdaptiveState, output: Sequences, rows: Bool[Array, " B"], refilled: ArrayLike
    ) -> Int[Array, ""]:
        """It reads only earlier rounds, so no draft decides whether it is itself verified."""
        rows &= output.running
        yields = state.acceptance.yields(rows, self.drafter.lengths)
        remaining = jnp.where(rows, output.max_new_tokens - output.lengths, 0)
        return fastest(yields, self._costs, remaining, jnp.asarray(refilled))

    def prepare(
        self,
        state: AdaptiveState,
        model: Model,
        output: Sequences,
        rows: Bool[Array, " B"],
        choice: Array,
    ) -> AdaptiveState:
        """If the chosen length drafts, the drafter reads the tokens that it missed at length 0."""
        if (backlog := state.backlog) is None:
            return state
        rows &= output.running & (jnp.array(self.drafter.lengths)[choice] > 0)
        end = output.total_lengths - 1
        inner = prefill_drafter(
            state.inner,
            self.drafter.drafter,
            model,
            output,
            (end - jnp.where(rows, backlog.missed, 0), end),
            min(_CATCH_UP_CHUNK, output.tokens.shape[1]) or 1,
            lambda block: backlog.output_at(block.positions, end),
        )
        return state._replace(inner=inner, backlog=backlog.cleared(rows))


def _assumed_cost(length: int) -> float:
    return 1 + _ASSUMED_COST_OF_A_DRAFT * length


def length_controller(drafter: Drafter | None) -> LengthController:
    """The controller that the argument `drafter` asks for."""
    return _AdaptiveLength(drafter) if isinstance(drafter, Adaptive) else LengthController(drafter)
