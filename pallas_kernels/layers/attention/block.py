"""One block of the attention kernel: its queries, and its pipeline of tiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import simt
from pallas_kernels.floats import LOG2_E
from pallas_kernels.launch import divide
from pallas_kernels.layers.attention import int8
from pallas_kernels.layers.attention.heads import HeadShape
from pallas_kernels.layers.attention.softmax import Softmax
from pallas_kernels.layers.attention.tiles import Sources
from pallas_kernels.layers.attention.walk import TILE, Step, Walk
from pallas_kernels.layers.matrix.panels import (
    LINE,
    Panel,
    Warpgroups,
    await_batches,
    end_batch,
    ring_slot,
)
from pallas_kernels.layers.matrix.products import accumulate, add_product, add_weighted, for_rows
from pallas_kernels.layers.matrix.rounding import along, sigmoid
from pallas_kernels.layers.matrix.rows import Columns
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import PRODUCT_ROWS


class Scoring(NamedTuple):
    scale: float
    logit_cap: float | None
    window: int | None

    @property
    def unit(self) -> float:
        """The logit that a score of 1 stands for."""
        return self.logit_cap or self.scale

    @property
    def rate(self) -> float:
        return self.unit * LOG2_E

    def of(self, products: Array) -> Array:
        if self.logit_cap is None:
            return products
        return 2 * sigmoid(products * (2 * self.scale / self.logit_cap)) - 1  # That is, tanh.


class Queries(NamedTuple):
    """A warpgroup's queries, one to each row of its matrices."""

    ref: Ref
    height: int  # Of the panel that holds them all, for all warpgroups.
    locate: Callable[[Array], Array]  # A matrix row's place in `ref` and in the output, or -1.
    stop: Array  # The position after each one's own.
    path: Array
    sink_scores: Callable[[Array], Array] | None  # Of some matrix rows.

    @classmethod
    def of(
        cls,
        ref: Ref,
        shape: HeadShape,
        head: Array,
        height: int,
        sink_scores: Ref | None,
        node_at: Callable[[Array], Array],
        stop_and_path: Callable[[Array], tuple[Array, Array]],
        period: int = PRODUCT_ROWS,
    ) -> "Queries":
        """One group's queries of several nodes, which the two functions know by their places.

        Args:
            node_at: Gives `shape.nodes` or more for a place that has no node.
            period: After so many rows of a matrix, the queries repeat.
        """

        def locate(index: Array) -> Array:
            place, member = divide(index, shape.group)
            node = node_at(place)
            rows = (node * shape.heads + head) * shape.group + member
            return jnp.where(node < shape.nodes, rows, simt.full(rows.shape, -1, jnp.int32))

        def sinks(index: Array) -> Array:
            return simt.gather(sink_scores, head * shape.group + divide(index, shape.group)[1])

        place, _ = divide(simt.iota(PRODUCT_ROWS) & period - 1, shape.group)
        return cls(
            ref, height, locate, *stop_and_path(place), None if sink_scores is None else sinks
        )

    @property
    def rows(self) -> Array:
        return self.locate(simt.iota(PRODUCT_ROWS))

    @property
    def columns(self) -> Columns:
        size = self.ref.shape[1]
        return Columns(0, size, size + -size % LINE)

    def sinks(self, index: Array, width: int) -> Softmax:
        """The softmax of some matrix rows before the first key: empty, or with the sink logits."""
        empty = Softmax.empty(width, len(index))
        if self.sink_scores is None:
            return empty
        return empty._replace(peak=self.sink_scores(index), total=empty.total + 1)


class Progress(NamedTuple):
    done: Array
    step: Step
    next_to_fetch: Step
    softmax: Softmax


class Task(NamedTuple):
    """What one block, or one cluster, is to compute."""

    queries: Queries
    outputs: Ref  # For a part, `LaneSums`.
    walk: Walk
    stops: tuple[Array, Array]  # The least and the greatest `stop` of all the block's queries.
    sources: Callable[[Array], Sources]  # Of a path.
    prepare: Callable[[], None] | None  # Writes the queries, and the nodes' keys and values.
    lanes: tuple[Array, Array] | None = None  # The range that it covers, if it is only a part.

    def masked(self, scores: Array, step: Step, window: int | None) -> Array:
        """With `-inf` for the keys of a step that a query does not see."""
        position, queries = step.tile * TILE, self.queries
        is_common = (step.tile < self.walk.tail) | (self.walk.paths == 1)
        all_see = is_common & (position + TILE <= self.stops[0])
        if window:
            all_see &= position >= self.stops[1] - window

        def mask() -> Array:
            takes_part = is_common | (queries.path == step.path)
            stop = jnp.where(takes_part, queries.stop - position, 0 * queries.stop)
            behind = along(stop, scores) - simt.iota(scores.shape, 1)
            seen = (behind > 0) & (behind <= window) if window else behind > 0
            return jnp.where(seen, scores, -jnp.inf)

        return lax.cond(~all_see, mask, lambda: scores)


