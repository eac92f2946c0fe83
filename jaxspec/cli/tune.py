"""Time drafters on your prompts, and recommend one and its length, or none."""

import argparse
import sys

from jaxspec.cli import controls, drafters, models, prompts
from jaxspec.cli.prompt_file import read_prompts
from jaxspec.tuning.search import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    add = group.add_argument
    add("--prompts", required=True, metavar="FILE", help="a few typical ones, as for `generate`")
    prompts.add_arguments(group)
    add("--batch-size", type=int, default=1, metavar="N", help="as you will run them; default: 1")
    models.add_arguments(parser)
    drafters.add_arguments(parser, several=True)
    controls.add_arguments(parser, stop_strings=False)


def run(args: argparse.Namespace) -> int:
    entries = read_prompts(args.prompts, args.format)
    prompts.check_raw_applies(entries, args)
    models.prepare(args)
    key, params, tokenizer = controls.key(args.seed), controls.params(args), models.tokenizer(args)
    processors = controls.processors(args, tokenizer)
    for entry in entries:
        with prompts.naming_in_errors(entry, args):
            prompts.check(entry, args, tokenizer)
    if own := [name for name in prompts.SETTINGS if any(name in each.fields for each in entries)]:
        print(f"Every prompt runs under the flags, so these are ignored: {own}", file=sys.stderr)

    model, ids = models.load(args.model, args), []
    for entry in entries:
        with prompts.naming_in_errors(entry, args):
            ids.append(prompts.encode(entry, args, tokenizer, model.context_length))
    report = tune(
        key,
        model,
        ids,
        params,
        max_new_tokens=args.max_new_tokens,
        drafters=drafters.candidates(args, model, models.draft_loader(args, model, tokenizer)),
        batch_size=args.batch_size,
        processors=processors + controls.ban_unknown_ids(args, model, tokenizer),
        stop=controls.stop(args, model, tokenizer),
        verifier=args.verifier,
        backend=args.backend,
    )
    print(report)
    if report.drafter is not None:
        flags = [report.best.name, drafters.size_flag(report.drafter, args)]
        if args.verifier != "auto":
            flags.append(f"--verifier {args.verifier}")
        print("Flags for jaxspec generate:", *flags, "--batch-size", args.batch_size)
    return 0
