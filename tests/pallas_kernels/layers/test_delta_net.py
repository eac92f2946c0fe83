"""A Gated DeltaNet layer in 16 bits, on both backends, against its definition in float64."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxspec.core.jax_utils.rows import gather
from jaxspec.ops.layers.delta_net import absorb, delta_net
from jaxspec.ops.layers.parts import Normalisation
from jaxspec.ops.layers.xla.delta_net import DeltaBacklog, DeltaNetInputs, DeltaNetWeights
from tests.models.random_weights import assert_rows_close, normal

TAPS = 4
# Node 1 is broken. The first three are pending when the others run.
PARENTS, PENDING, BROKEN, PATH = [-1, 0, 0, 2, 1, 3, -1, 5], 3, 1, [0, 2, 3, 5, 7]


class Case(NamedTuple):
    inputs: DeltaNetInputs
    weights: DeltaNetWeights

    @classmethod
    def of(cls, rows, nodes, heads, group, key_dim, value_dim):
        channels = 2 * key_dim + group * value_dim
        projected = normal(rows, nodes, heads, channels + group * (value_dim + 2))
        state = normal(rows, heads, group, key_dim, value_dim, scale=0.3, dtype=np.float32)
        arrays = projected, normal(rows, TAPS - 1, heads, channels), state
        rates = np.linspace(-4, 2, heads * group).astype(jnp.bfloat16)
        weights = normal(heads * channels, TAPS), rates, -rates[::-1] - 4
        return cls(
            DeltaNetInputs(*arrays, None, None),
            DeltaNetWeights(*weights, Normalisation(normal(value_dim)), "silu"),
        )

    def run(self, backend, nodes=slice(None), rows=slice(None), **changes):
        inputs = jax.tree.map(lambda x: x[rows], self.inputs)
        inputs = inputs._replace(projected=inputs.projected[:, nodes], **changes)
        return delta_net(inputs, self.weights, backend=backend)

    def channels_before(self, node):
        own = self.inputs.projected[:, :node, :, : self.inputs.earlier.shape[3]]
        return np.concatenate([self.inputs.earlier, own], axis=1)

    def reference(self, row=0):
        """A row's outputs, and its last state."""
        (projected, earlier, states, *_), weights = jax.tree.map(np.float64, self)
        heads, group, key_dim, value_dim = (state := states[row]).shape
        channels, outputs = np.float64(self.channels_before(None)[row]), []
        taps = weights.convolution.T.reshape(TAPS, heads, -1)
        rate, bias = (
            x.reshape(heads, group) for x in (np.exp(weights.log_rate), weights.step_bias)
        )
        for node, rest in enumerate(projected[row, :, :, earlier.shape[3] :]):
            mixed = (channels[node : node + TAPS] * taps).sum(axis=0)
            query, key, value = np.split(mixed * special.expit(mixed), [key_dim, 2 * key_dim], 1)
            query, key = (x / np.sqrt((x**2).sum(1, keepdims=True) + 1e-6) for x in (query, key))
            gate, strength, step = np.split(rest, [group * value_dim, group * (value_dim + 1)], 1)
            state = state * np.exp(-rate * np.logaddexp(0, step + bias))[..., None, None]
            error = value.reshape(heads, group, -1) - np.einsum("hk,hgkv->hgv", key, state)
            state = state + np.einsum("hk,hg,hgv->hgkv", key, special.expit(strength), error)
            output = np.einsum("hk,hgkv->hgv", query / key_dim**0.5, state)
            output *= weights.norm.weight / np.sqrt((output**2).mean(-1, keepdims=True) + 1e-6)
            outputs.append(output * (gate * special.expit(gate)).reshape(output.shape))
        return np.stack(outputs), state


def commit(case, writes, nodes, counts, backend):
    backlog = DeltaBacklog(gather(writes, np.tile(nodes, (len(counts), 1))), np.array(counts))
    return absorb(case.inputs.matrices, backlog, dtype=jnp.bfloat16, backend=backend)


