"""Attention to pages in XLA, which reads them a chunk at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.caches.window import Window
from jaxspec.ops.layers.xla import attention as xla
from tests.pallas_kernels.layers.attention_cases import (
    assert_close,
    attend,
    in_pages,
    in_ring,
    make_case,
    reference,
)

RAGGED = [250, 0, 0, 40, 5, 0, 0, 130]


@pytest.fixture
def chunks_of_32(monkeypatch):
    """A test that takes it needs shapes of its own, or JAX would reuse another's trace."""
    for name in ("_CPU_CHUNK", "_ACCELERATOR_CHUNK"):
        monkeypatch.setattr(xla, name, 32)


def test_it_never_gathers_the_table():
    case = make_case([0, 129, 300], 2**15, nodes=2)
    paged = in_pages(case, 64)
    call = jax.jit(functools.partial(js.tree_attention, backend="xla")).lower(**paged).compile()
    assert_close(call(**paged)[0], reference(case))
    assert call.memory_analysis().temp_size_in_bytes < paged["cache"].keys.nbytes / 2


def test_a_long_row_uses_the_room_that_short_ones_leave(chunks_of_32, monkeypatch):
    reads, read_pages = [], xla.read_pages

    def counted(*arguments):
        jax.debug.callback(lambda: reads.append(1))
        return read_pages(*arguments)

    monkeypatch.setattr(xla, "read_pages", counted)
    case = make_case(RAGGED, 256, nodes=2)
    assert_close(attend(in_pages(case, 8), "xla"), reference(case))
    jax.effects_barrier()
    assert len(reads) == 2 * 3  # Keys and values, in three turns. The longest row has eight chunks.


def test_a_rows_neighbours_change_none_of_its_bits(chunks_of_32):
    run, outputs = jax.jit(functools.partial(js.tree_attention, backend="xla")), []
    for others in (RAGGED[1:], [0] * 7, [256] * 7, [33, 200, 1, 96, 97, 0, 256]):
        case = make_case([*others[:3], 250, *others[3:]], 256, nodes=2, dtype=jnp.float32)
        outputs.append(run(**in_pages(case, 8))[0])
        np.testing.assert_allclose(outputs[-1], reference(case), atol=1e-5)
        np.testing.assert_array_equal(outputs[-1][3], outputs[0][3])


@pytest.mark.parametrize("window", [Window(100), Window(100, sinks=11)])
def test_a_window_of_several_chunks_gives_what_a_ring_does(chunks_of_32, window):
    case = make_case(RAGGED, 256, nodes=1, dtype=jnp.float32)
    whole = case["cache"]
    case["block"] = dataclasses.replace(case["block"], positions=whole.lengths[:, None])
    case["sink_query"] = -case["query"] if window.sinks else None
    wanted = attend(in_ring(case, window), "xla")
    paged = dataclasses.replace(in_pages(case, 8)["cache"], window=window)
    np.testing.assert_allclose(attend(case | {"cache": paged}, "xla"), wanted, atol=1e-5)
