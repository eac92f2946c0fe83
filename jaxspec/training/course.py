"""The loop that trains an EAGLE-3 or block drafter. The target's features are never stored."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxspec.checkpoints.weights import named_weights
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.model import Model
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import PyTree
from jaxspec.drafters.block import BlockDrafter
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.training import resuming
from jaxspec.training.config import TrainingConfig
from jaxspec.training.fit import check_loss, figures, rate_schedule
from jaxspec.training.guesses import Guess, Text
from jaxspec.training.learner import Learner, learn, lesson_for, practise, with_weights
from jaxspec.training.report import TrainingReport
from jaxspec.training.texts import Rows

_STEPS_A_CHECKPOINT = 100
_MOST_HELD_OUT_BATCHES = 32


@dataclass(frozen=True)
class Course:
    """A run, checked. Each step's batch follows from the seed and the step's number alone."""

    target: Model
    train: Rows
    held_out: Rows
    frequencies: np.ndarray
    config: TrainingConfig
    mesh: Mesh | None
    mesh_axis: str
    checkpoint: Path | None
    progress: bool | None

    @property
    def batch_size(self) -> int:
        devices = 1 if self.mesh is None else self.mesh.shape[self.mesh_axis]
        rows = max(1, self.config.batch_tokens // self.train.tokens.shape[1])
        return rows + -rows % devices

    @standard_promotion
    def fit(self, drafter: EagleDrafter | BlockDrafter) -> PyTree:
        config, schedule = self.config, rate_schedule(self.config)
        run = self._fingerprint(drafter)
        done, learner = self._resumed(run, Learner.start(drafter))
        steps = range(done + 1, config.steps + 1)
        options = {"desc": "Training", "total": config.steps, "initial": done, "unit": "step"}
        with progress_bar(self.progress)(**options) as bar:
            for step in steps:
                random = np.random.default_rng([config.seed, step])
                text = self.train.text(random.integers(len(self.train), size=self.batch_size))
                words, rate = _key_words(random), np.asarray(schedule(step - 1)).item()
                learner, loss = learn(words, learner, self.target, self._split(text), rate)
                check_loss(loss, step, config, bar)
                if self.checkpoint and (step % _STEPS_A_CHECKPOINT == 0 or step == config.steps):
                    resuming.store(self.checkpoint, run, step, (learner.weights, learner.optimizer))
                bar.update()
        return learner.drafter

    @standard_promotion
    def evaluate(self, drafter: EagleDrafter | BlockDrafter) -> TrainingReport:
        random, size = np.random.default_rng(self.config.seed), self.batch_size
        rows = random.permutation(len(self.held_out))[: _MOST_HELD_OUT_BATCHES * size]
        sums = []
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            text = self.held_out.text(np.resize(chosen, size))
            text.counts[len(chosen) :] = False
            words = _key_words(random)
            sums.append(jax.device_get(_measure(words, drafter, self.target, self._split(text))))
        *totals, counts = (np.sum(each, axis=0) for each in zip(*sums, strict=True))
        accuracy, sampled, divergence = ((each.T / np.maximum(counts, 1)).T for each in totals)
        share = min(self.config.steps * size / len(self.train), 1)
        read = round(share * self.train.num_counted)
        return TrainingReport(accuracy, sampled, divergence, read, int(counts[0]))

    def _fingerprint(self, drafter: EagleDrafter | BlockDrafter) -> str:
        network, config = drafter.network, replace(self.config, max_tokens=1)
        shapes = {name: leaf.shape for name, leaf in named_weights(network).items()}
        sizes = drafter.length, self.batch_size, getattr(network, "mask_token", None)
        about = network.profile, network.config, network.features, shapes, sizes, config
        return resuming.fingerprint(*about, self.frequencies, self.train.tokens[-1])

    def _resumed(self, run: str, learner: Learner) -> tuple[int, Learner]:
        done = 0
        if self.checkpoint is not None:
            first = learner.weights, learner.optimizer
            done, (weights, optimizer) = resuming.restore(self.checkpoint, run, first)
            learner = Learner(with_weights(learner.drafter, weights), weights, optimizer)
        whole = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        return done, jax.device_put(learner, whole)

    def _split(self, text: Text) -> Text:
        if self.mesh is None:
            return text
        return jax.device_put(text, NamedSharding(self.mesh, PartitionSpec(self.mesh_axis)))


def _key_words(random: np.random.Generator) -> Array:
    return jnp.asarray(random.integers(2**32, size=2, dtype=np.uint32))


@jit_on_mesh()
def _measure(
    words: Array, drafter: EagleDrafter | BlockDrafter, target: Model, text: Text
) -> list[Array]:
    """For each depth, the sums of the report's figures, and the number of drafts."""

    def sums(guess: Guess) -> list[Array]:
        each = figures(guess.wanted, guess.logprobs, is_sampled=True)
        counted = [jnp.where(guess.counts.T, figure.T, 0).T.sum((0, 1)) for figure in each]
        return [*counted, guess.counts.sum()]

    by_depth = practise(words, drafter, target, lesson_for(drafter, target, text), sums)
    return [jnp.stack(each) for each in zip(*by_depth, strict=True)]
