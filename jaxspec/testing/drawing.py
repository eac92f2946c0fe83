"""Draws a batch of cases many times over, from one prefill."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Array

from jaxspec.core.drafter import Drafter
from jaxspec.core.keys import request_keys
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.stop import Stop
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.generate import decode
from jaxspec.decoding.start import init
from jaxspec.processors.penalties import Penalties
from jaxspec.testing.enumeration import Case

CAPACITY = 16
"""Room for new tokens. All batches have the same, so that they share one compilation."""


@dataclass
class Sampler:
    """The code under test, and how many of its drafts have been accepted so far."""

    target: Model
    drafter: Drafter
    verifier: Verifier | str
    key: Array
    num_accepted: int = 0

    def draw(self, rows: list[Case], repeats: int = 1) -> np.ndarray:
        """New tokens, `[repeats, rows, CAPACITY]`, each time with fresh keys."""
        prompts, lengths, *params, frequency = zip(*rows, strict=True)
        parts = {"drafter": self.drafter, "processors": [Penalties(frequency=frequency)]}
        state = init(
            self.key,
            self.target,
            [list(prompt) for prompt in prompts],
            SamplingParams(*params),
            max_new_tokens=lengths,
            stop=Stop(eos=[]),
            capacity=CAPACITY,
            **parts,
        )
        batches = []
        for _ in range(repeats):
            self.key, key = jax.random.split(self.key)
            fresh = replace(state, keys=request_keys(key, len(rows)))
            output = decode(fresh, self.target, verifier=self.verifier, **parts).output
            self.num_accepted += int(np.asarray(output.stats.accepted_by_depth).sum())
            batches.append(output.tokens)
        return np.stack(batches)
