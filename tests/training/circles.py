"""A target that counts in a circle, and small drafters that learn it in full."""

import functools

import numpy as np

import jaxspec as js
from tests.tables import table_model

VOCAB = 8


def circle(step):
    """Counts round and round in steps of that size."""
    return table_model(6.0 * np.roll(np.eye(VOCAB), step, axis=1))


TARGET = circle(1)
TEXT = (np.arange(40)[:, None] + np.arange(16)).ravel() % VOCAB  # Passages start anywhere.
CONFIG = js.TrainingConfig(steps=120, learning_rate=0.02, batch_tokens=32, passage_length=16)
_SHAPE = {"length": 2, "num_layers": 1, "target_layers": [0, -1]}
TRAINERS = {
    "eagle": functools.partial(js.train_eagle, **_SHAPE),
    "block": functools.partial(js.train_block, **_SHAPE, markov_rank=4),
    "recurrent": functools.partial(js.train_recurrent, length=2, num_layers=1),
}


@functools.cache
def trained(kind):
    return TRAINERS[kind](TARGET, TEXT, CONFIG)
