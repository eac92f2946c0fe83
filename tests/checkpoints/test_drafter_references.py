"""The published drafters' logits, beside those of speculators and z-lab on random checkpoints.

A wiring mistake costs only acceptance, so no test of exactness can see it.
"""

import copy
import importlib
import json
import shlex
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import jaxspec as js
from tests.checkpoints.families import FULL, SIZES, SLIDING, random_model, settings
from tests.checkpoints.published_drafters import write_eagle
from tests.models.tiny import random_like, tiny_model

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("error:.*its config:UserWarning")]

VOCAB, WIDTH = SIZES["vocab_size"], SIZES["hidden_size"]
PROMPTS = [[5, 9, 2, 7, 7, 30, 41, 3], [8, 1]]
DRAFT_IDS = np.flatnonzero(np.arange(VOCAB) % 5 != 1)
WINDOW = {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 5}
# Its logging and its training data, which need many packages and which these tests never call.
LEFT_OUT = ["loguru", "speculators.train.data"]


@pytest.fixture(scope="module")
def speculators():
    if not all(map(importlib.util.find_spec, ["speculators", "dflash"])):
        pytest.skip("needs: pip install --no-deps speculators==0.9.0 dflash==0.1.0")
    with pytest.MonkeyPatch.context() as patch:
        for name in LEFT_OUT:
            patch.setitem(sys.modules, name, MagicMock())
        yield importlib.import_module("speculators")


class Pair:
    """One target, in transformers and here."""

    def __init__(self, torch, theirs, folder):
        theirs.save_pretrained(folder)
        self.torch, self.theirs, self.ours = torch, theirs, js.load_model(folder)
        self.name = str(folder)

    def features(self, history, inputs, length):
        """The inputs of some layers at all tokens but the root, and then zeros up to `length`."""
        states = self.theirs(self.torch.tensor([history[:-1]]), output_hidden_states=True)
        joined = self.torch.cat([states.hidden_states[layer] for layer in inputs], -1)
        return self.torch.nn.functional.pad(joined, (0, 0, 0, length - joined.shape[1]))


@pytest.fixture(scope="module")
def pair(torch, transformers, tmp_path_factory):
    theirs = random_model(torch, transformers, "qwen3", num_hidden_layers=3, head_dim=8)
    return Pair(torch, theirs, tmp_path_factory.mktemp("target"))


def layer_config(transformers, kind="qwen3", **changes):
    sizes = settings(kind, **{"num_hidden_layers": 1, "head_dim": 6, "rope_theta": 50} | changes)
    return transformers.AutoConfig.for_model(kind, **sizes, attn_implementation="eager")


def filled(torch, model, pair, draft_ids=None):
    """With random weights, and with the target's embedding and head as speculators copies them."""
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.copy_(0.3 * torch.randn_like(weight) + (weight.ndim == 1))
    if hasattr(model, "embed_tokens"):
        model.embed_tokens.weight.copy_(pair.theirs.get_input_embeddings().weight)
        model.lm_head.weight.copy_(pair.theirs.lm_head.weight[draft_ids].squeeze(0))
    if draft_ids is not None:
        is_kept = torch.isin(torch.arange(VOCAB), torch.tensor(draft_ids))
        model.load_vocab_mappings(is_kept, torch.tensor(draft_ids - np.arange(len(draft_ids))))
    return model.eval()


def widened(logits):
    if logits.shape[-1] == VOCAB:
        return np.asarray(logits)
    wide = np.full((len(logits), VOCAB), -np.inf, np.float32)
    wide[:, DRAFT_IDS] = logits
    return wide


def rounds(target, drafter, processors=()):
    """For each row of each round, its history, its tree and how many drafts it accepted.

    The prompts run in chunks, and a second turn follows the first.
    """
    parts = {"drafter": drafter, "processors": processors}
    options = {"max_new_tokens": 24, "prefill_chunk_size": 3, **parts}
    call = jax.random.key(0), target, PROMPTS, js.SamplingParams(4.0)
    state = js.init(*call, capacity=48, **options)
    for index in range(5):
        if index == 3:
            state = js.extend(state, target, [[4, 11, 6, 20], None], **options)
        outputs = state.output.to_lists()
        state, *results = js.step(state, target, **parts)
        for row, prompt in enumerate(PROMPTS):
            tree, verdict = jax.tree.map(lambda x, row=row: np.asarray(x)[row], results)
            yield prompt + outputs[row], tree, verdict.num_accepted


