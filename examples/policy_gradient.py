"""Trains the toy model by policy gradient to write vowels, on speculative rollouts."""

import jax
import numpy as np
import optax

import jaxspec as js

PROMPTS = [list(b"The "), list(b"A class is ")]
SAMPLES, STEPS = 8, 30
PARAMS = js.SamplingParams(temperature=1.0, top_p=0.95)
OPTIMIZER = optax.adam(3e-4)


def reward(rollouts: js.Generation) -> np.ndarray:
    return np.isin(rollouts.tokens, list(b"aeiou")).mean(axis=1)


def loss(policy: js.Transformer, rollouts: js.Generation, advantages: jax.Array) -> jax.Array:
    logprobs = js.score(policy, rollouts, params=PARAMS).logprobs
    return -(advantages[:, None] * logprobs).sum() / rollouts.mask.sum()


@jax.jit
def update(
    policy: js.PyTree, moments: optax.OptState, rollouts: js.Generation, advantages: jax.Array
) -> tuple[js.PyTree, optax.OptState]:
    changes, moments = OPTIMIZER.update(jax.grad(loss)(policy, rollouts, advantages), moments)
    return optax.apply_updates(policy, changes), moments


def main() -> list[float]:
    policy, draft = js.toy_pair()
    moments, history = OPTIMIZER.init(policy), []  # pyright: ignore[reportArgumentType]
    for step, key in enumerate(jax.random.split(jax.random.key(0), STEPS)):
        # The draft goes stale as the policy learns. Under "match" that changes only the speed.
        rollouts = js.generate(
            key,
            policy,
            PROMPTS,
            PARAMS,
            max_new_tokens=16,
            num_samples=SAMPLES,
            drafter=js.ModelDrafter(draft, length=2),
            verifier="match",
            kept_tokens=64,
        )
        rewards = reward(rollouts).reshape(len(PROMPTS), SAMPLES)
        advantages = rewards - rewards.mean(axis=1, keepdims=True)
        policy, moments = update(policy, moments, rollouts, advantages.ravel())
        history.append(float(rewards.mean()))
        print(f"step {step:2}  reward {history[-1]:.2f}  {bytes(rollouts.to_lists()[0])!r}")
    return history


if __name__ == "__main__":
    rewards = main()
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.1, "the reward did not rise"