def check_a_chain(case, backend, split):
    """Holds a chain to the reference, and then the ways to cut it at `split` to that chain."""
    rows, length = case.inputs.projected.shape[:2]
    (outputs, writes, _), (wanted, state) = case.run(backend), case.reference()
    assert_rows_close(outputs[0].reshape(length, -1), wanted.reshape(length, -1))
    counts = np.array([length, split, *[0] * (rows - 2)])
    after = commit(case, writes, range(length), counts, backend)
    np.testing.assert_allclose(after[0], state, atol=2e-5)
    np.testing.assert_array_equal(after[2:], case.inputs.matrices[2:])

    def assert_same(got, wanted):  # On the kernel, bit for bit.
        tolerance = (backend == "xla") * (2e-5 if got.dtype == np.float32 else 0.05)
        np.testing.assert_allclose(np.float32(got), np.float32(wanted), 0, tolerance)

    counted = case.run(backend, counts=counts)
    assert_same(counted.matrices[:, 0], after)
    assert_same(counted.outputs[:2, :split], outputs[:2, :split])
    assert np.isfinite(np.float32(counted.outputs)).all()

    backlog = DeltaBacklog(jax.tree.map(lambda x: x[1:2], writes), counts[1:2])
    changes = {"earlier": case.channels_before(split)[1:2, 1 - TAPS :], "backlog": backlog}
    mask = np.tri(length - split, dtype=bool)[None]
    rest = case.run(backend, slice(split, None), slice(1, 2), mask=mask, **changes)
    assert_same(rest.matrices[0, 0], after[1])
    assert_same(rest.outputs[0], outputs[1, split:])


def check_a_tree(case, backend):
    mask = np.eye(len(PARENTS), dtype=bool)
    for node, parent in enumerate(PARENTS):
        mask[node] |= mask[parent] & (parent >= 0)
    case.inputs.projected[:, BROKEN] = np.nan
    masks = np.tile(mask, (len(case.inputs.projected), 1, 1))
    early, pending, _ = case.run(backend, slice(PENDING), mask=masks[:, :PENDING, :PENDING])
    changes = {"earlier": case.channels_before(PENDING), "pending": pending}
    late, writes, _ = case.run(backend, slice(PENDING, None), mask=masks[:, PENDING:], **changes)
    outputs, writes = jax.tree.map(
        lambda *x: jnp.concatenate(x, 1), (early, pending), (late, writes)
    )
    outputs = np.asarray(outputs)
    np.testing.assert_array_equal(np.isnan(outputs[0]).any(axis=(1, 2, 3)), mask[:, BROKEN])

    chain = case._replace(inputs=case.inputs._replace(projected=case.inputs.projected[:, PATH]))
    wanted, state = chain.reference()
    assert_rows_close(outputs[0, PATH].reshape(len(PATH), -1), wanted.reshape(len(PATH), -1))
    after = commit(case, writes, PATH, [len(PATH)] * len(masks), backend)
    np.testing.assert_allclose(after[0], state, atol=2e-5)
    if backend == "pallas":
        np.testing.assert_array_equal(outputs[:, PATH], chain.run(backend)[0])


def test_a_chain_across_two_chunks(backend):
    check_a_chain(Case.of(3, 18, 1, 2, 40, 24), backend, split=15)


def test_a_tree_in_two_blocks_with_a_broken_node(backend):
    check_a_tree(Case.of(1, len(PARENTS), 2, 1, 8, 8), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_published_sizes_keep_their_bits(group):
    check_a_chain(Case.of(5, 300, 16, group, 128, 128), "pallas", split=299 if group % 2 else 77)
    check_a_tree(Case.of(1 + group % 2 * 8, len(PARENTS), 16, group, 128, 128), "pallas")


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_a_slow_decay_keeps_its_precision(backend):
    case = Case.of(1, 1, 1, 8, 8, 8)
    case.inputs.projected[..., -8:] = steps = np.array([-30, -12, -5, -1, 0, 0.5, 8, 90])
    zeros = np.zeros(8, jnp.bfloat16)
    weights = dataclasses.replace(case.weights, log_rate=zeros, step_bias=zeros)
    writes = case._replace(weights=weights).run(backend).writes
    np.testing.assert_allclose(writes.log_decays.ravel(), -np.logaddexp(0, steps), rtol=3e-6)