def assert_same_logits(target, drafter, reference):
    """`reference(history, drafts)` gives the logits that each draft should be drawn from."""
    accepted = set()
    for history, tree, count in rounds(target, drafter):
        wanted = reference(history, tree.tokens[1:].tolist())
        np.testing.assert_allclose(tree.logits, wanted, atol=1e-4, rtol=1e-4)
        accepted.add(int(count))
    assert len(accepted) > 1
    assert any(0 < count < drafter.length for count in accepted)


def rewrite(folder, config, rename=lambda name: name, **more):
    """Stores the same tensors in another layout."""
    path = folder / "model.safetensors"
    tensors = {rename(name): tensor for name, tensor in load_file(path).items()} | more
    save_file({name: tensor for name, tensor in tensors.items() if name}, path)
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_drafter(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)


def save_eagle(speculators, pair, folder, layer, inputs, draft_ids=None, **flags):
    torch = pair.torch
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=VOCAB if draft_ids is None else len(draft_ids),
        eagle_aux_hidden_state_layer_ids=inputs,
        **flags,
    )
    model = filled(torch, speculators.Eagle3DraftModel(config), pair, draft_ids)
    model.lm_head.weight += 0.1 * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(folder)
    return eagle_reference(model, pair, inputs)


def eagle_reference(model, pair, inputs):
    """Row `n - 1` of its unrolled step `k` is that of draft `k`."""
    torch, steps = pair.torch, []
    model.lm_head.register_forward_hook(lambda *call: steps.append(call[-1]))

    def reference(history, drafts):
        steps.clear()
        tokens = torch.tensor([history[1:] + drafts])
        features = pair.features(history, inputs, tokens.shape[1])
        model(features, tokens, torch.zeros_like(tokens), ttt_steps=len(drafts))
        return widened(torch.cat(steps)[:, len(history) - 2])

    return reference


@pytest.fixture
def plain_eagle(speculators, transformers, pair, tmp_path):
    layer = layer_config(transformers, "llama")
    return layer, save_eagle(speculators, pair, tmp_path, layer, [2, 0, 1], DRAFT_IDS)


def test_eagle_3_also_in_its_authors_layout(plain_eagle, pair, tmp_path):
    (layer, reference), drafter = plain_eagle, js.load_drafter(tmp_path, pair.ours)
    assert_same_logits(pair.ours, drafter, reference)

    config = layer.to_diff_dict() | {"draft_vocab_size": len(DRAFT_IDS)}
    rewrite(tmp_path, config, lambda name: name.replace("layers.0", "midlayer"))
    assert_same_drafter(js.load_drafter(tmp_path, pair.ours, target_layers=[1, -1, 0]), drafter)


@pytest.mark.parametrize(
    "flags", [("fc_norm", "norm_output"), ("norm_before_fc", "norm_before_residual")]
)
def test_eagles_other_norms_in_two_layers(speculators, transformers, pair, tmp_path, flags):
    layer = layer_config(transformers, num_hidden_layers=2, attention_bias=True)
    flags = dict.fromkeys(flags, True)
    reference = save_eagle(speculators, pair, tmp_path, layer, [1, 2], **flags)
    assert_same_logits(pair.ours, js.load_drafter(tmp_path, pair.ours), reference)


def test_eagle_3_in_deepspecs_layout(speculators, transformers, pair, tmp_path):
    layer = layer_config(transformers)
    save_eagle(speculators, pair, tmp_path, layer, [1, 2])
    drafter = js.load_drafter(tmp_path, pair.ours)
    own = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1], "ttt_length": 7}
    rewrite(tmp_path, layer.to_diff_dict() | own | {"num_target_layers": 3})
    assert_same_drafter(js.load_drafter(tmp_path, pair.ours), drafter)


def test_a_dynamic_tree_is_the_likeliest_of_a_beam_search(plain_eagle, pair, tmp_path):
    (_, reference), sizes = plain_eagle, {"length": 4, "paths": 3, "tree": 24}
    drafter = replace(js.load_drafter(tmp_path, pair.ours), **sizes)

    def children(history, path, score):
        counts = np.bincount([*history, *path], minlength=VOCAB)
        logprobs = log_softmax(reference(history, [*path, 0])[-1] - 0.7 * counts)
        return {(*path, int(token)): score + logprobs[token] for token in np.argsort(-logprobs)[:3]}

    deepest = 0
    penalties = js.Penalties(frequency=0.7, include_prompt=True)
    for history, tree, _ in rounds(pair.ours, drafter, [penalties]):
        scores, frontier = {(): 0}, [()]
        for _ in range(4):
            level = {k: v for x in frontier for k, v in children(history, x, scores[x]).items()}
            scores, frontier = scores | level, sorted(level, key=level.get)[-3:]
        paths = [()]
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        assert (tree.num_nodes, tree.logits) == (24, None)
        assert set(paths) == set(sorted(scores, key=scores.get)[-24:])
        deepest = max(deepest, *map(len, paths))
    assert deepest == 4


