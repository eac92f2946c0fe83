# pyright: reportMissingImports=false
"""A rollout engine for tunix's RL learners, and a `Transformer` as their actor."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.generate.utils import left_pad_prompt_tokens, resolve_prompt_tokens
from tunix.rl.common import compute_per_token_logps
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxspec.checkpoints.weights import as_dtype, fill_weights
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.gradients import as_stored
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import bucket
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import FinishReason
from jaxspec.core.stop import Stop
from jaxspec.core.types import AnyArray, IntLike, PyTree, TokenIds
from jaxspec.decoding.output import Generation, Rollouts
from jaxspec.integrations.tunix_models import TunixModel, check_tunix_model, from_tunix
from jaxspec.models.network.quantized import QuantizedWeight
from jaxspec.models.network.sharding import weight_sharding
from jaxspec.models.network.transformer import Transformer
from jaxspec.models.whole_pass import whole_pass
from jaxspec.ops.backend import backend_info
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request

__all__ = ["Actor", "Rollout", "from_tunix"]

# The fields of a `RolloutConfig` that are refused unless they have their defaults.
_UNSUPPORTED = (
    "beam_size",
    "num_logprobs",
    "return_logits",
    "return_routed_experts",
    "partial_rollout",
    "rollout_mapping_config",
    "tensor_parallel_size",
    "data_parallel_size",
    "expert_parallel_size",
)
_LOGITS_AT_ONCE = 2**26


class Actor(nnx.Module):
    """A `Transformer` that tunix can train, or take as its reference model.

    Args:
        model: With or without adapters. tunix trains only those, if it has any.
        dtype: What to compute in, if not in the weights' dtype. Rollouts then use it too.
    """

    def __init__(self, model: Transformer, dtype: DTypeLike | None = None) -> None:
        if not isinstance(model, Transformer):
            raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
        self.model, self.dtype = model, as_dtype(model.dtype if dtype is None else dtype)

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        cache: None,
        attention_mask: Bool[Array, "B T T"] | None,
        skip_lm_head: bool = False,
    ) -> tuple[Float[Array, "B T _"], None]:
        """The logits, or the hidden states, after each token of rows that are padded at both ends.

        A padding id between a row's ends is a token like any other, as it was in the rollout.
        """
        if cache is not None:
            raise ValueError("an Actor has no cache for tunix's samplers; use Rollout")
        if attention_mask is None:
            raise ValueError("an Actor packs rows itself; turn tunix's sequence packing off")
        is_token, places = attention_mask[:, -1], jnp.arange(tokens.shape[1])[None]
        first = is_token.argmax(axis=1)[:, None]
        lengths = jnp.where(is_token, places + 1 - first, 1).max(axis=1)
        rows = gather(tokens, first + places)
        hidden = whole_pass(self._computing(), rows, lengths=lengths).hidden
        is_inside = (places >= first) & (places - first < lengths[:, None])
        hidden = jnp.where(is_inside[..., None], gather(hidden, places - first), 0)
        return hidden if skip_lm_head else self.compute_final_logits(hidden), None

    def compute_final_logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """The head, which tunix runs in pieces if `compute_logps_chunk_size` is set."""
        return self._computing().head(hidden)

    def _computing(self) -> Transformer:
        return as_stored(_cast(self.model, self.dtype))


class Rollout(BaseRollout):
    """An engine for `ClusterConfig.rollout_engine`. Bind its options with `functools.partial`.

    tunix passes the first four arguments. The others are those of `generate_many`.

    Args:
        rollout_actor: An `Actor`, or tunix's `Qwen3`, `Llama3`, `Gemma` or `Gemma3`.
        mesh: The weights are cut along its axis `"tp"`, or else along its last.
    """

    def __init__(
        self,
        *,
        rollout_actor: Actor | TunixModel,
        tokenizer: TokenizerAdapter,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        drafter: Drafter | None = None,
        batch_size: IntLike | None = None,
        cache_bytes: IntLike | None = None,
    ) -> None:
        if not isinstance(rollout_actor, Actor):
            check_tunix_model(rollout_actor)
        _check_config(rollout_config)
        # tunix sends no weights to an engine that has the very same arrays, so a few are copied.
        self._actor = nnx.clone(rollout_actor)
        weights = nnx.state(self._actor, nnx.Param)
        nnx.update(self._actor, jax.tree.map(lambda x: x.copy() if x.ndim == 1 else x, weights))
        self._tokenizer, self._mesh, self._config = tokenizer, mesh, rollout_config
        self._drafter, self._batch_size, self._cache_bytes = drafter, batch_size, cache_bytes
        self._policy: Transformer | None = None
        self._calls = itertools.count()

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[TokenIds] | None = None,
    ) -> RolloutOutput:
        """A sample for each prompt, with new noise in each call. Its tokens keep a final EOS."""
        config = rollout_config
        _check_config(config)
        ids = resolve_prompt_tokens(prompts, prompt_token_ids, self._encode)
        padded, lengths, width = left_pad_prompt_tokens(
            ids, config.max_prompt_length, self.pad_id()
        )
        policy = self._policy = self._policy or self._placed(self._converted())
        runs = itertools.groupby(row.tolist() for row in ids)
        completions = generate_many(
            jax.random.fold_in(_as_key(config.seed), next(self._calls)),
            policy,
            [Request(prompt, num_samples=len(list(same))) for prompt, same in runs],
            SamplingParams(config.temperature, config.top_k, config.top_p),
            max_new_tokens=config.max_tokens_to_generate,
            stop=Stop(config.eos_tokens or self.eos_id()),
            drafter=self._drafter,
            batch_size=self._batch_size,
            cache_bytes=self._cache_bytes,
            logprobs=config.return_logprobs,
            prompt_capacity=width,
            capacity=bucket(config.max_tokens_to_generate),
            progress=False,
        )
        done = sorted(completions, key=lambda each: (each.index, each.sample))
        if any(each.finish_reason == FinishReason.INVALID for each in done):
            raise FloatingPointError("a rollout met invalid logits; the weights may hold NaN")
        batch = Generation.stack(done, capacity=max(config.max_tokens_to_generate, 1))
        tokens = [np.array(row, np.int32) for row in batch.to_lists(include_eos=True)]
        logprobs = None
        if config.return_logprobs:
            rows = np.asarray(self._logprobs(policy, padded, batch, config.temperature))
            logprobs = [row[: len(own)] for row, own in zip(rows, tokens, strict=True)]
        return RolloutOutput(
            text=[self._tokenizer.decode(each.tokens) for each in done],
            logits=None,
            tokens=tokens,
            left_padded_prompt_tokens=padded,
            logprobs=logprobs,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(self, prompt_tokens: AnyArray, completion_tokens: AnyArray) -> Array:
        """The completions' log-probs as tunix's trainer computes them, with the latest weights."""
        return self._as_trainer(prompt_tokens, completion_tokens, self._config.temperature)

    def update_params(self, params: nnx.State, filter_types: PyTree = None) -> None:
        """Takes the actor's trained weights. They are converted when they are first needed."""
        nnx.update(self._actor, params)
        self._policy = None

    def release_for_training(self, free_weights: bool = True, src_state: PyTree = None) -> None:
        """Frees our copy of the weights. tunix sends `src_state` again before it generates."""
        if free_weights:
            self._policy = None
            nnx.update(self._actor, jax.eval_shape(lambda: src_state or {}))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        return self._actor

    def _encode(self, text: str) -> np.ndarray:
        """A prompt's ids as tunix's samplers make them, less those that its actor will not see."""
        tokenizer = self._tokenizer
        bos = [tokenizer.bos_id()] if tokenizer.bos_id() else []
        ids = np.array(tokenizer.dedup_bos_ids(bos + tokenizer.encode(text)), np.int32)
        is_seen = ids != self.pad_id()
        return ids[np.logical_or.accumulate(is_seen) if isinstance(self._actor, Actor) else is_seen]

    def _converted(self) -> Transformer:
        actor, dtype = self._actor, self._config.data_type
        if isinstance(actor, Actor):
            return _cast(actor.model, dtype or actor.dtype)
        return from_tunix(actor, dtype)

    def _placed(self, model: Transformer) -> Transformer:
        mesh = self._mesh
        if mesh.empty:
            return model
        if mesh.size == 1:  # A scheduler without replicas reads one call while the next runs.
            return jax.device_put(model, mesh.devices.item())
        axis = "tp" if "tp" in mesh.axis_names else mesh.axis_names[-1]
        return fill_weights(
            model,
            lambda name, x: jax.device_put(x, weight_sharding(name, model.config, mesh, axis)),
        )

    def _logprobs(
        self, policy: Transformer, prompts: np.ndarray, batch: Rollouts, temperature: float
    ) -> Array:
        """The drawn tokens' log-probs, tempered and unfiltered as the trainer's are."""
        actor = self._actor
        is_same = isinstance(actor, Actor) and actor.dtype == policy.dtype
        if is_same and backend_info(model=policy).bit_exact:
            # The actor's logits are the rollout's, but tunix rounds its log-softmax another way.
            tokens = jnp.where(batch.mask, batch.tokens, self.pad_id())
            return self._as_trainer(prompts, tokens, temperature)
        logprobs = batch.tempered_logprobs if temperature else batch.raw_logprobs
        assert logprobs is not None
        return logprobs

    def _as_trainer(self, prompts: AnyArray, completions: AnyArray, temperature: float) -> Array:
        actor, chunk_size = self._actor, 0
        if isinstance(actor, Actor):
            most = _LOGITS_AT_ONCE // (len(prompts) * actor.model.vocab_size)
            chunk_size = min(max(most, 1), completions.shape[1])
        return compute_per_token_logps(
            *nnx.split(actor),
            prompts,
            completions,
            pad_id=self.pad_id(),
            eos_id=self.eos_id(),
            temperature=temperature,
            chunk_size=chunk_size,
        )


