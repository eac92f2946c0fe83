"""Reads the sampling parameters that a checkpoint's publisher recommends."""

from jaxspec.checkpoints.checkpoint import (
    ADAPTER_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    CheckpointSource,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.lora import base_of
from jaxspec.checkpoints.settings import ConfigReader, warnings_about
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import PathLike

_FIELDS = ("temperature", "top_k", "top_p", "min_p")
# The defaults that `SamplingParams` cannot hold, and the value that turns each off.
_UNSUPPORTED = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
}


def load_sampling_params(name: PathLike, *, revision: str | None = None) -> SamplingParams:
    """The temperature, top-k, top-p and min-p of a checkpoint's `generation_config.json`.

    A filter that is not stated is off. The result is greedy if `do_sample` is false, or if nothing
    is said of sampling. It warns of a default that is no `SamplingParams`, such as a penalty.

    Args:
        name: A folder or a hub name, as for `load_model`. An adapter has its base's defaults.
        revision: A branch, tag or commit of a hub model.
    """
    files = (GENERATION_FILE, CONFIG_FILE)  # Older checkpoints keep the defaults in the second.
    source = CheckpointSource(name, revision)
    folder = source.folder
    if (folder / ADAPTER_FILE).is_file() and not any((folder / file).is_file() for file in files):
        folder = base_of(source).folder
    stated = read_json(folder / files[not (folder / GENERATION_FILE).is_file()])
    with warnings_about(name) as warnings, reading_config(name):
        settings = ConfigReader(stated, warnings)
        if others := [
            key for key, off in _UNSUPPORTED.items() if stated.get(key) not in (None, off)
        ]:
            warnings.append(
                f"its defaults include {', '.join(map(settings.describe, others))}, which "
                "SamplingParams cannot hold; see the processors, such as Penalties"
            )
        given = {key: stated[key] for key in _FIELDS if stated.get(key) is not None}
        for key in given:
            if isinstance(given[key], list):
                raise settings.refusal(key, "one number")
        samples = settings.flag("do_sample") if stated.get("do_sample") is not None else given
        params = SamplingParams(**given) if samples else SamplingParams(temperature=0)
    return params