@pytest.mark.parametrize("causal", [None, False])
def test_dflash_of_z_lab(speculators, torch, transformers, pair, tmp_path, causal):
    own = {"mask_token_id": 3, "target_layer_ids": [1, 0], "block_size": 5}
    own |= {"input_embedding_scale": 2.0, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}
    layer = layer_config(transformers, **WINDOW, layer_types=[SLIDING, FULL], is_causal=causal)
    layer.update({"dflash_config": own, "num_target_layers": 3})
    model = filled(torch, importlib.import_module("dflash").DFlashDraftModel(layer), pair)
    model.save_pretrained(tmp_path)

    def reference(history, drafts):
        block = pair.theirs.get_input_embeddings()(torch.tensor([[history[-1], 3, 3, 3, 3]]))
        hidden = model(
            torch.arange(len(history) + 4)[None],
            noise_embedding=2 * block,
            target_hidden=pair.features(history, [2, 1], len(history) - 1),
        )
        return model.compute_logits(hidden, pair.theirs.lm_head)[0, 1 : 1 + len(drafts)]

    drafter = js.load_drafter(tmp_path, pair.ours)
    assert drafter.length == 4
    assert_same_logits(pair.ours, replace(drafter, length=3), reference)


def save_block(speculators, pair, folder, layer, kind, draft_ids=None, **options):
    torch = pair.torch
    config = getattr(speculators, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layer,
        draft_vocab_size=VOCAB if draft_ids is None else len(draft_ids),
        aux_hidden_state_layer_ids=[0, 2],
        block_size=4,
        mask_token_id=3,
        **options,
    )
    model = filled(torch, getattr(speculators, f"{kind}DraftModel")(config), pair, draft_ids)
    model.save_pretrained(folder)
    return block_reference(model, pair)


def block_reference(model, pair):
    torch = pair.torch

    def reference(history, drafts):
        tokens = torch.tensor([history + [0] * 4])
        is_anchor = torch.arange(tokens.shape[1])[None] == len(history) - 1
        features = pair.features(history, [0, 2], tokens.shape[1])
        call = features, tokens, is_anchor, features[..., :WIDTH], torch.zeros_like(tokens)
        logits = model._backbone_forward(*call, max_anchors=1)[1][0, -len(drafts) :]
        if getattr(model, "markov_head", None):
            before = torch.tensor([history[-1], *drafts[:-1]])
            logits += model.markov_head.block_bias(prev_token_ids=before, hidden_states=None)
        return widened(logits)

    return reference


@pytest.mark.parametrize(
    ("kind", "options", "length"), [("DFlash", {}, 3), ("DSpark", {"markov_rank": 6}, 4)]
)
def test_blocks_of_speculators(speculators, transformers, pair, tmp_path, kind, options, length):
    family = {"DFlash": "qwen3", "DSpark": "llama"}[kind]  # It builds Qwen3's layers from either.
    layer = layer_config(transformers, family, num_hidden_layers=2, attention_bias=kind == "DFlash")
    reference = save_block(speculators, pair, tmp_path, layer, kind, DRAFT_IDS, **options)
    drafter = js.load_drafter(tmp_path, pair.ours)
    assert drafter.length == length
    assert_same_logits(pair.ours, drafter, reference)


def test_dspark_in_deepspecs_layout(speculators, transformers, pair, tmp_path):
    layer = layer_config(transformers)
    options = {"markov_rank": 6, "sliding_window_non_causal": True}
    save_block(speculators, pair, tmp_path, layer, "DSpark", **options)
    drafter = js.load_drafter(tmp_path, pair.ours)
    own = {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 1], "block_size": 4}
    own |= {"mask_token_id": 3, "markov_rank": 6, "enable_confidence_head": True, "num_anchors": 9}
    rewrite(tmp_path, layer.to_diff_dict() | own)
    assert_same_drafter(js.load_drafter(tmp_path, pair.ours), drafter)


@pytest.mark.parametrize("kind", ["eagle", "block"])
def test_speculators_loads_what_was_trained_here(speculators, torch, pair, tmp_path, kind):
    config = js.TrainingConfig(steps=3, learning_rate=0.1, batch_tokens=16, passage_length=16)
    call = pair.ours, np.tile(DRAFT_IDS, 2), config
    if kind == "eagle":
        drafter, _ = js.train_eagle(
            *call, length=3, draft_ids=len(DRAFT_IDS), target_layers=[-1, 0, 1]
        )
    else:
        drafter, _ = js.train_block(*call, length=4, mask_token=3, target_layers=[-1, 1])
    assert_speculators_agrees(speculators, pair, drafter, tmp_path)


