"""Train EAGLE-3, DSpark, Medusa heads, a recurrent head or a draft model for a target."""

import argparse
import shutil
import tempfile
import time
from dataclasses import fields
from pathlib import Path

import jax
import numpy as np

from jaxspec.cli import models, prompts
from jaxspec.cli.counts import count
from jaxspec.cli.prompt_file import Entry, read_prompts
from jaxspec.core.checks import FLOAT_DTYPES
from jaxspec.core.limits import MAX_DEPTH
from jaxspec.core.types import PyTree
from jaxspec.training.config import TrainingConfig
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
_RUN = "jaxspec-unfinished-run"  # Inside the output. It is removed, so it needs its own name.
_SETTINGS = {
    "steps": "updates",
    "learning_rate": "at its peak; unless given, less for a wide eagle or block",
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
    add("--prompts", metavar="FILE", help="for eagle and block: the target answers these")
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
    for field in fields(TrainingConfig):
        flag, about = f"--{field.name.replace('_', '-')}", _SETTINGS[field.name]
        kind, default = type(field.default), field.default
        add(flag, type=kind, default=default, metavar="N", help=f"{about}; default: {default}")


def run(args: argparse.Namespace) -> int:
    # Flax and Optax take a while to import.
    from jaxspec.checkpoints import head_files
    from jaxspec.checkpoints import saving as model_files
    from jaxspec.checkpoints.drafters import saving as drafter_files
    from jaxspec.drafters.loading import save_drafter
    from jaxspec.training import distil, networks

    # Whatever can be refused is refused before the training.
    start, output = time.perf_counter(), Path(args.output).expanduser()
    config = TrainingConfig(**{name: getattr(args, name) for name in _SETTINGS})
    shape = _shape(args)
    if Path(args.model).expanduser().resolve() == output.resolve():
        raise ValueError(f"the output must not be the folder of --model; got {args.output}")
    _check_text_flags(args)
    formats = {"draft": model_files} | dict.fromkeys(_NETWORKS, drafter_files)
    formats.get(args.kind, head_files).check_replaceable(output)
    questions = None if args.prompts is None else _read_prompts(args, config.passage_length)
    tokens, held_out = _read_text(args) if questions is None else (None, None)
    target = models.read(args.model, args)
    output.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=output).close()

    if args.kind in _NETWORKS:
        train = networks.train_eagle if args.kind == "eagle" else networks.train_block
        options: PyTree = {"prompts": questions, "held_out": held_out, **shape}
        mesh = jax.make_mesh((jax.device_count(),), ("data",)) if jax.device_count() > 1 else None
        drafter, report = train(
            target, tokens, config, mesh=mesh, checkpoint=output / _RUN, **options
        )
        name = None if args.model == models.TOY else args.model
        save_drafter(drafter, output, dtype=args.save_dtype, target_name=name)
        shutil.rmtree(output / _RUN)
    elif args.kind == "draft":
        assert tokens is not None
        draft = distil.small_draft(target, **shape)
        draft, report = distil.train_draft(target, tokens, config, draft=draft, held_out=held_out)
        model_files.save_model(draft, output, dtype=args.save_dtype)
    else:
        assert tokens is not None
        train = distil.train_medusa if args.kind == "medusa" else distil.train_recurrent
        heads, report = train(target, tokens, config, held_out=held_out, progress=None, **shape)
        head_files.save_heads(heads, output, dtype=args.save_dtype)
    print(f"{report}\nWrote {output} after {time.perf_counter() - start:.0f} s.")
    return 0


def _shape(args: argparse.Namespace) -> dict[str, int]:
    given = {flag: getattr(args, flag) for flag in ("depth", "width", "layers")}
    given = {flag: value for flag, value in given.items() if value is not None}
    if unused := given.keys() - _SHAPES[args.kind].keys():
        raise ValueError(f"--{unused.pop()} does not apply to {args.kind}")
    return {_SHAPES[args.kind][flag]: value for flag, value in given.items()}


def _check_text_flags(args: argparse.Namespace) -> None:
    if args.max_tokens != TrainingConfig.max_tokens and args.kind in _NETWORKS:
        raise ValueError(f"--max-tokens does not apply to {args.kind}, which stores no states")
    if args.prompts is not None and args.kind not in _NETWORKS:
        raise ValueError(f"--prompts does not apply to {args.kind}")
    if args.prompts is None and (args.system is not None or args.raw or args.format != "auto"):
        raise ValueError("--system, --raw and --format need --prompts")


def _read_prompts(args: argparse.Namespace, passage_length: int) -> list[list[int]]:
    entries, tokenizer = read_prompts(args.prompts, args.format), models.tokenizer(args)

    def encode(entry: Entry) -> list[int]:
        with prompts.blaming(entry, args):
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
