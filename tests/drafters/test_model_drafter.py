import jax
import numpy as np
import pytest

import jaxspec as js
from tests.tables import VOCAB, table_model

# The target goes round 0, 1, 2, 3, 4. Its padding columns would win if they were read.
SUCCESSOR = 9.0 * np.eye(VOCAB)[[1, 2, 3, 4, 0]]
TARGET = table_model(np.pad(SUCCESSOR, (0, 3), constant_values=20), vocab_size=VOCAB)


def bigram(table, tokens):
    return table.at[tokens].get(mode="fill")  # NaN at an id that the table lacks.


@pytest.mark.parametrize(
    ("draft", "rounds"),
    [
        # It lacks id 4, which is never drafted, and has padding of another width.
        (
            js.FunctionModel(
                bigram, 4, jax.numpy.pad(SUCCESSOR[:4, :4], ((0, 0), (0, 2)), constant_values=20)
            ),
            7,
        ),
        # Its extra ids are never drafted.
        (table_model(np.pad(SUCCESSOR, (0, 2), constant_values=20)), 4),
    ],
    ids=["fewer ids", "more ids"],
)
def test_a_draft_with_another_vocabulary(draft, rounds):
    out = js.generate(
        jax.random.key(0),
        TARGET,
        [[4, 0]],
        js.SamplingParams(0),
        max_new_tokens=11,
        drafter=js.ModelDrafter(draft, length=2),
        verifier="match",
    )
    assert out.to_lists() == [[1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]]
    assert out.stats.rounds.tolist() == [rounds]