def test_speculators_loads_heads_that_do_not_divide_the_width(speculators, pair, tmp_path):
    config = replace(pair.ours.config, num_layers=1, num_heads=6, qk_norm=False)
    profile = js.TargetProfile.of(pair.ours)
    network = random_like(lambda: js.EagleNetwork(profile, config, [0, 1], rngs=nnx.Rngs(0)))
    network.vocabulary = type(network.vocabulary)(
        pair.ours.embedding[...], pair.ours.unembedding[...]
    )
    assert_speculators_agrees(speculators, pair, js.EagleDrafter(network, 2), tmp_path)


def assert_speculators_agrees(speculators, pair, drafter, folder):
    js.save_drafter(drafter, folder, target_name=pair.name)
    theirs = speculators.SpeculatorModelConfig.from_pretrained(folder)
    theirs.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(folder, config=theirs).eval()
    inputs = [layer + 1 for layer in drafter.network.features]
    is_eagle = isinstance(drafter, js.EagleDrafter)
    reference = eagle_reference(model, pair, inputs) if is_eagle else block_reference(model, pair)
    for history, tree, _ in rounds(pair.ours, drafter):
        wanted = reference(history, tree.tokens[1:].tolist())
        np.testing.assert_allclose(tree.logits, wanted, atol=1e-4, rtol=1e-4)


def test_the_command_that_the_error_gives_converts_a_pickle(torch, tmp_path):
    wanted = js.load_drafter(write_eagle(tmp_path), tiny_model())
    weights = tmp_path / "model.safetensors"
    tensors = {name: torch.tensor(tensor) for name, tensor in load_file(weights).items()}
    tensors["fc.weight"] = tensors["fc.weight"].T.contiguous().T
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    weights.unlink()
    with pytest.raises(FileNotFoundError) as raised:
        js.load_drafter(tmp_path, tiny_model())
    _, *arguments = shlex.split(str(raised.value).split("`")[1])
    subprocess.run([sys.executable, *arguments], check=True)
    assert_same_drafter(js.load_drafter(tmp_path, tiny_model()), wanted)


MTP_NAMES = {
    "token_layernorm": "pre_fc_norm_embedding",
    "hidden_layernorm": "pre_fc_norm_hidden",
    "input_proj": "fc",
    "final_layernorm": "norm",
}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_mtp(speculators, torch, transformers, pair, tmp_path, kind):
    hybrid = Pair(torch, random_model(torch, transformers, kind), tmp_path)
    theirs, config = hybrid.theirs, copy.deepcopy(hybrid.theirs.config)
    with pytest.raises(ValueError, match=r"has no mtp\.\* tensors"):
        js.load_drafter(tmp_path, hybrid.ours)

    config._attn_implementation, config._experts_implementation = "eager", "eager"
    classes = speculators.models.mtp.model_definitions.mtp_model_classes[kind]
    layer, tensors = filled(torch, classes.first_layer_class(config), hybrid), {}
    for name, weight in layer.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"mtp.{MTP_NAMES.get(module, f'layers.0.{module}')}.{rest}"] = weight.numpy()
    rewrite(tmp_path, json.loads((tmp_path / "config.json").read_text()), **tensors)

    def reference(history, drafts):
        states = theirs.model(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts)):
            tokens = torch.tensor([history[1:] + drafts[:count]])
            size = tokens.shape[1]
            positions = torch.arange(size).expand(*[3] * (kind != "qwen3_next"), 1, size)
            output = layer(
                states,
                theirs.model.embed_tokens(tokens),
                attention_mask=torch.full((1, 1, size, size), -torch.inf).triu(1),
                position_embeddings=theirs.model.rotary_emb(states, positions),
            )
            states = torch.cat([states, output[:, -1:]], dim=1)
        return theirs.lm_head(states[0, -len(drafts) :])

    drafter = js.load_drafter(tmp_path, hybrid.ours)
    assert_same_logits(hybrid.ours, drafter, reference)
    js.save_drafter(drafter, tmp_path / "saved")
    assert_same_drafter(js.load_drafter(tmp_path / "saved", hybrid.ours), drafter)
    assert isinstance(js.load_drafter(tmp_path, pair.ours), js.ModelDrafter)
    other = jax.tree.map(lambda weight: weight[::-1], hybrid.ours)
    with pytest.raises(ValueError, match="made for another target"):
        js.load_drafter(tmp_path, other)
