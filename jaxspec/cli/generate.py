"""Continue a prompt, or each prompt of a file, with a model and optionally a draft."""

import argparse
import sys
from dataclasses import replace
from itertools import product

from jaxspec.cli import controls, drafters, models, prompts
from jaxspec.cli.counts import count
from jaxspec.cli.interrupts import stopping_at_once
from jaxspec.cli.models import LoadedTokenizer
from jaxspec.cli.output_file import open_output
from jaxspec.cli.printing import print_json_lines, print_text
from jaxspec.cli.prompt_file import Entry, read_prompts
from jaxspec.decoding.stream import stream
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request

_FIELDS = ("id", "prompt", "messages", *prompts.SETTINGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", help="the text to answer or continue")
    add("--prompts", metavar="FILE", help="text, one prompt a line, or JSON Lines; - for stdin")

    models.add_arguments(parser)
    group = parser.add_argument_group("input and output")
    prompts.add_arguments(group)
    add = group.add_argument
    add("--json", action="store_true", help="write JSON Lines; --prompts and the next four do too")
    add("--output", metavar="FILE", help="write there; the same command resumes a broken run")
    add("--num-samples", type=count(1), default=1, metavar="N", help="results for each prompt")
    add("--logprobs", action="store_true", help="give each token's log-prob")
    add("--top-logprobs", type=count(0), default=0, metavar="N", help="and its N best alternatives")
    add(
        "--batch-size", type=count(1), metavar="N", help="samples at a time; default: by the device"
    )

    drafters.add_arguments(parser)
    controls.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with stopping_at_once(_how_to_resume(args), owns_process=args.owns_process):
        return _run(args)


def _how_to_resume(args: argparse.Namespace) -> str:
    if args.output not in (None, "-"):
        return f"jaxspec generate: interrupted. Run the same command again to finish {args.output}"
    if args.prompts is not None:
        return "jaxspec generate: interrupted. With --output FILE, a run can be resumed"
    return ""


def _run(args: argparse.Namespace) -> int:
    # Whatever can be refused is refused before the weights are read.
    if args.prompts is not None:
        entries = read_prompts(args.prompts, args.format)
    elif args.format == "auto":
        entries = [Entry("line 1", {"prompt": args.prompt})]
    else:
        raise ValueError("--format needs --prompts")
    models.prepare(args)
    key, params = controls.key(args.seed), controls.params(args)

    with open_output(args, entries) as output:
        args = argparse.Namespace(**vars(args) | output.defaults)
        tokenizer = models.tokenizer(args)
        requests = [_without_ids(entry, args, tokenizer) for entry in entries]
        processors = controls.processors(args, tokenizer)
        if not output.done:
            prompts.check_raw_applies(entries, args)
        model = models.load(args.model, args)
        drafter = drafters.from_arguments(args, model, models.draft_loader(args, model, tokenizer))
        output.begin(model, drafter, tokenizer)
        if output.done:
            total = len(entries) * args.num_samples
            print(f"{args.output} has {len(output.done)} of {total} results.", file=sys.stderr)
            if output.done.issuperset(product(range(len(entries)), range(args.num_samples))):
                return _status(output.failures)
        options = {
            "max_new_tokens": args.max_new_tokens,
            "drafter": drafter,
            "processors": processors + controls.ban_unknown_ids(args, model, tokenizer),
            "stop": controls.stop(args, model, tokenizer),
            "verifier": args.verifier,
            "backend": args.backend,
            "tokenizer": tokenizer,
            "stop_strings": args.stop,
        }
        wants_details = args.logprobs or args.top_logprobs or args.num_samples != 1
        if args.prompts is None and not (args.json or args.output or wants_details):
            ids = prompts.encode(entries[0], args, tokenizer, model.context_length)
            print_text(stream(key, model, [ids], params, **options))
            return 0

        if unused := {name for entry in entries for name in entry.fields}.difference(_FIELDS):
            print(f"Not settings, so only copied to the output: {sorted(unused)}", file=sys.stderr)
        errors = {}  # These requests stay empty, so that the others keep their index.
        for index, entry in enumerate(entries):
            try:
                ids = prompts.encode(entry, args, tokenizer, model.context_length)
                requests[index] = replace(requests[index], prompt=ids)
            except ValueError as error:
                errors[index] = str(error)
        completions = generate_many(
            key,
            model,
            requests,
            params,
            batch_size=args.batch_size,
            num_samples=args.num_samples,
            logprobs=args.logprobs,
            top_logprobs=args.top_logprobs,
            on_invalid="flag",
            skip=output.done,
            **options,
        )
        explained = (replace(c, error=errors.get(c.index, c.error)) for c in completions)
        return _status(output.failures + print_json_lines(explained, entries, output.file))


def _without_ids(entry: Entry, args: argparse.Namespace, tokenizer: LoadedTokenizer) -> Request:
    """A request with the entry's settings. Its prompt is encoded once the model is loaded."""
    with prompts.naming_in_errors(entry, args):
        prompts.check(entry, args, tokenizer)
        own = prompts.settings(entry)
        changes = {name: own[name] for name in prompts.SAMPLING if name in own}
        return Request(
            [],
            params=controls.params(args).replace(**changes) if changes else None,
            max_new_tokens=own.get("max_new_tokens"),
            stop_strings=own.get("stop"),
        )


def _status(failures: list[str]) -> int:
    if failures:
        raise ValueError(f"{len(failures)} failed; the first, {failures[0]}")
    return 0
