"""Train the byte-level toy target and its draft on Python's own manual and library."""

import argparse
from pathlib import Path

from jaxspec.cli.train import RUN_FOLDER, data_mesh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", metavar="FOLDER", help="the folder that gets `target` and `draft`"
    )
    parser.add_argument("--steps", type=int, help="updates; the default is meant for a GPU")
    parser.add_argument("--batch-size", type=int, help="passages an update")
    parser.add_argument("--seed", type=int, help="for the first weights and the order of the text")


def run(args: argparse.Namespace) -> int:
    # Flax and Optax take a while to import.
    from jaxspec.training.resuming import remove_run
    from jaxspec.training.toy import BATCH_SIZE, train_toy_pair

    flags = {name: getattr(args, name) for name in ("steps", "batch_size", "seed")}
    given = {name: value for name, value in flags.items() if value is not None}
    mesh, stored = (
        data_mesh(args.batch_size or BATCH_SIZE),
        Path(args.output, RUN_FOLDER).expanduser(),
    )
    print(train_toy_pair(args.output, mesh=mesh, checkpoint=stored, **given))
    remove_run(stored)
    return 0
