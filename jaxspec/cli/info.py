"""Show the versions, the device, and which backend runs and why."""

import argparse
import platform
from importlib import metadata

import jax

from jaxspec.ops import backend_info

_PACKAGES = (
    "jaxspec-decoding",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "huggingface_hub",
    "transformers",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no flags."""


def run(args: argparse.Namespace) -> int:
    facts = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    facts["devices"] = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    facts["backend"] = describe_backend()
    for name, value in facts.items():
        print(f"{name:<18}{value}")
    return 0


def describe_backend(backend: str = "auto") -> str:
    """The backend's name and the reason for it."""
    chosen = backend_info(backend)
    return f"{chosen.name} ({chosen.reason})"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
