"""The kernel that walks a tree of sampled drafts, and draws the token that ends the walk.

However many siblings were rejected, what they leave of the target is `max(p - c * q, 0)` without
their own tokens, for one number `c`. So a rejection costs one pass, and nothing is stored.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import simt
from pallas_kernels.launch import Place, cluster_size, launch
from pallas_kernels.logits.noise import SeedRefs, node_key, uniform
from pallas_kernels.logits.residual import Distribution, Residual, Side, left_over
from pallas_kernels.logits.sweep import sum_chunks
from pallas_kernels.simt import Ref


class TreeRefs(NamedTuple):
    """Each node's token and parent, `[rows, N]`. A node not to be tested has the parent -1."""

    tokens: Ref
    parents: Ref


class _Walk(NamedTuple):
    node: Array
    child: Array  # The next child to test.
    rejections: Array  # How many of the node's children have failed.
    multiple: Array  # The `c` of the residual `max(p - c * q, 0)`.
    p_left: Array
    q_left: Array
    ok: Array


def walk_tree(
    target: Side, draft: Side, tree: TreeRefs, seeds: SeedRefs, *, tags: tuple[int, int]
) -> list[Array]:
    """Each row's last node, the token after it, and whether the row is valid."""
    rows, size = tree.tokens.shape
    drafted = draft.logits.shape[1]  # Later nodes have no distribution.

    def body(
        place: Place, inputs: tuple[Side, Side, TreeRefs, SeedRefs], outputs: list[Ref]
    ) -> None:
        target, draft, tree, seeds = inputs
        nodes, address = simt.iota(simt.padded(size)), seeds.address(place)
        tokens, parents = (simt.gather(ref.at[place.row], nodes, nodes < size, -1) for ref in tree)
        uniforms = uniform(node_key(address, tags[0], nodes))
        p, _ = target.score(place, jnp.maximum(parents, 0), tokens)
        q, draft_ok = draft.score(place, jnp.maximum(parents, 0), tokens)
        valid = (draft_ok | (parents >= drafted)) & (tokens >= 0) & (tokens < target.size)

        def next_child(node: Array, after: Array) -> Array:
            return jnp.min(jnp.where((parents == node) & (nodes > after), nodes, size))

        def arrive(node: Array) -> _Walk:
            ok, one = target.at(place, node).normaliser.kept.mass > 0, jnp.float32(1)
            return _Walk(node, next_child(node, node), jnp.int32(0), 0 * one, one, one, ok)

        def run(rejected: Ref) -> list[Array]:
            def residual(walk: _Walk) -> Residual:
                def spared(ids: Array) -> Array:
                    def strike(index: Array, spared: Array) -> Array:
                        return spared * (1 - simt.equal(ids, rejected[index]))

                    ones = simt.full(ids.shape, 1, jnp.float32)
                    return lax.fori_loop(0, walk.rejections, strike, ones)

                sides = target.at(place, walk.node), draft.at(place, walk.node, walk.multiple)
                return Residual(*sides, spared)

            def reject(walk: _Walk, token: Array, sampled: Array) -> _Walk:
                simt.scatter(rejected, walk.rejections, token)
                simt.sync()
                walk = walk._replace(
                    child=next_child(walk.node, walk.child),
                    rejections=walk.rejections + 1,
                    multiple=walk.multiple + jnp.where(sampled, walk.p_left / walk.q_left, 0.0),
                )

                def weigh() -> tuple[Array, Array]:
                    return _what_is_left(place, residual(walk), draft.at(place, walk.node))

                left = simt.cond(walk.child < size, weigh, lambda: (walk.p_left, walk.q_left))
                return walk._replace(p_left=left[0], q_left=left[1])

            def test(walk: _Walk) -> _Walk:
                token, draw, its_p, its_q = (
                    simt.pick(x, walk.child) for x in (tokens, uniforms, p, q)
                )
                earlier = (parents == walk.node) & (nodes < walk.child) & (tokens == token)
                fresh = jnp.max(jnp.where(earlier, 1, 0)) == 0
                ok = simt.pick(valid.astype(jnp.int32), walk.child) == 1
                # A token that `q` has no mass for, such as a repeat, counts as chosen outright.
                sampled = fresh & (its_q > 0)
                offered = jnp.where(sampled, its_q / walk.q_left, 1.0)
                wanted = left_over(its_p, walk.multiple * its_q) / walk.p_left
                passes = ok & fresh & (draw * offered < wanted)
                after = simt.cond(~passes, lambda: reject(walk, token, sampled), lambda: walk)
                return simt.cond(passes, lambda: arrive(walk.child), lambda: after._replace(ok=ok))

            walk = lax.while_loop(lambda w: w.ok & (w.child < size), test, arrive(jnp.int32(0)))
            rest = residual(walk)
            last = rest.draw(rest.masses(place), node_key(address, tags[1], walk.node))
            return [walk.node, jnp.where(walk.ok, last, 0), walk.ok]

        place.write(outputs, simt.with_shared(run, plgpu.SMEM(nodes.shape, jnp.int32)))

    outputs = [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.int32, bool)]
    inputs, blocks = (target, draft, tree, seeds), cluster_size(rows, target.size)
    return launch(body, inputs, outputs, name="siblings", rows=rows, blocks=blocks)


def _what_is_left(place: Place, residual: Residual, q: Distribution) -> tuple[Array, Array]:
    """The masses of the residual, and of `q` without the rejected tokens.

    Subtracting those from 1 would leave little but rounding where `q` is nearly sure.
    """

    def terms(chunks: Array, tile: Array) -> list[Array]:
        ids = simt.token_ids(chunks)
        return [q.normaliser.of(tile, ids) * residual.spared(ids)]

    (q_left,) = sum_chunks(place, [q.logits], q.chunks(), terms)
    return jnp.sum(residual.masses(place)), jnp.sum(q_left)
