"""Reads the rotary encoding from a transformers config, in any of its layouts."""

import math
from typing import NamedTuple

import numpy as np

from jaxspec.core.checks import positive
from jaxspec.models.checkpoints.settings import Settings, first_stated
from jaxspec.models.network.config import MAX_CONTEXT
from jaxspec.models.network.rotary import frequencies

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")


class Rope(NamedTuple):
    """The fields of a `TransformerConfig` that the rotary settings decide."""

    rope_theta: float
    context_length: int
    rope_scaling: tuple[float, ...] | None = None
    rope_magnitude: float = 1.0
    fixed_context: bool = False


def read_rope(settings: Settings, head_dim: int, positions: int) -> Rope:
    """The encoding of a model whose `max_position_embeddings` is `positions`."""
    rope, theta = _section_and_base(settings)
    section, key = first_stated((rope, "rope_type"), (rope, "type"))
    kind = "default" if section.get(key) is None else section.choice(key, _KINDS)
    if kind in ("default", "dynamic"):
        if kind == "dynamic":
            # It acts only past `positions`, where it would change the keys that are cached.
            rope.number("factor")
        for section in (settings, rope):
            section.accept(_ORIGINAL, positions)
        result = Rope(theta, positions, fixed_context=kind == "dynamic")
    else:
        section, key = first_stated((settings, _ORIGINAL), (rope, _ORIGINAL))
        result = _scaled(rope, kind, theta, head_dim, positions, section.size(key, positions))
    rope.report_unread()
    return result


def _section_and_base(settings: Settings) -> tuple[Settings, float]:
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    for section in (settings, old, new):
        if section.get("partial_rotary_factor") not in (None, 1):
            raise section.refusal("partial_rotary_factor", "1.0")
    for section in (old, new):
        for key in ("full_attention", "sliding_attention"):
            if key in section.stated:
                raise section.refusal(key, "absent, as all layers share one rotary encoding")
    # transformers drops `rope_parameters` whole for `rope_scaling`, and with it the trained base.
    rope = old if old.stated else new
    places = [
        (place, "rope_theta") for place in (rope, settings, new) if "rope_theta" in place.stated
    ]
    theta = first_stated(*places)[0].number("rope_theta") if places else 10_000.0
    if old.stated and new.stated and old.stated != new.stated:
        settings.doubts.append(
            "its config states both rope_scaling and rope_parameters; rope_scaling is used, with "
            f"a rope_theta of {theta}"
        )
    return rope, theta


def _scaled(
    rope: Settings, kind: str, theta: float, head_dim: int, positions: int, original: int
) -> Rope:
    """Each kind slows the frequencies by a factor, but spares a share of the fast ones."""
    stated = rope.get("factor")
    is_implied = kind == "yarn" and stated is None
    factor = positions / original if is_implied else positive("the rope factor", stated)
    spared, magnitude = np.zeros(head_dim // 2), 1.0
    context_length = max(positions, int(min(original * factor, MAX_CONTEXT)))
    if kind == "yarn":
        spared, magnitude = _yarn_spared(rope, theta, head_dim, original), _yarn_gain(rope, factor)
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = frequencies(theta, head_dim) * original / (2 * math.pi)
        spared = np.interp(turns, [low, max(low, high)], [0, 1])
        if positions > original:  # Llama 3 states the length that it was then trained to.
            context_length = positions
    return Rope(theta, context_length, tuple(spared + (1 - spared) / factor), magnitude)


def _yarn_spared(rope: Settings, theta: float, head_dim: int, original: int) -> np.ndarray:
    def index_making(key: str, default: float) -> float:
        turns = rope.number(key) if rope.get(key) else default
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), theta)

    if theta == 1:
        raise ValueError("rope_theta must not be 1 with yarn scaling")
    first, last = index_making("beta_fast", 32), index_making("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_gain(rope: Settings, factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if rope.stated.get("mscale") and rope.stated.get("mscale_all_dim"):
        default = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    else:  # One without the other is ignored, which matters unless it states the default.
        rope.accept("mscale", 1)
        rope.accept("mscale_all_dim", 0)
        default = gain(1)
    return default if rope.get("attention_factor") is None else rope.number("attention_factor")
