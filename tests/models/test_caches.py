"""What kind of cache a config gets."""

import pytest
from flax import nnx

import jaxspec as js
from jaxspec.models.caches.paged_cache import PagedCache


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"window": 65}, [None, None]),
        ({"window": 64}, [64, 64]),  # It lifts the limit on the length.
        ({"window": 64, "fixed_context": True}, [None, None]),
        ({"window": [64, None]}, [None, None]),
        ({"window": [8, 100]}, [8, None]),
    ],
)
def test_a_window_that_no_sequence_outgrows_is_no_window(options, sizes):
    shape = {"vocab_size": 8, "width": 4, "num_layers": 2, "num_heads": 1, "mlp_width": 4}
    config = js.TransformerConfig(context_length=64, **shape, **options)
    model = nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0)))
    assert [window and window.size for window in model.init_cache(1, 1).windows] == sizes
    assert len(PagedCache.without_pages(model, 4).groups) == 1 + any(sizes)
