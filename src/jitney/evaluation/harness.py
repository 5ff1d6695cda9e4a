"""The `jitney` model of lm-evaluation-harness. Importing this module registers it."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import lm_eval.models  # noqa: F401  The harness fills its registry only if it finds it empty.
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jitney import receipts
from jitney.engine.buckets import bucket
from jitney.engine.device.mesh import sends_weights
from jitney.engine.results import Scores, Span
from jitney.engine.scoring.budget import fitting_rows
from jitney.engine.settings import whole
from jitney.model.errors import JitneyError
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.text.chat import checked_arguments
from jitney.scoring.rows import PairEncoder, prefix_token, rolling_windows, truncated
from jitney.session import MOST_ROWS, Session

_HARMLESS = ("trust_remote_code", "use_fast_tokenizer", "logits_cache")
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "repeat_penalty"}
_UNFINISHED = "JITNEY_UNFINISHED_MESSAGE "

_log = logging.getLogger("jitney")


@register_model("jitney")
class JitneyLM(LM):
    """Takes a model's name, a model or a session. Keywords are named as those of the harness's `hf` model.

    The others go to `Session`. Special tokens spelled in a request are parsed, as they are by `hf`.
    """

    def __init__(
        self,
        pretrained: str | Path | Model | Session,
        *,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenizer: str | None = None,
        adapter: str | None = None,
        **placement: Any,
    ) -> None:
        super().__init__()
        chat_template_kwargs = chat_template_kwargs or placement.pop("chat_template_args", None)  # `hf`'s name for it
        adds_bos = placement.pop("add_bos_token", None)
        if (revision := placement.pop("revision", None)) not in ("main", None):
            if not isinstance(pretrained, str) or "@" in pretrained:
                raise JitneyError("revision goes with a hub id that names none itself")
            pretrained = f"{pretrained}@{revision}"
        loading = {"tokenizer": tokenizer, "adapter": adapter or placement.pop("peft", None)}  # `hf`'s name for it
        self.session = _session(pretrained, loading, max_length, _without_habits(placement))
        self.tokenizer = self.session.model.tokenizer
        if adds_bos not in (None, self.tokenizer.adds_bos):
            raise JitneyError(
                f"add_bos_token is {adds_bos}, but this tokenizer adds {'a' if self.tokenizer.adds_bos else 'no'} BOS: "
                "give a tokenizer whose files say otherwise, as `tokenizer`"
            )
        self._prefix = prefix_token(self.tokenizer, "auto" if prefix_token_id is None else prefix_token_id)
        self._batch_size = _batch_size(batch_size)
        self._most_rows = None if max_batch_size is None else whole("max_batch_size", max_batch_size, 1)
        self._max_gen_toks, self._think_end_token = whole("max_gen_toks", max_gen_toks, 1), think_end_token
        if think_end_token is not None and not (isinstance(think_end_token, str) and not think_end_token.isdecimal()):
            given = int(think_end_token) if isinstance(think_end_token, str) else think_end_token
            self._think_end_token = whole("think_end_token", given, 0, self.tokenizer.size - 1)
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_variables, self._chat = checked_arguments(chat_template_kwargs) | thinking, False
        self._ids, self._prompts, self._responses = receipts.IdsDigest(), receipts.IdsDigest(), hashlib.sha256()
        receipts.start_hashing(self.session.model)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        context = self.session.context
        encoder = PairEncoder(self.tokenizer, self._prefix, parse_special=True)
        pairs = [encoder.encode(*request.args) for request in requests]
        spans = [pair.span for pair in pairs]
        if lossy := sum(pair.is_lossy for pair in pairs):
            message = "%d of %d continuations start inside a token, which is left out of their score, as in lm-eval"
            _log.warning(message, lossy, len(pairs))
        if any(span.first >= len(span.tokens) for span in spans):
            raise JitneyError("a continuation has no token to score, and would count as certain: is a choice empty?")
        if (longest := max((len(span.tokens) - span.first for span in spans), default=0)) > context:
            raise JitneyError(f"a continuation has {longest} tokens, too many for a context of {context}")
        _note_cut(sum(len(span.tokens) > context + 1 for span in spans), len(spans), context)
        found = self._scored([truncated(span, context) for span in spans], "loglikelihood")
        return self._answered("loglikelihood", requests, [(scores.logprob, scores.is_greedy) for scores in found])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Like `hf`, and unlike `documents`, this scores the BOS of a tokenizer that adds one, after the prefix."""
        prefix = [] if self._prefix is None else [self._prefix]
        spans = (Span(prefix + self.tokenizer.encode(request.args[0], parse_special=True)) for request in requests)
        documents = [rolling_windows(span, self.session.context) for span in spans]
        if empty := documents.count([]):
            _log.warning(
                "%d of %d documents have no token to score, and count as 0, as in lm-eval", empty, len(requests)
            )
        if self.tokenizer.adds_bos and any(len(windows) > 1 for windows in documents):
            _log.warning("as in lm-eval, a long document's later windows get no BOS, which models such as Gemma need")
        found = iter(self._scored([window for windows in documents for window in windows], "loglikelihood_rolling"))
        totals = [sum((next(found).logprob for _ in windows), 0.0) for windows in documents]
        return self._answered("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts = [self.tokenizer.encode(request.args[0], parse_special=True) for request in requests]
        settings = [self._settings(request.args[1]) for request in requests]
        for prompt in prompts:
            self._prompts.add(prompt, len(prompt))
        rooms = [self.session.context - own["max_tokens"] for own in settings]
        _note_cut(
            sum(len(p) > room for p, room in zip(prompts, rooms, strict=True)), len(prompts), self.session.context
        )
        longest = max((len(p) + own["max_tokens"] for p, own in zip(prompts, settings, strict=True)), default=1)
        rows, texts = self._rows(min(longest, self.session.context), len(prompts)), [""] * len(prompts)
        with self.session.batch(rows) as batch, tqdm(total=len(prompts), desc="generate_until") as bar:
            # In sorted order, prompts that start alike follow each other and reuse the cache.
            order = sorted(range(len(prompts)), key=prompts.__getitem__)
            jobs = {batch.submit(prompts[at][-rooms[at] :], **settings[at]): at for at in order}
            while batch:
                for job in batch.step():
                    at = jobs[job]
                    texts[at] = self._answer(job.result().tokens, settings[at]["stop"])
                    self.cache_hook.add_partial("generate_until", requests[at].args, texts[at])  # so a kill loses none
                    bar.update()
        self._responses.update(json.dumps(texts).encode())
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        self._chat = True
        if add_generation_prompt:
            return self.tokenizer.render_chat(chat_history, **self._template_variables)
        *earlier, last = chat_history
        messages = [*earlier, last | {"content": last["content"] + _UNFINISHED}]
        text = self.tokenizer.render_chat(messages, add_generation_prompt=False, **self._template_variables)
        before, mark, after = text.rpartition(_UNFINISHED.strip())
        if not mark:
            raise JitneyError("the chat template leaves out the last message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # as the template would have trimmed it

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise JitneyError(f"only the model's default chat template can be applied, not {chat_template!r}")
        return self.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of requests by this."""
        variables = hashlib.sha256(json.dumps(self._template_variables, sort_keys=True).encode()).hexdigest()[:8]
        return f"jitney-{self.tokenizer.digest[:16]}-{variables}"

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        self.session.scorer()
        model = receipts.model_record(self.session) | {"tokenizer": self.tokenizer.digest}
        settings = {
            "max_gen_toks": self._max_gen_toks,
            "prefix_token_id": self._prefix,
            "think_end_token": self._think_end_token,
            "chat": self._chat,
            "chat_template_kwargs": self._template_variables,
        }
        environment = receipts.batched_environment(self.session, self._batch_size or self._most_rows)
        environment["versions"]["lm_eval"] = version("lm_eval")
        scored = {"ids": self._ids.hexdigest(), "prompts": self._prompts.hexdigest()}
        own = {"model": model, "settings": settings, "environment": environment, "scored": scored}
        numbers = {"responses": self._responses.hexdigest()}
        return {"receipt": {"format": receipts.FORMAT, "kind": "eval", **own, "numbers": numbers}}

    def _answer(self, ids: list[int], stops: list[str]) -> str:
        """What follows the model's thinking, up to the first stop."""
        end = self._think_end_token
        if not isinstance(end, int):
            return postprocess_generated_text(self.tokenizer.decode(ids), stops, end)
        answer = ids[len(ids) - ids[::-1].index(end) :] if end in ids else ids
        return postprocess_generated_text(self.tokenizer.decode(answer).lstrip(), stops, None)

    def _scored(self, spans: Sequence[Span], name: str) -> list[Scores]:
        for span in spans:
            self._ids.add(span.tokens, span.first)
        order, found = sorted(range(len(spans)), key=lambda at: spans[at].tokens), dict[int, Scores]()
        with tqdm(total=len(spans), desc=name) as bar:
            for block in self.session.scorer().blocks(
                order, lambda at: [spans[at]], self._batch_size or self._most_rows
            ):
                found |= {at: scores for at, (scores,) in block}
                bar.update(len(block))
        return [found[at] for at in range(len(spans))]

    def _rows(self, length: int, count: int) -> int:
        fitting = self._batch_size or min(
            fitting_rows(self.session.scorer().engine, length), self._most_rows or MOST_ROWS
        )
        return min(fitting, bucket(count))

    def _settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """A task's generation keywords, as those of `Session.generate`."""
        asked: dict[str, Any] = dict(normalize_gen_kwargs(given, self._max_gen_toks))
        stops, budget = [stop for stop in asked.pop("until") if stop], asked.pop("max_gen_toks")
        if budget >= self.session.context:
            raise JitneyError(f"max_gen_toks is {budget}, which leaves no room in a context of {self.session.context}")
        temperature = float(asked.pop("temperature", 1.0)) * bool(asked.pop("do_sample"))
        if unknown := [key for key in asked if key not in _SAMPLING and (key, asked[key]) != ("num_beams", 1)]:
            raise JitneyError(f"the task's generation setting {unknown[0]} is not supported")
        spelled = [self.tokenizer.encode(stop, bos=False, parse_special=True) for stop in stops]
        return {ours: asked[theirs] for theirs, ours in _SAMPLING.items() if theirs in asked} | {
            "max_tokens": budget,
            "temperature": temperature,
            "repeat_last_n": -1,
            "seed": int(np.random.randint(2**31)) if temperature else 0,  # the harness seeds this generator
            "stop": stops,
            # A special token has no text for a stop string to match.
            "stop_tokens": [ids[0] for ids in spelled if len(ids) == 1 and not self.tokenizer.decode(ids)],
        }

    def _answered(self, method: str, requests: list[Instance], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(method, request.args, result)
        self._responses.update(json.dumps(results).encode())
        return results


def _without_habits(arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes out the arguments of `hf` that ask for what Jitney does anyway."""
    if (dtype := arguments.pop("dtype", "auto")) not in ("auto", "float", "float32", None):
        _log.warning("dtype=%s is not applied: the weights keep their type, and `precision` sets the arithmetic", dtype)
    if arguments.pop("parallelize", False):
        raise JitneyError("parallelize is not supported: `mesh` spreads a model over devices, as in mesh='model=2'")
    # Jitney runs no code from a model's folder, whether or not that is trusted.
    return {name: value for name, value in arguments.items() if name not in _HARMLESS}


def _device(given: Any) -> Any:
    """The harness passes cuda:0 when the user names no device."""
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", str(given))):
        return given
    if found[1] in (None, "0"):
        return "auto" if found[1] else "gpu"
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    if int(found[1]) >= len(gpus):
        raise JitneyError(f"the device is {given}, and JAX finds {len(gpus)} GPUs")
    return gpus[int(found[1])]


def _session(model: Any, loading: dict[str, Any], context: int | None, placement: dict[str, Any]) -> Session:
    if unknown := sorted(placement.keys() - {"device", "backend", "precision", "threads", "mesh"}):
        raise JitneyError(f"the jitney model has no argument {unknown[0]!r}")
    if isinstance(model, Model | Session) and loading["adapter"]:
        raise JitneyError("adapter goes with a model's name: this one is loaded, so give it to jitney.load")
    if isinstance(model, Session):
        if placement or context or loading["tokenizer"]:
            raise JitneyError("a session has its own tokenizer, context, device and precision")
        return model
    device = _device(placement.pop("device", "auto"))
    lazy = sends_weights(device, placement.get("mesh"))
    loaded = model if isinstance(model, Model) else load(str(model), lazy=lazy, **loading)
    for notice in loaded.notices:
        _log.warning("%s", notice)
    settings: dict[str, Any] = {"precision": "exact", "device": device} | placement
    return Session(loaded, context=context, fallback=False, **settings)


def _batch_size(given: int | str) -> int | None:
    """None for `auto` and `auto:N`."""
    if str(given).startswith("auto"):
        return None
    return whole("batch_size", int(given) if str(given).isdecimal() else given, 1, MOST_ROWS)


def _note_cut(cut: int, requests: int, context: int) -> None:
    if cut:
        _log.warning(
            "%d of %d requests lose their start, as in lm-eval, to fit a context of %d", cut, requests, context
        )
