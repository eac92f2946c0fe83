"""What is refused inside `shard_map`. Nothing here compiles, so the mesh needs no devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

import jaxspec as js

MESH = AbstractMesh((2, 4), ("data", "model"), (AxisType.Auto,) * 2)
KEY = jax.random.key(0)
LOGITS = np.zeros((4, 2, 16), np.float32)
DRAFTS = np.zeros((2, 1), np.int32)


def trace(function, ids="model", **options):
    """Traces `function(logits)`, on two rows a device."""
    specs = {"in_specs": P("data", None, ids), "out_specs": P("data")}
    return jax.eval_shape(jax.shard_map(function, mesh=MESH, **specs, **options), LOGITS)


def generate(key, logits):
    model = js.FunctionModel(lambda tokens: jax.nn.one_hot(tokens, 4), vocab_size=4)
    return js.generate(key, model, [[1], [2]], max_new_tokens=1)


def chain():
    return js.DraftTree.chain(*map(jax.numpy.asarray, (DRAFTS[:, 0], DRAFTS)))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "step",
    [
        js.sample,
        lambda key, logits: js.accept_drafts(key, logits, DRAFTS),
        lambda key, logits: js.verify_match(key, chain(), logits),
        lambda key, _: js.request_keys(key, 2),
        generate,
    ],
    ids=["sample", "accept_drafts", "verify_match", "request_keys", "generate"],
)
def test_one_key_for_a_split_batch_is_refused(step, check_vma):
    with pytest.raises(ValueError, match=r"key must be one a row .* along \['data', 'model'\]"):
        trace(functools.partial(step, KEY), ids=None, check_vma=check_vma)


def test_a_key_may_vary_along_the_batch_but_not_along_the_vocabulary():
    def draw(axes, logits):
        key = jax.random.fold_in(KEY, jax.lax.axis_index(axes))
        return js.sample(key, logits, vocab_axis="model").tokens

    assert trace(functools.partial(draw, "data")).shape == (4, 2)
    with pytest.raises(ValueError, match="key must be the same all along vocab_axis='model'"):
        trace(functools.partial(draw, ("data", "model")))


def test_vocab_axis_must_split_the_logits():
    with pytest.raises(ValueError, match="vocab_axis must be a manual axis"):
        js.probs(LOGITS, vocab_axis="model")
    with pytest.raises(TypeError, match="vocab_axis must be a name, a tuple of names or None"):
        js.probs(LOGITS, vocab_axis=-1)
    with pytest.raises(ValueError, match="vocab_axis must be an axis that the logits are split"):
        trace(functools.partial(js.probs, vocab_axis="model"), ids=None)


def test_vocab_size_counts_all_shards():
    with pytest.raises(ValueError, match="vocab_size must be from 1 to 16; got 17"):
        trace(functools.partial(js.probs, vocab_axis="model", vocab_size=17))


def test_shards_of_draft_logits_must_hold_the_targets_ids():
    def accept(logits):
        return js.accept_drafts(KEY, logits, DRAFTS, logits[:, :1, :3], vocab_axis="model")

    with pytest.raises(ValueError, match="draft_logits must be as wide as the target's logits"):
        trace(accept)


@pytest.mark.usefixtures("kernels_supported")
def test_the_kernels_refuse_a_split_vocabulary():
    with pytest.raises(ValueError, match=r"backend='pallas' cannot run: .* split along 'model'"):
        trace(functools.partial(js.probs, vocab_axis="model", backend="pallas"))
