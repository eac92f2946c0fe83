"""Trains adapters by GRPO to use a tool, exports the result, and loads it in transformers.

A prize is on the left or the right. Only the tool knows which, and it answers only if the policy
says "peek". The second turn is the guess. Calling the tool earns a third of the reward and the
right guess the rest, so a policy that ignores the tool's result averages at most two thirds.

    python examples/grpo.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]    # Needs PyTorch.
"""

import argparse
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch  # pyright: ignore[reportMissingImports]
import transformers
from flax import nnx

import jaxspec as js

parser = argparse.ArgumentParser(description="Trains adapters by GRPO to use a tool.")
parser.add_argument("--model", help="a hub name or a folder; by default, the toy target")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate")
args = parser.parse_args()

TASK, SIDES = "Say peek, left or right:", ("left", "right")
GROUP_SIZE, UPDATES, CLIP, KL_WEIGHT = 8, 2, 0.2, 0.001
model = js.load_model(args.model) if args.model else js.toy_pair()[0]
tokenizer = js.load_tokenizer(args.model) if args.model else js.ByteTokenizer()
params = js.SamplingParams(temperature=4.0)  # Hot, so that every call gets tried.
processors = [js.Constraint.choice(["peek", *SIDES], tokenizer)]
stop = js.Stop(model.eos or ord("\n"))
optimizer = optax.adam(args.rate)


def encode(text: str, is_first: bool) -> list[int]:
    if not tokenizer.has_chat_template:
        return tokenizer.encode(text)
    messages = [{"role": "user", "content": text}]
    return tokenizer.encode_chat(messages) if is_first else tokenizer.encode_turn(messages)


def play(pool: js.Scheduler) -> tuple[js.Rollouts, np.ndarray]:
    """A group of rollouts for each side, and their rewards."""
    prizes = {pool.add(encode(TASK, True)): side for side in SIDES}
    rewards, finished = {}, {}
    for done in pool:  # Each rollout goes on as soon as its own turn has ended.
        rollout, prize = (done.first_index, done.sample), prizes[done.first_index]
        if done.turn == 0:
            rewards[rollout] = (done.text == "peek") / 3
            result = f"It is {prize}:" if done.text == "peek" else "Now guess:"
            pool.add(encode(result, False), after=done)
        else:
            rewards[rollout] += 2 * (done.text == prize) / 3
            finished[rollout] = done
    order = sorted(finished)
    batch = js.Generation.stack([finished[each] for each in order], group_size=GROUP_SIZE)
    return batch, np.array([rewards[each] for each in order], np.float32)


def loss(policy: js.Transformer, batch: js.Rollouts, rewards: jax.Array) -> tuple[jax.Array, ...]:
    """GRPO's loss, and how far the importance ratios are from 1. The tool's tokens are masked."""
    groups = rewards.reshape(-1, GROUP_SIZE)
    spread = groups.std(axis=1, keepdims=True) + 1e-4
    advantages = ((groups - groups.mean(axis=1, keepdims=True)) / spread).reshape(-1, 1)
    logprobs, reference = (
        js.score(each, batch, None, params, processors, stop).logprobs
        for each in (policy, policy.without_lora())
    )
    ratios = jnp.exp(logprobs - jnp.asarray(batch.logprobs))
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    divergence = jnp.expm1(reference - logprobs) - (reference - logprobs)
    return (KL_WEIGHT * divergence - gains).mean(where=batch.mask), jnp.abs(ratios - 1).max()


@jax.jit
def update(
    adapters: js.PyTree, moments: js.PyTree, frozen: js.PyTree, *data: js.PyTree
) -> tuple[js.PyTree, ...]:
    gradient = jax.grad(lambda x: loss(nnx.merge(graph, x, frozen), *data), has_aux=True)
    gradients, error = gradient(adapters)
    changes, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(adapters, changes), moments, error


policy = js.add_lora(jax.random.key(0), model, rank=16)
graph, adapters, frozen = nnx.split(policy, nnx.LoRAParam, ...)
moments, history = optimizer.init(adapters), []  # pyright: ignore[reportArgumentType]
pool = js.Scheduler(
    jax.random.key(1), policy, params, max_new_tokens=6, num_samples=GROUP_SIZE,
    drafter=js.NgramDrafter(3), processors=processors, stop=stop, tokenizer=tokenizer,
    logprobs=True, batch_size=16, prompt_capacity=48, capacity=32, prefill_chunk_size=16,
)  # fmt: skip
pool.compile()
for step in range(args.steps):
    with jax.no_tracing(step > 0):  # From the second step on, anything new to compile raises.
        batch, rewards = play(pool)
        errors = []
        for _ in range(UPDATES):
            adapters, moments, error = update(adapters, moments, frozen, batch, rewards)
            errors.append(float(error))
        pool.set_model(policy := nnx.merge(graph, adapters, frozen))
    history.append(rewards.mean())
    text = tokenizer.decode(batch.to_lists()[0])
    print(f"step {step:2}  reward {history[-1]:.2f}  first ratios 1 ± {errors[0]:.0e}  {text!r}")

with tempfile.TemporaryDirectory() as folder:
    js.export_model(policy, folder, like=args.model, dtype="float32")
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = np.array([encode(TASK, True)])
    theirs = exported(torch.tensor(tokens).long()).logits.detach().numpy()
exact = jax.tree.map(lambda weight: weight.astype(jnp.float32), policy)
difference = np.abs(theirs - jax.jit(js.Transformer.__call__)(exact, tokens)).max()
print(f"transformers gives the trained policy's logits to within {difference:.0e}")
assert difference < 1e-2
assert args.model or np.mean(history[-4:]) > 0.8, "the toy did not learn to use the tool"
