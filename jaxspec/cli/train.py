"""Train EAGLE-3, DSpark, Medusa heads, a recurrent head or a draft model for a target."""

import argparse
import math
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxspec.cli import models, prompts
from jaxspec.cli.counts import count
from jaxspec.cli.prompt_file import Entry, read_prompts
from jaxspec.core.checks import FLOAT_DTYPES
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.types import PyTree
from jaxspec.drafters.model import ModelDrafter
from jaxspec.training.config import USUAL_RATE, TrainingConfig
from jaxspec.training.corpus import python_corpus

# A tokenizer needs about 200 bytes for each character that it is given at once.
_CHARACTERS_A_CALL = 2**20
# The flags that shape each kind, and the arguments that they become.
_SHAPES = {
    "medusa": {"depth": "num_heads", "width": "mlp_width"},
    "recurrent": {"depth": "length", "width": "mlp_width", "layers": "num_layers"},
    "draft": {"width": "width", "layers": "num_layers"},
    "eagle": {"depth": "length", "width": "mlp_width", "layers": "num_layers"},
    "block": {"depth": "length", "width": "mlp_width", "layers": "num_layers"},
}
_NETWORKS = ("eagle", "block")
RUN_FOLDER = "jaxspec-unfinished-run"
"""The folder, inside the output, in which a run is stored until it ends."""
_DATE_FILE = "jaxspec-date"
_SETTINGS = {
    "steps": "updates",
    "learning_rate": "at its peak, and unless given less for a wide eagle or block",
    "batch_tokens": "positions an update",
    "passage_length": "tokens that the target reads together",
    "max_tokens": "how much of the text to use",
    "seed": "for the first weights and the order of the text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=_SHAPES, help="what to train")
    add("output", metavar="FOLDER", help="the folder to write it in")
    add("--save-dtype", choices=FLOAT_DTYPES, default="float32", help="default: float32")

    group = parser.add_argument_group("text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--text", nargs="+", metavar="FILE", help="UTF-8; default: Python's manual and library")
    add("--prompts", metavar="FILE", help="train on the target's answers to these")
    prompts.add_arguments(group)

    models.add_target_arguments(parser)
    add = parser.add_argument_group("shape").add_argument
    add(
        "--depth",
        type=count(1, MAX_DEPTH),
        metavar="N",
        help="drafts in a row; default: 4 for heads, 7 for eagle and block",
    )
    add("--width", type=count(1), metavar="N", help="of the MLPs, or of the draft model")
    add(
        "--layers",
        type=count(1),
        metavar="N",
        help="of all but Medusa; default: 1 for eagle, 2 to 5 for block, else 2",
    )

    add = parser.add_argument_group("training").add_argument
    for name, about in _SETTINGS.items():
        default = USUAL_RATE if name == "learning_rate" else getattr(TrainingConfig, name)
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=type(default), metavar="N", help=f"{about}; default: {default}")


def run(args: argparse.Namespace) -> int:
    # Flax and Optax take a while to import.
    from jaxspec.drafters.loading import check_can_save, save_drafter, with_heads
    from jaxspec.training import distil, networks
    from jaxspec.training.resuming import remove_run

    # Whatever can be refused is refused before the training.
    start, output = time.perf_counter(), Path(args.output).expanduser()
    settings = {name: getattr(args, name) for name in _SETTINGS}
    config = TrainingConfig(**{k: v for k, v in settings.items() if v is not None})
    options: PyTree = _shape(args)
    _check_flags(args, output)
    check_can_save(args.kind, output)
    models.pin_commit(args)
    # Some templates print the date, and a run that is resumed on another day needs the same ids.
    date_file = output / RUN_FOLDER / _DATE_FILE
    if date_file.is_file():
        args.date = date_file.read_text()
    questions = None if args.prompts is None else _read_prompts(args, config.passage_length)
    tokens, held_out = _read_text(args) if questions is None else (None, None)
    target = models.read(args.model, args)
    date_file.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output).close()
    if not date_file.is_file():
        date_file.write_text(args.date)

    train, as_drafter = {
        "draft": (distil.train_draft, ModelDrafter),
        "medusa": (distil.train_medusa, with_heads),
        "recurrent": (distil.train_recurrent, with_heads),
        "eagle": (networks.train_eagle, lambda drafter: drafter),
        "block": (networks.train_block, lambda drafter: drafter),
    }[args.kind]
    if args.kind == "draft":
        options = {"draft": distil.small_draft(target, **options)}
    options |= {"prompts": questions, "held_out": held_out, "checkpoint": output / RUN_FOLDER}
    trained, report = train(target, tokens, config, mesh=data_mesh(), **options)
    name = args.model if args.kind in _NETWORKS and args.model != models.TOY else None
    save_drafter(as_drafter(trained), output, dtype=args.save_dtype, target_name=name)
    date_file.unlink()
    remove_run(output / RUN_FOLDER)
    print(f"{report}\nWrote {output} after {time.perf_counter() - start:.0f} s.")
    return 0