def _cast(model: Transformer, dtype: DTypeLike) -> Transformer:
    """`model` with its weights in `dtype`. Its adapters stay float32."""
    if np.dtype(dtype) == model.dtype:
        return jax.tree.map(lambda weight: weight, model)
    if any(isinstance(part, QuantizedWeight) for _, part in nnx.iter_modules(model)):
        raise ValueError(f"data_type must be {model.dtype}, as the actor is quantised; got {dtype}")
    graph, adapters, weights = nnx.split(model, nnx.LoRAParam, ...)
    return nnx.merge(graph, adapters, jax.tree.map(lambda x: x.astype(dtype), weights))


def _as_key(seed: int | Array | None) -> Array:
    """A `RolloutConfig`'s seed, which may be a key or an integer."""
    if seed is None:
        return jax.random.key(0)
    is_integer = np.ndim(seed) == 0 and jnp.issubdtype(jax.typeof(seed).dtype, jnp.integer)
    return jax.random.key(seed) if is_integer else jnp.asarray(seed)


def _check_config(config: RolloutConfig) -> None:
    for name in _UNSUPPORTED:
        if (value := getattr(config, name)) != (default := getattr(RolloutConfig(), name)):
            raise ValueError(f"{name} must be {default} with this rollout engine; got {value}")
