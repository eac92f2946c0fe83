"""The kernel that tests a chain of drafts and draws the token that ends it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.noise import Key, SeedRefs, node_key, uniform
from pallas_kernels.logits.residual import Residual, Side
from pallas_kernels.simt import Ref


class ChainRefs(NamedTuple):
    """A chain of drafts for each row.

    Attributes:
        tokens: `[rows, K]` ids.
        count: How many are in use.
        threshold: If given, stands in for the uniform draw.
        passed: If given, how many drafts are known to pass. Their nodes need no cutoffs.
    """

    tokens: Ref
    count: Ref
    threshold: Ref = None
    passed: Ref = None

    def uniforms(self, place: Place, address: tuple[Key, Array], tag: int, nodes: Array) -> Array:
        """The acceptance draws at `nodes`. A draft passes if `draw * q < p`."""
        if self.threshold is None:
            return uniform(node_key(address, tag, nodes))
        return place.read(self.threshold)


class Verdicts(NamedTuple):
    tokens: Ref
    path: Ref
    num_accepted: Ref
    ok: Ref


def verify(
    target: Side,
    draft: Side,
    chain: ChainRefs,
    seeds: SeedRefs,
    *,
    tags: tuple[int, int],
    as_block: bool,
) -> Verdicts:
    """Verifies each row's chain. `tags` name the acceptance and residual draws at node 0."""
    rows, length = chain.tokens.shape

    def body(
        place: Place, inputs: tuple[Side, Side, ChainRefs, SeedRefs], outputs: Verdicts
    ) -> None:
        target, draft, chain, seeds = inputs
        slots, count = simt.iota(simt.padded(length + 1)), place.read(chain.count)
        tokens = simt.gather(chain.tokens.at[place.row], slots, slots < length, -1)
        address = seeds.address(place)
        uniforms = chain.uniforms(place, address, tags[0], slots)

        p, target_ok = target.score(place, slots, tokens)
        q, draft_ok = draft.score(place, slots, tokens)
        draft_ok &= (tokens >= 0) & (tokens < target.size) & (uniforms >= 0) & (uniforms <= 1)
        valid = target_ok & (draft_ok | (slots >= count)) & (count >= 0) & (count <= length)
        goes_on = valid & (slots < count)
        if not as_block:
            goes_on &= uniforms * q < p
        if chain.passed is not None:
            goes_on |= slots < place.read(chain.passed)
        # One minimum finds both where the row stops and whether that node is valid.
        stop = jnp.min(jnp.where(~goes_on, 2 * slots + jnp.where(valid, 1, 0), 2 * length + 1))
        end, ok = stop >> 1, (stop & 1) == 1

        def residual(node: Array, weight: Array | float) -> Residual:
            rejected = node < (end if as_block else count)
            factor = jnp.where(rejected, 1.0, 0.0)
            return Residual(target.at(place, node, weight), draft.at(place, node, factor))

        if as_block:
            node, weight, masses = _last_to_pass(
                place, residual, _weights(p, q, end), uniforms, end
            )
            rest, ok = residual(node, weight), ok | (node < end)
        else:
            node, rest = end, residual(end, 1.0)
            masses = rest.masses(place)
        last = rest.draw(masses, node_key(address, tags[1], node))

        emitted = jnp.where(slots < node, tokens, jnp.where(ok, last, 0))
        for ref, values in zip(outputs[:2], (emitted, slots), strict=True):
            values = jnp.where(slots <= node, values, -1)
            simt.scatter(ref.at[place.row], slots, values, (slots <= length) & (place.rank == 0))
        place.write(outputs[2:], [node, ok])

    slots = jax.ShapeDtypeStruct((rows, length + 1), jnp.int32)
    outputs = Verdicts(slots, slots, *(jax.ShapeDtypeStruct((rows,), d) for d in (jnp.int32, bool)))
    inputs, blocks = (target, draft, chain, seeds), cluster_size(rows, target.size)
    return launch(body, inputs, outputs, name="verify", rows=rows, blocks=blocks)


def _weights(p: Array, q: Array, end: Array) -> Array:
    """The chance that the drafts up to each node are kept: a running `p / q`, capped at 1."""
    slots, ratios = simt.iota(p.size), jnp.where(p > 0, jnp.where(p == q, 1.0, p / q), 0.0)

    def extend(node: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weight, weights = state
        weight = jnp.where(weight > 0, jnp.minimum(weight * simt.pick(ratios, node), 1.0), 0.0)
        return weight, jnp.where(slots == node + 1, weight, weights)

    return lax.fori_loop(0, end, extend, (jnp.float32(1), jnp.where(slots == 0, 1.0, 0.0)))[1]


def _last_to_pass(
    place: Place,
    residual: Callable[[Array, Array], Residual],
    weights: Array,
    uniforms: Array,
    end: Array,
) -> tuple[Array, Array, Array]:
    """Block verification's node, its weight, and its residual's masses.

    A node's chance is at most its weight, so most nodes fail without being read. The root passes.
    """
    slots = simt.iota(weights.size)

    def test(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        node = jnp.max(jnp.where((uniforms < weights) & (slots < state[0]), slots, 0))
        weight = simt.pick(weights, node)
        masses = residual(node, weight).masses(place)
        surplus = jnp.sum(masses)
        passes = simt.pick(uniforms, node) * (surplus + 1 - weight) < surplus
        return node, weight, masses, passes | (node == end) | (weight == 1)

    blank = simt.full(residual(end, jnp.float32(1)).p.chunks().shape, 0, jnp.float32)
    start = end + 1, jnp.float32(0), blank, jnp.bool_(False)
    return lax.while_loop(lambda state: ~state[3], test, start)[:3]