def data_mesh(batch_size: int = 0) -> Mesh | None:
    """A mesh of all the devices, or of as many as divide `batch_size`. None if that is one."""
    size = math.gcd(jax.device_count(), batch_size)
    return jax.make_mesh((size,), ("data",), devices=jax.devices()[:size]) if size > 1 else None


def _shape(args: argparse.Namespace) -> dict[str, int]:
    given = {flag: getattr(args, flag) for flag in ("depth", "width", "layers")}
    given = {flag: value for flag, value in given.items() if value is not None}
    if unused := given.keys() - _SHAPES[args.kind].keys():
        raise ValueError(f"--{unused.pop()} does not apply to {args.kind}")
    return {_SHAPES[args.kind][flag]: value for flag, value in given.items()}


def _check_flags(args: argparse.Namespace, output: Path) -> None:
    for flag, name in (("--model", args.model), ("--adapter", args.adapter)):
        if name is not None and Path(name).expanduser().resolve() == output.resolve():
            raise ValueError(f"the output must not be the folder of {flag}; got {args.output}")
    if args.max_tokens is not None and args.kind in _NETWORKS:
        raise ValueError(f"--max-tokens does not apply to {args.kind}, which stores no states")
    if args.prompts is None and (args.system is not None or args.raw or args.format != "auto"):
        raise ValueError("--system, --raw and --format need --prompts")


def _read_prompts(args: argparse.Namespace, passage_length: int) -> list[list[int]]:
    entries, tokenizer = read_prompts(args.prompts, args.format), models.tokenizer(args)
    prompts.check_raw_applies(entries, args)

    def encode(entry: Entry) -> list[int]:
        with prompts.naming_in_errors(entry, args):
            prompts.check(entry, args, tokenizer)
            ids = prompts.encode(entry, args, tokenizer, None)
            if not 0 < len(ids) < passage_length:
                raise ValueError(
                    f"a prompt must have from 1 to {passage_length - 1} tokens, to leave room for "
                    f"an answer; got {len(ids)}. Raise --passage-length"
                )
            return ids

    return [encode(entry) for entry in entries]


def _read_text(args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids to train on, and those to measure on if the text comes with its own."""
    documents = [_read_file(Path(name)) for name in args.text or ()]
    tokenizer = models.tokenizer(args)
    if documents:
        return _encode(documents, tokenizer), None
    train, held_out = (part.tobytes().decode(errors="replace") for part in python_corpus())
    return _encode([train], tokenizer), _encode([held_out], tokenizer)


def _encode(documents: list[str], tokenizer: models.LoadedTokenizer) -> np.ndarray:
    pieces = (
        text[start : start + _CHARACTERS_A_CALL]
        for text in documents
        for start in range(0, len(text) or 1, _CHARACTERS_A_CALL)
    )
    return np.concatenate([np.array(tokenizer.encode(piece), np.int32) for piece in pieces])


def _read_file(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"--text must be UTF-8; {path} is not, at byte {error.start}") from error
