# pyright: reportMissingImports=false
"""A model for lm-evaluation-harness, which importing this module registers as `jaxspec`.

`python -m jaxspec.integrations.lm_eval` is the harness's own command, with that model in it.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from jaxspec.checkpoints.loading import load_model
from jaxspec.core.checks import static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import bucket
from jaxspec.core.params import SamplingParams
from jaxspec.core.progress import progress_bar
from jaxspec.core.stop import Stop
from jaxspec.core.types import JsonObject, PathLike
from jaxspec.drafters.loading import load_drafter
from jaxspec.models.network.transformer import Transformer
from jaxspec.processors.penalties import Penalties
from jaxspec.scheduling.many import generate_many
from jaxspec.scheduling.requests import Request
from jaxspec.scoring.score import score

_Pair: TypeAlias = tuple[list[int], list[int]]
"""The ids of a context, and of its continuation."""

_TOKENS_AT_ONCE, _MOST_ROWS = 16_384, 64
_USUAL_DEVICE = "cuda:0"  # The harness's command passes this unless it is given another.
_FILTERS = ("top_k", "top_p", "min_p")
_PENALTIES = {f"{name}_penalty": name for name in ("repetition", "presence", "frequency")}


@register_model("jaxspec")
class JaxspecLM(TemplateLM):
    """Tokenizes and truncates as the harness's `hf` model does, and takes its names for arguments.

    Args:
        pretrained: A folder or a hub name, or a `Transformer`, such as one that is in training.
        tokenizer: A folder, a hub name or a tokenizer of transformers; by default, `pretrained`'s.
        revision: As in `load_model`, like `dtype`.
        peft: A LoRA adapter to merge.
        drafter: A `Drafter`, or a name for `load_drafter`. It speeds up `generate_until`.
        max_length: The most tokens that the model sees at once; by default, its context.
        batch_size: The rows that run together. `"auto"` chooses them from the lengths.
        max_batch_size: The most rows that `"auto"` chooses.
        device: Only the one that JAX runs on, which `JAX_PLATFORMS` selects.
        prefix_token_id: The context of a text that has none; by default, the BOS or else the EOS.
        enable_thinking: For the chat template.
        think_end_token: A text, such as `</think>`, after which the answer begins.
        seed: Of the tasks that sample.
    """

    def __init__(
        self,
        pretrained: PathLike | Transformer,
        tokenizer: PathLike | PreTrainedTokenizerBase | None = None,
        *,
        revision: str | None = None,
        dtype: DTypeLike | None = None,
        peft: PathLike | None = None,
        drafter: PathLike | Drafter | None = None,
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        device: str | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        platform = jax.default_backend().replace("gpu", "cuda")
        if device not in (None, _USUAL_DEVICE, platform):
            raise ValueError(f"device must be {platform}, which JAX_PLATFORMS sets; got {device!r}")
        if isinstance(pretrained, Transformer):
            if tokenizer is None or any(x is not None for x in (revision, dtype, peft)):
                raise ValueError("a loaded model needs a tokenizer, and no revision, dtype or peft")
            self.model = pretrained
        else:
            dtype = None if dtype == "auto" else dtype
            self.model = load_model(pretrained, dtype, revision=revision, adapter=peft)
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            tokenizer = AutoTokenizer.from_pretrained(
                tokenizer or pretrained,
                revision=None if tokenizer else revision,
                trust_remote_code=False,
            )
        self.tokenizer = cast(PreTrainedTokenizerBase, tokenizer)
        is_name = isinstance(drafter, str | os.PathLike)
        self._drafter = load_drafter(drafter, self.model) if is_name else drafter

        length = self.model.config.context_length if max_length is None else max_length
        self.max_length = static_int("max_length", length, 1, self.model.context_length)
        rows = int(batch_size) if str(batch_size).isdecimal() else batch_size
        self._rows = None if rows == "auto" else static_int("batch_size", rows, 1)
        if max_batch_size is not None:
            max_batch_size = static_int("max_batch_size", max_batch_size, 1)
        self._most_rows, self._prefix = max_batch_size, prefix_token_id
        self._variables: JsonObject = {}
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        self._think_end, self._key = think_end_token, jax.random.key(seed)

    @property
    def eot_token_id(self) -> int | None:
        return cast(int | None, self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        for token in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return cast(int, token)
        raise ValueError("prefix_token_id must be given, as the tokenizer has no BOS or EOS")

    @property
    def tokenizer_name(self) -> str:
        """The harness caches rendered prompts under this name."""
        return "__".join(
            [*self.tokenizer.name_or_path.split("/"), *map(str, self._variables.values())]
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have printed the BOS already.
            bos = self.tokenizer.bos_token
            add_special_tokens = not (bos and string.startswith(str(bos)))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._variables,
        )
        return cast(str, text)

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        pairs = [self._truncated(context, continuation) for _, context, continuation in requests]
        model, results = _with_spare_position(self.model), [(0.0, True)] * len(pairs)
        with progress_bar(False if disable_tqdm else None)(total=len(pairs)) as bar:
            for indices, size in self._batches(pairs):
                rows = [pairs[index] for index in indices] + [([0], [])] * (size - len(indices))
                contexts, continuations = map(list, zip(*rows, strict=True))
                out = jax.device_get(score(model, contexts, continuations, top_logprobs=1))
                for row, index in enumerate(indices):
                    total = float(out.raw_logprobs[row].sum(dtype=np.float64))
                    results[index] = total, bool(out.is_greedy[row, out.mask[row]].all())
                    if (texts := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", texts, results[index])
                bar.update(len(indices))
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals, results = [0.0] * len(requests), self._loglikelihood_tokens(windows, disable_tqdm)
        for index, (logprob, _) in zip(owners, results, strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        jobs = [self._request(*request.args) for request in requests]
        self._key, key = jax.random.split(self._key)
        eos = {*self.model.eos, self.eot_token_id} - {None}
        texts = [""] * len(jobs)
        for done in generate_many(
            key,
            self.model,
            [request for request, _ in jobs],
            max_new_tokens=0,  # Each request has its own.
            batch_size=self._rows or self._most_rows,
            drafter=self._drafter,
            stop=Stop(sorted(eos)),
            tokenizer=self.tokenizer,
            progress=False if disable_tqdm else None,
        ):
            text = self.tokenizer.decode(done.tokens, skip_special_tokens=True)
            text = postprocess_generated_text(text, jobs[done.index][1], self._think_end)
            self.cache_hook.add_partial("generate_until", requests[done.index].args, text)
            texts[done.index] = text
        return texts

    def _request(self, context: str, gen_kwargs: JsonObject) -> tuple[Request, list[str]]:
        """The request to run, and the strings that end its answer."""
        settings = dict(normalize_gen_kwargs(gen_kwargs))
        until = [text for text in settings.pop("until") if text]
        limit = static_int("max_gen_toks", settings.pop("max_gen_toks"), 0, self.max_length - 1)
        temperature = settings.pop("temperature", 1.0) * settings.pop("do_sample")
        filters = {key: settings.pop(key) for key in _FILTERS if key in settings}
        penalties = {name: settings.pop(key) for key, name in _PENALTIES.items() if key in settings}
        if settings:
            raise ValueError(
                "gen_kwargs must be among until, max_gen_toks, do_sample, temperature, "
                f"{', '.join([*_FILTERS, *_PENALTIES])}; got {', '.join(settings)}"
            )
        request = Request(
            self.tok_encode(context)[limit - self.max_length :] or [self.prefix_token_id],
            SamplingParams(temperature, **filters),
            max_new_tokens=limit,
            stop_strings=() if self._think_end else until,  # They may occur within the thinking.
            processors=[Penalties(**penalties)] if penalties else None,
        )
        return request, until

    def _truncated(self, context: list[int], continuation: list[int]) -> _Pair:
        """Cuts the context from the left. The last token is only predicted, so it needs no room."""
        static_int("a continuation's length", len(continuation), 0, self.max_length)
        context = context or [self.prefix_token_id]
        return context[len(continuation) - self.max_length - 1 :], continuation

    def _batches(self, pairs: Sequence[_Pair]) -> Iterator[tuple[list[int], int]]:
        """Indices to score together, and the rows to pad them to, so that few shapes compile.

        The longest come first, and the choices of a question are neighbours.
        """
        order = sorted(
            range(len(pairs)), key=lambda i: (-len(pairs[i][0]), pairs[i][0], -len(pairs[i][1]))
        )
        for width, group in itertools.groupby(order, lambda i: bucket(len(pairs[i][0]))):
            indices = list(group)
            width += bucket(max(len(pairs[index][1]) for index in indices))
            fitting = min(max(_TOKENS_AT_ONCE // width, 1), self._most_rows or _MOST_ROWS)
            size = min(self._rows or fitting, 1 << (len(indices) - 1).bit_length())
            for start in range(0, len(indices), size):
                yield indices[start : start + size], size


def _with_spare_position(model: Transformer) -> Transformer:
    """The same function, with room for a last token that `score` counts and no logit depends on."""
    model = jax.tree.map(lambda weight: weight, model)
    model.config = replace(model.config, context_length=model.config.context_length + 1)
    if (table := model.position_embedding) is not None:
        model.position_embedding = nnx.Param(jnp.pad(table[...], ((0, 1), (0, 0))))
    return model


if __name__ == "__main__":
    cli_evaluate()
