"""Trains a policy to use a tool, by group-relative policy gradient on rollouts of two turns.

A prize is on the left or the right. Only the tool knows which, and it answers only if the policy
says "peek". The second turn is the guess. Calling the tool earns a third of the reward and the
right guess the rest, so a policy that ignores the tool's result averages at most two thirds.

    python examples/tool_policy.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxspec as js

TASK = "Say peek, left or right:"
SIDES, SAMPLES = ("left", "right"), 8
PRIZES = np.repeat(SIDES, SAMPLES)  # A group of samples for each.
TURN_TOKENS, CAPACITY = 6, 32
PARAMS = js.SamplingParams(temperature=4.0)  # Hot, so that every call gets tried.
DRAFTER = js.NgramDrafter(3)  # It also drafts the text that the constraint forces.


def tool(call: str, prize: str) -> str:
    return f"It is {prize}:" if call == "peek" else "Now guess:"


class Game:
    def __init__(
        self, tokenizer: js.ByteTokenizer | js.PretrainedTokenizer, eos: tuple[int, ...]
    ) -> None:
        self.tokenizer, self.stop = tokenizer, js.Stop(eos or ord("\n"))
        self.processors = [js.Constraint.choice(["peek", *SIDES], tokenizer)]

    def play(self, key: jax.Array, policy: js.Transformer) -> tuple[js.Generation, np.ndarray]:
        """Rollouts and their rewards."""
        parts: dict = {"drafter": DRAFTER, "processors": self.processors}
        state = js.init(
            key,
            policy,
            [self.prompt()] * len(SIDES),
            PARAMS,
            max_new_tokens=TURN_TOKENS,
            capacity=CAPACITY,
            num_samples=SAMPLES,
            stop=self.stop,
            **parts,
        )
        state = js.decode(state, policy, **parts)
        calls = [self.tokenizer.decode(ids) for ids in state.output.to_lists()]
        results = [self.result(tool(*each)) for each in zip(calls, PRIZES, strict=True)]
        state = js.extend(state, policy, results, max_new_tokens=TURN_TOKENS, **parts)
        starts = state.output.lengths.tolist()
        rollouts = js.decode(state, policy, **parts).output
        rows = zip(rollouts.to_lists(), starts, strict=True)
        guesses = np.array([self.tokenizer.decode(ids[start:]) for ids, start in rows])
        return rollouts, ((np.array(calls) == "peek") + 2 * (guesses == PRIZES)) / 3

    def prompt(self) -> list[int]:
        if self.tokenizer.has_chat_template:
            return self.tokenizer.encode_chat([{"role": "user", "content": TASK}])
        return self.tokenizer.encode(TASK)

    def result(self, text: str) -> list[int]:
        if self.tokenizer.has_chat_template:
            return self.tokenizer.encode_turn([{"role": "user", "content": text}])
        return self.tokenizer.encode(text)

    def loss(
        self, policy: js.Transformer, rollouts: js.Generation, rewards: jax.Array
    ) -> jax.Array:
        groups = rewards.reshape(len(SIDES), SAMPLES)
        advantages = (groups - groups.mean(axis=1, keepdims=True)).reshape(-1, 1)
        # The tool's tokens lie outside the mask, so their log-probs are 0.
        scores = js.score(policy, rollouts, None, PARAMS, self.processors, self.stop)
        return -(advantages * scores.logprobs).sum() / scores.mask.sum()


def train(name: str | None, steps: int) -> list[float]:
    if name is None:
        policy, tokenizer, rate = js.toy_pair()[0], js.ByteTokenizer(), 1e-4
    else:
        policy, tokenizer = js.load_model(name, dtype=jnp.float32), js.load_tokenizer(name)
        rate = 1e-5
    game, optimizer = Game(tokenizer, policy.eos), optax.adam(rate)

    @jax.jit
    def update(
        policy: js.PyTree, moments: optax.OptState, rollouts: js.Generation, rewards: js.AnyArray
    ) -> tuple[js.PyTree, optax.OptState]:
        changes, moments = optimizer.update(jax.grad(game.loss)(policy, rollouts, rewards), moments)
        return optax.apply_updates(policy, changes), moments

    moments, history = optimizer.init(policy), []  # pyright: ignore[reportArgumentType]
    for step in range(steps):
        rollouts, rewards = game.play(jax.random.key(step), policy)
        policy, moments = update(policy, moments, rollouts, rewards)
        history.append(float(rewards.mean()))
        text, speed = tokenizer.decode(rollouts.to_lists()[0]), rollouts.tokens_per_round
        print(f"step {step:2}  reward {history[-1]:.2f}  {speed:.1f} tokens a round  {text!r}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a policy to use a tool.")
    parser.add_argument("--model", help="a hub name or a folder; by default, the toy target")
    parser.add_argument("--steps", type=int, default=16)
    args = parser.parse_args()
    rewards = train(args.model, args.steps)
    assert np.mean(rewards[-4:]) > max(rewards[0], 0.8), "the policy did not learn to use the tool"
