"""Compare the GPU kernels with their XLA implementations on this device, and time both."""

import argparse

import jax

from jaxspec.cli.info import describe_backend
from jaxspec.cli.kernel_check.compare import Finding, check_kernels
from jaxspec.ops import backend_info
from jaxspec.ops.backend import OPT_IN, KernelUnavailableError

_LINE = "{:<29}{:>11}{:>9}{:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch-size", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--vocab-size", type=int, default=151_936, metavar="N", help="default: %(default)s")
    dtypes = ("float32", "bfloat16", "float16")
    add("--dtype", choices=dtypes, default="float32", help="of the logits; default: %(default)s")


def run(args: argparse.Namespace) -> int:
    print(f"Device: {jax.devices()[0].device_kind}. Backend: {describe_backend()}.")
    try:
        findings = check_kernels(args.batch_size, args.vocab_size, args.dtype)
    except KernelUnavailableError as error:
        print(f"Nothing to check: {error.reason}. Every step runs on XLA.")
        return 0
    print(f"{args.batch_size} rows of {args.vocab_size:,} {args.dtype} logits. Compiling...")
    print(_LINE.format("Step", "Kernels, us", "XLA, us", "Speed-up", "Result"), flush=True)
    failed = False
    for finding in findings:
        print(_describe(finding), flush=True)
        failed |= finding.fault is not None
    if failed:
        print("The kernels FAILED on this device. Pass backend='xla', and please report this.")
    elif backend_info(vocab_size=args.vocab_size).name == "xla":
        print(f"The kernels passed. Set {OPT_IN}=1 for backend='auto' to take them.")
    else:
        print("The kernels passed, and backend='auto' takes them.")
    return int(failed)


def _describe(finding: Finding) -> str:
    times = "", "", ""
    if finding.seconds:
        kernel, xla = finding.seconds
        times = f"{1e6 * kernel:.0f}", f"{1e6 * xla:.0f}", f"{xla / kernel:.1f}"
    result = f"FAILED: {finding.fault}" if finding.fault else "agrees"
    result = f"skipped: {finding.skipped}" if finding.skipped else result
    return _LINE.format(finding.step, *times, result)
