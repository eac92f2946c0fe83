"""`check_model` catches each planted fault, and names it."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.testing import check_model

pytestmark = pytest.mark.quick

V = 11
TABLE = np.random.default_rng(0).normal(size=(V, V)).astype(np.float32)


def reference(tokens):
    return (TABLE[np.asarray(tokens)] * (1 + np.arange(tokens.shape[1]))[:, None]).cumsum(axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summing:
    """Logits are a sum over the tokens seen. The fault is traced, so all share one compilation."""

    faults: Any

    vocab_size, context_length, eos = V, None, ()

    def _unless(self, fault, right, wrong):
        return jnp.where(self.faults[[*FAULTS].index(fault)], wrong, right)

    def init_cache(self, batch_size, capacity):
        return jnp.zeros((batch_size, V)), jnp.zeros(batch_size, jnp.int32)

    def forward(self, cache, block, pending=None, *, layers=()):
        (total, lengths), (count, columns) = cache, block.mask.shape[1:]
        in_order = lengths[:, None] + jnp.arange(count)
        positions = self._unless("index as position", block.positions, in_order)
        positions = self._unless("first row's positions", positions, positions[:1])
        positions = self._unless("positions restart", positions, positions - lengths[:, None])
        positions = self._unless(
            "overflow shifts back", positions, positions - (positions[:, -1:] > 19)
        )
        own = self.embed(block.tokens) * (1 + positions[..., None])
        nodes = (
            own if pending is None else jnp.hstack([self._unless("no pending", pending, 0), own])
        )
        mask = self._unless("causal mask", block.mask, jnp.tri(count, columns, columns - count))
        mask = self._unless("no mask", mask, 1)
        total = self._unless("one node skips the cache", total, total * (count > 1))
        return js.ModelOutput(total[:, None] + (mask[..., None] * nodes[:, None]).sum(axis=2), own)

    def commit(self, cache, pending, nodes, count):
        order = jnp.arange(nodes.shape[1])
        nodes = self._unless("commits the first nodes", nodes, order)
        chosen = jnp.take_along_axis(pending, nodes[..., None], axis=1)
        return cache[0] + (chosen * (order < count[:, None])[..., None]).sum(1), cache[1] + count

    def embed(self, tokens):
        return jnp.asarray(TABLE)[tokens]

    def head(self, hidden):
        return self._unless("scaled logits", hidden, 1.01 * hidden)


FAULTS = {
    "no mask": "causality",
    "scaled logits": "full pass",
    "positions restart": "cache",
    "one node skips the cache": "single token",
    "first row's positions": "ragged rows",
    "causal mask": "tree mask",
    "index as position": "tree positions",
    "no pending": "pending nodes",
    "commits the first nodes": "compaction",
    "overflow shifts back": "capacity",
}
LATE_CHECKS = ["a long prompt", "a late tree", "late pending nodes", "a late token"]


def with_fault(fault=None, kind=Summing):
    return kind(np.array([fault == name for name in FAULTS]))


def test_a_right_model_passes_every_check():
    errors = check_model(with_fault(), reference)
    assert [*errors] == [*FAULTS.values(), *LATE_CHECKS]
    assert max(errors.values()) < 1e-5


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    with pytest.raises(AssertionError, match=f"Summing fails the check of {FAULTS[fault]}: at row"):
        check_model(with_fault(fault), reference)


def test_without_a_reference_the_models_own_full_pass_serves():
    with pytest.raises(AssertionError, match="check of tree positions"):
        check_model(with_fault("index as position"))


def test_a_nan_never_passes():
    with pytest.raises(AssertionError, match="off by inf"):
        check_model(with_fault(), lambda tokens: reference(tokens) * np.nan, tolerance=1e9)


@pytest.mark.parametrize(
    ("method", "spoil", "message"),
    [
        ("init_cache", lambda cache: (cache[0], jnp.int32(0)), "must have the batch, 3, as its"),
        ("forward", lambda output: output.hidden, "forward must return a ModelOutput"),
        ("forward", lambda out: replace(out, pending=out.pending.mT), r"pending must be \[B, N"),
        ("head", lambda logits: logits[..., 1:], r"V >= vocab_size \(11\)"),
        ("commit", lambda cache: (cache[0], 1.0 * cache[1]), "commit must keep the cache's form"),
    ],
)
def test_a_broken_structure_is_named(method, spoil, message):
    def spoiled(self, *arguments, **options):
        return spoil(getattr(Summing, method)(self, *arguments, **options))

    broken = jax.tree_util.register_dataclass(type("Broken", (Summing,), {method: spoiled}))
    with pytest.raises(AssertionError, match=message):
        check_model(with_fault(kind=broken))


def test_what_is_no_model_is_named():
    with pytest.raises(AssertionError, match="lacks vocab_size"):
        check_model(reference)
    with pytest.raises(AssertionError, match="must be a pytree"):
        check_model(with_fault(kind=type("Unregistered", (Summing,), {})))


def test_bitwise_allows_no_rounding_and_names_the_first_sum_that_xla_orders():
    def rounded_otherwise(tokens):
        return reference(tokens) * (1 + 1e-6)

    check_model(with_fault(), rounded_otherwise)
    with pytest.raises(AssertionError, match=r"full pass.* 0 is allowed.*XLA orders.*Summing"):
        check_model(with_fault(), rounded_otherwise, bitwise=True)
    with pytest.raises(ValueError, match="tolerance must be None with bitwise=True"):
        check_model(with_fault(), tolerance=0.1, bitwise=True)


def test_bitwise_also_compares_passes_of_other_sizes():
    def lookup(off_at, tokens):
        return jnp.asarray(TABLE)[tokens] * jnp.where(len(tokens) == off_at, 1 + 1e-6, 1)

    assert set(check_model(js.FunctionModel(lookup, V, 0), bitwise=True, length=20).values()) == {0}
    with pytest.raises(AssertionError, match="check of a larger batch"):
        check_model(js.FunctionModel(lookup, V, 35), bitwise=True, length=20)


def within(window, table, tokens):
    """The sum over the last `window` tokens."""
    sums = table[tokens].cumsum(axis=1)
    return sums - jnp.pad(sums, ((0, 0), (window, 0), (0, 0)))[:, : tokens.shape[1]]


def windowed_step(weights, tokens, cache, cursor):
    """`within`, with a cache. A `ring` wraps its writes, which `CursorModel` does not allow."""
    table, window, ring = weights
    positions, slots = cursor + jnp.arange(tokens.shape[1]), jnp.arange(cache.shape[1])
    ages = positions[:, None] - jnp.concatenate([slots, positions])
    held = jnp.where(ring, cache[:, slots % window], cache) * (slots < cursor)[:, None]
    logits = ((ages >= 0) & (ages < window)) @ jnp.hstack([held, table[tokens]])[0]
    written = jnp.where(ring, positions % window, positions)
    return logits[None], cache.at[:, written].set(table[tokens])


def make_cache(capacity):
    return jnp.zeros((1, capacity, V))


def windowed(window, ring=False, **options):
    return js.CursorModel(windowed_step, V, (TABLE, window, ring), make_cache=make_cache, **options)


def with_window(window):
    return lambda tokens: within(window, TABLE, np.asarray(tokens))


class TestLength:
    @pytest.mark.parametrize("window", [32, 1024])
    def test_a_right_window_passes(self, window):
        assert max(check_model(windowed(window), with_window(window)).values()) < 1e-4

    @pytest.mark.parametrize("window", [32, 1024])
    @pytest.mark.parametrize("has_reference", [True, False])
    def test_a_wrapped_ring_buffer_fails_past_its_window(self, window, has_reference):
        model, original = windowed(window, ring=True), with_window(window)
        check_model(model, original, length=20)
        with pytest.raises(AssertionError, match=r"a long prompt.*not into a ring") as failure:
            check_model(model, original if has_reference else None)
        assert int(re.search(r"position (\d+)", str(failure.value))[1]) >= window

    @pytest.mark.parametrize("window", [32, 1024])
    def test_a_forgotten_window_fails(self, window):
        with pytest.raises(AssertionError, match="a long prompt"):
            check_model(windowed(10**6), with_window(window))

    def test_a_ring_that_only_single_tokens_are_written_to_fails(self):
        def step(table, tokens, cache, cursor):
            logits, written = windowed_step((table, 32, False), tokens, cache, cursor)
            if tokens.shape[1] == 1:
                written = cache.at[:, cursor % 32].set(table[tokens[:, 0]])
            return logits, written

        with pytest.raises(AssertionError, match="a late token"):
            check_model(js.CursorModel(step, V, TABLE, make_cache=make_cache), length=64)

    def test_a_window_past_the_default_needs_a_length(self):
        check_model(windowed(10**6), with_window(1300))
        with pytest.raises(AssertionError, match="a long prompt"):
            check_model(windowed(10**6), with_window(1300), length=1400)

    def test_the_context_bounds_the_length(self):
        widths = set()

        def original(tokens):
            widths.add(tokens.shape[1])
            return with_window(8)(tokens)

        check_model(windowed(8, context_length=21), original)
        assert widths == {20, 21}
        with pytest.raises(ValueError, match="length must be from 20 to 21; got 22"):
            check_model(windowed(8, context_length=21), length=22)

    def test_a_context_that_the_model_does_not_state_is_suggested(self):
        def learned_positions(tokens):
            return with_window(8)(tokens) + np.zeros((64, V))[: tokens.shape[1]]

        with pytest.raises((TypeError, ValueError), match="give it a context_length"):
            check_model(windowed(8), learned_positions)
