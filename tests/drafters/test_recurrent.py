import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import jaxspec as js
from jaxspec.models.drafting.target_profile import TargetProfile
from tests.tables import VOCAB, random_model

pytestmark = pytest.mark.quick

TARGET = random_model(0)


@pytest.fixture(scope="module")
def head():
    """Its weights are large, so that every draft moves the state."""
    random = np.random.default_rng(0)
    profile = TargetProfile.of(TARGET)
    head = jax.eval_shape(lambda: js.RecurrentHead(profile, rngs=nnx.Rngs(0)))
    return jax.device_put(jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape), head))


@jax.jit
def advance(head, state, token):
    return head(state, TARGET.embed(token))


def search_on_the_host(head, prompt, paths, length):
    beams = [(0.0, (prompt[-1],), TARGET.logits_after(prompt[:-1]).astype(np.float32))]
    for _ in range(length):
        states = [advance(head, state, np.int32(path[-1])) for _, path, state in beams]
        longer = [
            (score + logprob, (*path, token), state)
            for (score, path, _), state in zip(beams, states, strict=True)
            for token, logprob in enumerate(log_softmax(np.asarray(state, np.float64)))
        ]
        beams = sorted(longer, key=lambda beam: -beam[0])[:paths]
    return [path for _, path, _ in beams]


def test_the_tree_is_the_merged_result_of_a_beam_search(head):
    paths, length = VOCAB + 1, 3  # More beams than the first depth can fill.
    drafter, prompts = js.RecurrentDrafter(head, paths, length), [[1, 2, 3], [4, 0]]
    state = js.init(jax.random.key(0), TARGET, prompts, max_new_tokens=12, drafter=drafter)
    for _ in range(3):
        texts = [old + new for old, new in zip(prompts, state.output.to_lists(), strict=True)]
        state, tree, _ = js.step(state, TARGET, drafter=drafter)
        tree = jax.device_get(tree)
        for row, text in enumerate(texts):
            spelled = [(text[-1],)]
            for node in range(1, tree.num_nodes[row]):
                spelled.append((*spelled[tree.parents[row, node]], tree.tokens[row, node]))
            beams = search_on_the_host(head, text, paths, length)
            prefixes = {path[: end + 1] for path in beams for end in range(length + 1)}
            assert sorted(spelled) == sorted(prefixes)


def test_bad_arguments(head):
    with pytest.raises(TypeError, match="head must be a RecurrentHead; got TableModel"):
        js.RecurrentDrafter(TARGET)
    with pytest.raises(ValueError, match="paths must be from 1 to 1023; got 0"):
        js.RecurrentDrafter(head, paths=0)
    other, drafter = random_model(0, width=6), js.RecurrentDrafter(head)
    with pytest.raises(ValueError, match="head must be made for this target"):
        js.generate(jax.random.key(0), other, [[0]], max_new_tokens=2, drafter=drafter)
