"""Train the byte-level toy target and its draft on Python's own manual and library."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", metavar="FOLDER", help="the folder that gets `target` and `draft`"
    )
    parser.add_argument("--steps", type=int, help="updates; the default is meant for a GPU")
    parser.add_argument("--batch-size", type=int, help="passages an update")
    parser.add_argument("--seed", type=int, help="for the first weights and the order of the text")


def run(args: argparse.Namespace) -> int:
    from jaxspec.training.toy import train_toy_pair  # Flax and Optax take a while to import.

    given = {name: getattr(args, name) for name in ("steps", "batch_size", "seed")}
    print(train_toy_pair(args.output, **{k: v for k, v in given.items() if v is not None}))
    return 0
