"""A drafter and a verifier that do rejection sampling, with faults to switch on.

They use public names only. The switches are traced, so all faults share one compilation.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from tests.tables import StatelessDrafter

LENGTH = 2
# Each fault, and the first check that it should fail.
FAULTS = {
    "noise shared between draft and redraw": "(sampling|filters)",  # Slight without filters.
    "the wrong draft distribution": "sampling",
    "a redraw after a mismatch by id": "sampling",
    "stale penalty counts": "greedy with penalties",
    "stale penalty counts in the drafter's draws": "penalties",
    "drafts drawn without the filters": "filters",
    "a path that ignores the drafts": "greedy",
    "the first row's parameters for all": "sampling",
    "rows flagged for no reason": "greedy",
}


def with_fault(fault=None):
    """The arguments `drafter` and `verifier`."""
    switches = {name: np.bool_(name == fault) for name in [*FAULTS, "no draft is used"]}

    def bigrams(target):
        return Bigrams(target.head(target.embed(jnp.arange(target.vocab_size))), switches)

    return bigrams, Rule(switches)


def race(keys, probs):
    """A draw whose noise is known to be the key's alone, whatever the backend."""
    return jax.vmap(jax.random.categorical)(keys, jnp.log(probs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bigrams(StatelessDrafter):
    logits: Any
    on: Any

    max_depth = LENGTH

    def propose(self, state, context):
        def penalty(counts):
            zeros = jnp.zeros_like(self.logits[context.root])
            return context.processors.apply(counts, zeros, context.params)[0]

        def unless(fault, right, wrong):
            return jax.tree.map(lambda a, b: jnp.where(self.on[fault], b, a), right, wrong)

        tokens, counts, stated, staleness = [context.root], context.processor_state, [], []
        at_root, params = penalty(counts), context.params
        params = unless("drafts drawn without the filters", params, params.without_filters())
        for node in range(1, LENGTH + 1):
            logits = self.logits[tokens[-1]] + penalty(counts)
            staleness.append(at_root - penalty(counts))
            stated.append(unless("the wrong draft distribution", logits, 1.25 * logits))
            stale = logits + staleness[-1]
            logits = unless("stale penalty counts in the drafter's draws", logits, stale)
            tokens.append(race(context.address(node, node)[0], js.probs(logits, params)))
            counts = context.processors.advance(counts, tokens[-1])
        staleness.append(at_root - penalty(counts))
        drafts, logits, scratch = (jnp.stack(x, axis=1) for x in (tokens[1:], stated, staleness))
        return js.DraftTree.chain(context.root, drafts, logits=logits, scratch=scratch)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    on: Any

    def __call__(self, key, tree, logits, params, *, position):
        rows, nodes = jnp.arange(len(logits)), jnp.arange(LENGTH + 1)
        drafts = jnp.roll(tree.tokens, -1, axis=1)
        source = jnp.where(self.on["the first row's parameters for all"], 0, rows)
        params = jax.tree.map(lambda leaf: leaf[source], params)
        p = js.probs(logits + self.on["stale penalty counts"] * tree.scratch, params)
        q = js.probs(tree.logits, jax.tree.map(lambda leaf: leaf[:, 0], params))
        q = jnp.pad(q, ((0, 0), (0, 1), (0, 0))) * ~self.on["no draft is used"]

        keys = js.draw_keys(key, position, js.Role.ACCEPT, nodes[None])
        chance = (p / q)[rows[:, None], nodes, drafts]
        passes = jax.vmap(jax.vmap(jax.random.uniform))(keys) < chance
        by_id = jax.vmap(race)(keys, p) == drafts
        passes = jnp.where(self.on["a redraw after a mismatch by id"], by_id, passes)
        last = jnp.cumprod(passes[:, :-1] & ~self.on["no draft is used"], axis=1).sum(axis=1)

        shared = self.on["noise shared between draft and redraw"]
        own_keys = js.draw_keys(key, position, js.Role.RESIDUAL, last)
        keys = jnp.where(shared, js.draw_keys(key, position, js.Role.DRAFT, last + 1), own_keys)
        drawn = race(keys, jnp.maximum(p - q, 0)[rows, last] + 1e-30 * p[rows, last])
        tokens = jnp.where(nodes == last[:, None], drawn[:, None], drafts)
        emitted = nodes <= last[:, None]
        path = jnp.where(emitted, nodes * ~self.on["a path that ignores the drafts"], -1)
        ok = (position < 3) | ~self.on["rows flagged for no reason"]
        return js.Verdict(jnp.where(emitted, tokens, -1), last, ok, path)
