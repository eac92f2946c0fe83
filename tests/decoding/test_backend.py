"""`backend="xla"` reaches the attention and the cache of every model in a call."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxspec as js
from pallas_kernels.support import H100, assuming, obstacle
from tests.gpus import kernels_in


def generate(model, backend):
    options = {"max_new_tokens": 4, "drafter": js.ModelDrafter(model, 2), "backend": backend}
    return js.generate(jax.random.key(0), model, [[1, 2]], **options).tokens


def search(model, backend):
    return js.beam_search(model, [[1, 2]], max_new_tokens=4, backend=backend).tokens


@pytest.mark.kernels
@pytest.mark.parametrize("run", [generate, search])
def test_xla_turns_off_every_kernel(run):
    sizes = {"width": 64, "num_layers": 1, "num_heads": 1, "mlp_width": 8}
    config = js.TransformerConfig(vocab_size=9, context_length=64, **sizes)
    model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16))
    with assuming(H100):
        assert kernels_in(lambda model: run(model, "auto"), model) >= {"attend", "append"}
        assert kernels_in(lambda model: run(model, "xla"), model) == set()


class Traced(Exception):
    """Ends a call at its first pass of the model, with what "auto" meant there."""


@jax.tree_util.register_static
class Spy:
    vocab_size, context_length, eos = 9, None, ()

    def init_cache(self, batch_size, capacity):
        return jnp.zeros(batch_size)

    def forward(self, *_, **__):
        raise Traced(js.backend_info().reason)

    embed = head = commit = forward


@pytest.mark.parametrize("run", [js.init, js.stream, js.generate_many, js.tune])
def test_xla_reaches_the_prefill_of_a_users_model(run):
    options = {"drafters": [js.NgramDrafter()]} if run is js.tune else {}
    with pytest.raises(Traced, match="it was asked for"):
        list(run(jax.random.key(0), Spy(), [[1, 2]], max_new_tokens=4, backend="xla", **options))


@pytest.mark.skipif(obstacle(1) is None, reason="the kernels can run here")
@pytest.mark.parametrize("run", [js.init, js.generate_many, js.beam_search])
def test_pallas_is_refused_at_once_where_it_cannot_run(run):
    key = () if run is js.beam_search else (jax.random.key(0),)
    with pytest.raises(ValueError, match="backend='pallas' cannot run"):
        run(*key, Spy(), [[1, 2]], max_new_tokens=4, backend="pallas")