class AttentionBlock(NamedTuple):
    task: Task
    scoring: Scoring
    team: Warpgroups
    shared: Ref
    stages: int
    values: Columns  # Those of a head's values, and of the output, that this block takes.

    @property
    def takes_turns(self) -> bool:
        """Whether its two warpgroups are out of step, so that one multiplies while one weighs.

        The second then waits for a tile as soon as it has the scores of the tile before.
        """
        return self.team.size > 1 and self.stages > 3

    @property
    def lead(self) -> int:
        """How many tiles it fetches ahead. To take turns, it holds the one before as well."""
        return self.stages - 1 - self.takes_turns

    @property
    def width(self) -> int:
        """Of the queries and the keys."""
        return self.task.queries.columns.least

    def start(self, walk: Walk, first: Step, steps: Array, prepares: Array | bool = True) -> Step:
        """Fetches the queries and the first of `steps` tiles. Returns the step to fetch next."""

        def fetch(index: Array, step: Step) -> Step:
            self._fetch(index, step, steps)
            return walk.after(step)

        early, ahead = 0, first
        if (prepare := self.task.prepare) is not None:  # Meanwhile the cache is on its way.
            early = jnp.minimum(walk.steps_before_nodes(first), self.lead)
            ahead = lax.fori_loop(0, early, fetch, first)
            pl.when(prepares)(prepare)
            simt.sync()
        panel, team = self._query_panel, self.team
        rows = self.task.queries.locate(panel.rows(team) - team.rank * PRODUCT_ROWS)
        panel.fetch(team, [self.task.queries.ref], rows)
        ahead = lax.fori_loop(early, self.lead, fetch, ahead)
        if prepare is not None:  # The queries may then have missed the first tile's batch.
            end_batch()
            await_batches(team, but=0)
        pl.when(self.takes_turns and team.rank == 1)(lambda: self._await(jnp.int32(0), first))
        return ahead

    def add_lane(self, walk: Walk, start: Progress, count: Array, steps: Array) -> Progress:
        """Attends to the next `count` tiles, of the block's `steps` in all."""

        def add_tile(index: Array, progress: Progress) -> Progress:
            _, step, ahead, softmax = progress
            (keys, values), height = self._panels(index), self.task.queries.height

            def add_strips(sums: Ref) -> None:
                for strip in range(self.width // LINE):
                    top = self.team.rank * PRODUCT_ROWS
                    part = self._query_panel.strip(strip, PRODUCT_ROWS, top)
                    add_product(sums, part, keys.strip(strip), transposed=True)

            def multiply(sums: Ref) -> None:
                for_rows(height, sums, lambda: add_strips(sums))
                if self.stages > 1:
                    self._fetch(index + self.lead, ahead, steps)

            pl.when(not self.takes_turns or self.team.rank == 0)(lambda: self._await(index, step))
            products, following = accumulate(multiply, TILE), walk.after(step)
            is_early = self.takes_turns and (self.team.rank == 1) & (index + 1 < steps)
            pl.when(is_early)(lambda: self._await(index + 1, following))
            scores = self.task.masked(self.scoring.of(products), step, self.scoring.window)
            softmax = softmax.add(
                scores,
                lambda sums, weights: add_weighted(sums, weights, values, height),
                self.scoring.rate,
            )
            return Progress(index + 1, following, walk.after(ahead), softmax)

        return lax.fori_loop(start.done, start.done + count, add_tile, start)

    @property
    def _query_panel(self) -> Panel:
        """The queries lie first, so that a product of 64 rows may read on into the stages."""
        return Panel(self.shared, 0, self.task.queries.height, self.width)

    def _panels(self, index: Array) -> list[Panel]:
        """A stage's keys and values."""
        widths, slot = self.width + self.values.least, ring_slot(index, self.stages)
        first = self.task.queries.height * self.width // LINE + slot * (TILE * widths // LINE)
        lefts = (0, self.values.start) if self.values.least < self.width else (None, None)
        after_keys = first + TILE * self.width // LINE
        return [
            Panel(self.shared, first, TILE, self.width, lefts[0]),
            Panel(self.shared, after_keys, TILE, self.values.least, lefts[1]),
        ]

    def _fetch(self, index: Array, step: Step, steps: Array) -> None:
        sources = self.task.sources(step.path)
        pl.when(index < steps)(lambda: sources.fetch(self._panels(index), self.team, step.tile))
        end_batch()

    def _await(self, index: Array, step: Step) -> None:
        """Waits until a step's keys and values are ready for the tensor cores."""
        sources, later = self.task.sources(step.path), max(self.lead - 1, 0)
        if self.stages == 1:  # There was no room to fetch them ahead.
            simt.sync()
            self._fetch(index, step, index + 1)
        if sources.scales:
            rows = sources.rows_in_int8(step.tile)
            pl.when(rows > 0)(lambda: int8.widen(self._panels(index), self.team, rows, but=later))
        await_batches(self.team, but=later)
