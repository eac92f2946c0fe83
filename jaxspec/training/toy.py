"""Trains the toy pair."""

from dataclasses import replace
from pathlib import Path

from jax.sharding import Mesh

from jaxspec.checkpoints.saving import check_replaceable, save_model
from jaxspec.core.checks import static_int
from jaxspec.core.types import IntLike, PathLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.training.corpus import python_corpus
from jaxspec.training.pair import PairReport, Recipe, train_pair

TARGET = TransformerConfig(
    vocab_size=256,
    context_length=512,
    width=192,
    num_layers=6,
    num_heads=6,
    num_kv_heads=2,
    mlp_width=448,
    qk_norm=True,
)
# Two layers are the fewest that can copy from earlier in the text.
DRAFT = replace(TARGET, width=64, num_layers=2, num_heads=2, num_kv_heads=1, mlp_width=256)
STEPS = 1500
BATCH_SIZE = 32
_LEARNING_RATE = 2e-3
_NAMES = ("target", "draft")


def train_toy_pair(
    output: PathLike,
    steps: IntLike = STEPS,
    seed: IntLike = 0,
    *,
    batch_size: IntLike = BATCH_SIZE,
    mesh: Mesh | None = None,
    mesh_axis: str = "data",
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> PairReport:
    """Trains a byte-level target on Python's manual and library, and distils a draft from it.

    `mesh`, `mesh_axis` and `checkpoint` are as in `train_eagle`.

    Args:
        output: A folder. The models go to its `target` and `draft`, in float16.
        steps: The number of updates. The default is meant for a GPU.
        seed: Decides the first weights and the order of the text.
        batch_size: The number of 512-byte passages an update.
        progress: Whether to show a progress bar; if None, only on a terminal or in a notebook.
    """
    steps = static_int("steps", steps, 1, 2**31 - 1)
    batch_size = static_int("batch_size", batch_size, 1)
    seed = static_int("seed", seed, 0, 2**32 - 1)
    folders = [Path(output).expanduser() / name for name in _NAMES]
    for folder in folders:  # A bad path should fail before the training, not after it.
        check_replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)

    recipe = Recipe(TARGET, DRAFT, steps, batch_size, _LEARNING_RATE)
    pair, report = train_pair(
        recipe,
        python_corpus(),
        seed,
        progress,
        mesh=mesh,
        mesh_axis=mesh_axis,
        checkpoint=checkpoint,
    )
    for model, folder in zip(pair, folders, strict=True):
        save_model(model, folder, dtype="float16")
    return report
