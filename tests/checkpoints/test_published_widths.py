"""Two random layers of each family, at a published model's widths, on the GPU's kernels."""

import shutil

import jax
import numpy as np
import pytest

import jaxspec as js
from tests.checkpoints.families import FULL, LINEAR, SLIDING
from tests.published_shapes import SHAPES

pytestmark = [pytest.mark.gpu, pytest.mark.hub]


def windows(size):
    return {"layer_types": [SLIDING, FULL], "sliding_window": size}


def experts(count, chosen, width):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


HYBRID = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 16, "linear_num_value_heads": 32}
SHARED = {"shared_expert_intermediate_size": 512}
ONE_GLOBAL_HEAD = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
FAMILIES = {
    "gpt2": ("GPT-2 XL", {}),
    "llama": ("Llama-3.1-8B", {}),
    "smollm3": ("SmolLM3-3B", {"no_rope_layer_interval": 2}),
    "mistral": ("Mistral-Nemo", {"sliding_window": None}),
    "ministral": ("Ministral-8B", windows(1024)),
    "phi3": ("Phi-3-mini", {"sliding_window": 2047}),
    "olmo2": ("OLMo-2-13B", {}),
    "olmo3": ("OLMo-3-7B", windows(1024)),
    "gemma3_text": ("Gemma-3-4B", windows(1024)),
    "gemma4_text": ("Gemma-4-E2B", windows(512)),
    "gemma4_unified_text": ("Gemma-4-12B", windows(1024) | ONE_GLOBAL_HEAD),
    "qwen2": ("Qwen2.5-7B", {}),
    "qwen3": ("Qwen3-4B", {}),
    "qwen3_moe": ("Qwen3-30B-A3B", experts(128, 8, 768)),
    "gpt_oss": ("gpt-oss-20b", windows(128) | {"num_local_experts": 32}),
    "qwen3_5_text": ("Qwen3.5-4B", HYBRID),
    "qwen3_5_moe_text": ("Qwen3.5-35B-A3B", HYBRID | SHARED | experts(256, 8, 512)),
    "qwen3_next": ("Qwen3-Next-80B", HYBRID | SHARED | experts(512, 10, 512)),
}
PROMPT_LENGTHS, NEW_TOKENS = ([10], [1500], range(3, 60, 5)), 32


def config_of(transformers, kind):
    name, options = FAMILIES[kind]
    shape = SHAPES[name]
    sizes = {"hidden_size": shape.width, "num_attention_heads": shape.heads}
    sizes |= {"vocab_size": shape.vocab_size, "num_hidden_layers": 2}
    if kind == "gpt2":
        sizes["n_positions"] = 2048
    else:
        sizes |= {"num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    if kind not in ("gpt2", "qwen3_5_moe_text"):
        sizes["intermediate_size"] = shape.mlp_width
    if kind.startswith("gemma"):  # Tied to its scaled embedding, a random head repeats the input.
        sizes["tie_word_embeddings"] = False
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return transformers.AutoConfig.for_model(kind, **sizes | ids | options)


def logprobs_of(torch, peer, prompts, continuations):
    """In one pass. Padding follows each row, so a causal model never sees it."""
    rows = [torch.tensor(a + b) for a, b in zip(prompts, continuations, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(peer.device)
    logits = peer(input_ids=ids, use_cache=False).logits
    places = np.add.outer([len(prompt) - 1 for prompt in prompts], np.arange(NEW_TOKENS))
    logprobs = logits[np.arange(len(rows))[:, None], places].float().log_softmax(-1)
    return np.take_along_axis(logprobs.cpu().numpy(), np.array(continuations)[..., None], 2)[..., 0]


@pytest.mark.parametrize("kind", FAMILIES)
def test_generate_is_as_close_to_float32_as_transformers_is(torch, transformers, kind, tmp_path):
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        build = transformers.AutoModelForCausalLM.from_config
        plain = {"attn_implementation": "eager", "dtype": torch.bfloat16}
        peer = build(config_of(transformers, kind), **plain).eval()
    peer.save_pretrained(tmp_path)
    model = js.load_model(tmp_path, dtype="bfloat16")
    shutil.rmtree(tmp_path)
    assert js.backend_info(model=model).name == "pallas"

    rng, runs = np.random.default_rng(0), []
    for lengths in PROMPT_LENGTHS:
        prompts = [rng.integers(model.vocab_size, size=length).tolist() for length in lengths]
        out = js.generate(
            jax.random.key(0), model, prompts, max_new_tokens=NEW_TOKENS, logprobs=True
        )
        theirs = logprobs_of(torch, peer, prompts, out.to_lists())
        runs.append((prompts, out.to_lists(), np.asarray(out.raw_logprobs)[:, :NEW_TOKENS], theirs))
    peer.float()
    for prompts, tokens, *both in runs:
        exact = logprobs_of(torch, peer, prompts, tokens)
        ours, theirs = (np.abs(each - exact).mean() for each in both)
        print(f"{kind}, {len(prompts)} of {len(prompts[0])}: {ours:.4f} against {theirs:.4f}")
        assert exact.mean() < -1, "the model is too sure of its tokens to show an error"
        assert ours < 2 * theirs < exact.std()
    del peer
    torch.cuda.empty_cache()
