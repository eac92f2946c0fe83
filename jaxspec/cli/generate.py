"""Continue a prompt, or each prompt of a file, with a model and optionally a draft."""

import argparse
import sys
import time
from typing import Any

from jaxspec.cli import controls, drafters, json_lines, models, prompts
from jaxspec.cli.prompt_file import Entry, read_prompts
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.many import generate_many
from jaxspec.decoding.requests import Request
from jaxspec.decoding.stream import stream

_FIELDS = ("id", "prompt", "messages", *prompts.SETTINGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", help="the text to answer or continue")
    add("--prompts", metavar="FILE", help="text, one prompt a line, or JSON Lines; - for stdin")

    models.add_arguments(parser)
    group = parser.add_argument_group("input and output")
    prompts.add_arguments(group)
    add = group.add_argument
    add("--json", action="store_true", help="write JSON Lines; --prompts and the next three do too")
    add("--num-samples", type=int, default=1, metavar="N", help="results for each prompt")
    add("--logprobs", action="store_true", help="give each token's log-prob")
    add("--top-logprobs", type=int, default=0, metavar="N", help="and its N best alternatives")
    add("--batch-size", type=int, default=8, metavar="N", help="prompts at a time; default: 8")

    drafters.add_arguments(parser)
    controls.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Whatever can be refused is refused before the weights are read.
    if args.prompts is None:
        entries = [Entry(1, {"prompt": args.prompt})]
    else:
        entries = read_prompts(args.prompts, args.format)
    models.check(args)
    key, params = controls.key(args.seed), controls.params(args)
    tokenizer = models.tokenizer(args)
    requests = [_request(entry, args, tokenizer) for entry in entries]
    options = {
        "max_new_tokens": args.max_new_tokens,
        "processors": controls.processors(args, tokenizer),
        "stop": controls.stop(args),
        "verifier": args.verifier,
        "backend": args.backend,
        "tokenizer": tokenizer,
        "stop_strings": args.stop,
    }
    model = models.load(args.model, args)
    options["drafter"] = drafters.from_arguments(
        args, model, lambda name: models.load(name, args, is_draft=True)
    )

    wants_details = args.logprobs or args.top_logprobs or args.num_samples != 1
    if args.prompts is None and not (args.json or wants_details):
        return _print_text(stream(key, model, [requests[0].prompt], params, **options))
    unused = {name for entry in entries for name in entry.fields}.difference(_FIELDS)
    if unused:
        print(f"Not settings, so only copied to the output: {sorted(unused)}", file=sys.stderr)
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
        **options,
    )
    return json_lines.write(completions, entries)


def _request(entry: Entry, args: argparse.Namespace, tokenizer: Any) -> Request:
    fields = {name: value for name, value in entry.fields.items() if value is not None}
    with prompts.blaming(entry, args):
        changes = {name: fields[name] for name in prompts.SAMPLING if name in fields}
        return Request(
            prompts.encode(entry, args, tokenizer),
            params=controls.params(args).replace(**changes) if changes else None,
            max_new_tokens=fields.get("max_new_tokens"),
            stop_strings=fields.get("stop"),
        )


def _print_text(chunks: Any) -> int:
    """Streams the text to standard output, and a summary to standard error."""
    first = last = next(chunks)
    print(first.text, end="", flush=True)
    start = time.perf_counter()  # The first round also compiles and prefills.
    for last in chunks:
        print(last.text, end="", flush=True)
    seconds = time.perf_counter() - start
    print(flush=True)
    if last.finish_reason == FinishReason.INVALID:
        raise ValueError("the logits held a NaN, or every token was banned")
    output, count = last.output, int(last.output.lengths[0])
    facts = [f"{count} tokens", f"ended by {last.finish_reason.name}"]
    if output.stats.reached_by_depth.size:
        facts.append(f"{float(output.tokens_per_round):.2f} tokens a round")
        facts.append(f"{float(output.stats.acceptance_rate):.0%} of drafts accepted")
    if last is not first:
        facts.append(f"{(count - len(first.tokens)) / seconds:.1f} tokens/s")
    print(f"[{', '.join(facts)}]", file=sys.stderr)
    return 0
