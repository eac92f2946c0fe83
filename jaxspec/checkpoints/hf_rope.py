"""Reads the rotary encoding from a transformers config, in any of its layouts."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxspec.checkpoints.architectures.architecture import Architecture
from jaxspec.checkpoints.architectures.common import FULL, SLIDING
from jaxspec.checkpoints.settings import ConfigReader, first_stated
from jaxspec.core.checks import positive
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import MAX_CONTEXT, AttentionConfig, DeltaNetConfig
from jaxspec.models.network.rotary import frequencies

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"
_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


class _Rope(NamedTuple):
    """The fields of a `TransformerConfig` that the rotary settings decide."""

    rope_theta: float
    context_length: int
    rope_scaling: tuple[float, ...] | None = None
    rope_magnitude: float = 1.0
    fixed_context: bool = False


def with_rope(
    config: TransformerConfig,
    settings: ConfigReader,
    architecture: Architecture,
    wanted: int | None,
) -> TransformerConfig:
    """`config` with the stated encoding in each layer that has one, for a `wanted` context."""
    if config.rope_theta is None:
        return config
    ropes: dict[tuple[bool, int], _Rope] = {}

    @functools.cache
    def encode(
        mixer: AttentionConfig | DeltaNetConfig, slides: bool
    ) -> AttentionConfig | DeltaNetConfig:
        if isinstance(mixer, DeltaNetConfig) or mixer.rope_theta is None:
            return mixer
        kind = slides and architecture.local_theta is not None, mixer.head_dim
        if kind not in ropes:
            ropes[kind] = _read(settings, architecture, *kind, config.context_length, wanted)
        theta, _, scaling, magnitude, _ = ropes[kind]
        return replace(mixer, rope_theta=theta, rope_scaling=scaling, rope_magnitude=magnitude)

    plain = config.mixers or [config.attention] * config.num_layers
    mixers = list(map(encode, plain, map(bool, config.windows)))
    encode(config.attention, slides=False)
    if architecture.local_theta:
        settings.get(architecture.local_theta)  # Even if no layer has a window.
    overall = ropes[False, config.head_dim]._replace(
        context_length=min(rope.context_length for rope in ropes.values()),
        fixed_context=any(rope.fixed_context for rope in ropes.values()),
    )
    config = replace(config, **overall._asdict(), mixers=None)
    return config if set(mixers) == {config.attention} else replace(config, mixers=mixers)


def _read(
    settings: ConfigReader,
    architecture: Architecture,
    is_local: bool,
    head_dim: int,
    positions: int,
    wanted: int | None,
) -> _Rope:
    """One kind of layer's encoding, in a model whose `max_position_embeddings` is `positions`."""
    rope, theta = _section_and_base(settings, architecture, is_local)
    kind = _kind(rope, architecture)
    pairs = _rotated_pairs(settings, rope, head_dim, architecture.partial_rotary, kind)
    # Frequencies are spread over the part of a head that rotates, unless they are proportional.
    span = head_dim if kind == "proportional" else 2 * pairs
    if kind in ("default", "dynamic", "proportional"):
        if kind == "dynamic":
            # Dynamic scaling acts only past `positions`, where it would change cached keys.
            rope.number("factor")
        for section in (settings, rope):
            section.accept(_ORIGINAL, positions)
        scaling = (1 / rope.number("factor", 1),) * pairs if kind == "proportional" else None
        result = _Rope(theta, positions, scaling, fixed_context=kind == "dynamic")
    else:
        section, key = first_stated((settings, _ORIGINAL), (rope, _ORIGINAL))
        original = section.size(key, positions)
        if kind == "longrope":
            result = _long_rope(
                rope, theta, pairs, positions, original, wanted or min(original, positions)
            )
        else:
            result = _scaled(rope, kind, theta, span, positions, original)
    for key in ("mrope_section", "mrope_interleaved"):  # Text has one position on all three axes.
        rope.get(key)
    rope.report_unread()
    if 2 * pairs == head_dim:
        return result
    stretch = frequencies(theta, span)[:pairs] / frequencies(theta, head_dim)[:pairs]
    scaling = np.pad(stretch * np.array(result.rope_scaling or 1), (0, head_dim // 2 - pairs))
    return result._replace(rope_scaling=tuple(scaling))


def _section_and_base(
    settings: ConfigReader, architecture: Architecture, is_local: bool
) -> tuple[ConfigReader, float]:
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    if old.stated and "rope_parameters" not in settings.stated:
        new = ConfigReader({}, settings.warnings)  # Not the architecture's default.
    if architecture.local_theta and {FULL, SLIDING} & set(new.stated):
        new = new.section(SLIDING if is_local else FULL)
    elif is_local:  # Settings that name no type of layer scale the global ones alone.
        shares_base = architecture.local_theta == "rope_theta" and "rope_theta" in new.stated
        new = ConfigReader(
            {"rope_theta": new.get("rope_theta")} if shares_base else {}, new.warnings
        )
    if is_local:
        old = ConfigReader({}, settings.warnings)
    for section in (old, new):
        for key in {FULL, SLIDING} & set(section.stated):
            raise section.refusal(key, "absent, as all layers share one rotary encoding")
    # transformers drops `rope_parameters` whole for `rope_scaling`, and with it the trained base.
    rope = old if old.stated else new
    outside = settings, (is_local and architecture.local_theta) or "rope_theta"
    places = [(rope, "rope_theta"), outside, (new, "rope_theta")]
    place, key = first_stated(*[each for each in places if each[1] in each[0].stated] or [outside])
    theta = place.number(key, 10_000.0)
    if old.stated and new.stated and old.stated != new.stated:
        if new.get(_SHARE) not in (None, 1, old.get(_SHARE), settings.get(_SHARE)):
            raise new.refusal(_SHARE, "1.0, or stated in rope_scaling too")
        settings.warnings.append(
            "its config states both rope_scaling and rope_parameters; rope_scaling is used, with "
            f"a rope_theta of {theta}"
        )
    return rope, theta


def _kind(rope: ConfigReader, architecture: Architecture) -> str:
    synonyms = architecture.rope_synonyms
    stated = [str(rope.get(key)) for key in ("rope_type", "type") if rope.get(key)]
    if synonyms and stated and stated[0] in (*synonyms, *synonyms.values()):
        return synonyms.get(stated[0], stated[0])
    _, key = first_stated((rope, "rope_type"), (rope, "type"))
    kinds = [kind for kind in _KINDS if kind != "proportional" or not architecture.partial_rotary]
    return "default" if rope.get(key) is None else rope.choice(key, kinds)


def _rotated_pairs(
    settings: ConfigReader, rope: ConfigReader, head_dim: int, may_be_partial: bool, kind: str
) -> int:
    stating = [section for section in (rope, settings) if section.get(_SHARE) is not None]
    if not (may_be_partial or kind == "proportional"):
        for section in stating:
            if section.get(_SHARE) != 1:
                raise section.refusal(_SHARE, "1.0")
    if not stating:
        return head_dim // 2
    size = int(head_dim * stating[0].number(_SHARE))
    if not 2 <= size <= head_dim or (size % 2 and may_be_partial):
        raise stating[0].refusal(_SHARE, f"a share that leaves an even part of {head_dim}")
    return size // 2


def _long_rope(
    rope: ConfigReader, theta: float, pairs: int, positions: int, original: int, length: int
) -> _Rope:
    """The short factors if `length` is within the `original` length, and else the long ones.

    One set serves every position, so that no logit depends on later tokens.
    """
    scalings = []
    for key in ("short_factor", "long_factor"):
        factors = rope.get(key)
        if not isinstance(factors, list) or len(factors) != pairs:
            raise rope.refusal(key, f"a list of {pairs} numbers")
        scalings.append(tuple(1 / positive(rope.prefix + key, factor) for factor in factors))
    growth = positions / original if rope.get("factor") is None else rope.number("factor")
    magnitude = math.sqrt(1 + math.log(max(growth, 1), original))
    if rope.get("attention_factor") is not None:
        magnitude = rope.number("attention_factor")
    for key in ("short_mscale", "long_mscale"):  # vLLM's names for the magnitude.
        rope.accept(key, magnitude)
    if length > original:
        return _Rope(theta, positions, scalings[1], magnitude)
    return _Rope(theta, length, scalings[0], magnitude, fixed_context=True)


def _scaled(
    rope: ConfigReader, kind: str, theta: float, head_dim: int, positions: int, original: int
) -> _Rope:
    """Linear, YaRN or Llama 3 scaling: a factor slows the frequencies, less so the fast ones."""
    stated = rope.get("factor")
    is_implied = kind == "yarn" and stated is None
    factor = positions / original if is_implied else positive("the rope factor", stated)
    unscaled, magnitude = np.zeros(head_dim // 2), 1.0
    context_length = max(positions, int(min(original * factor, MAX_CONTEXT)))
    if kind == "yarn":
        unscaled, magnitude = (
            _yarn_unscaled_share(rope, theta, head_dim, original),
            _yarn_gain(rope, factor),
        )
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = frequencies(theta, head_dim) * original / (2 * math.pi)
        unscaled = np.interp(turns, [low, max(low, high)], [0, 1])
        if positions > original:  # Llama 3 states the length that it was then trained to.
            context_length = positions
    return _Rope(theta, context_length, tuple(unscaled + (1 - unscaled) / factor), magnitude)


def _yarn_unscaled_share(
    rope: ConfigReader, theta: float, head_dim: int, original: int
) -> np.ndarray:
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


def _yarn_gain(rope: ConfigReader, factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if rope.stated.get("mscale") and rope.stated.get("mscale_all_dim"):
        default = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    else:  # One without the other is ignored, which matters unless it states the default.
        rope.accept("mscale", 1)
        rope.accept("mscale_all_dim", 0)
        default = gain(1)
    return default if rope.get("attention_factor") is None else rope.number("attention_factor")
