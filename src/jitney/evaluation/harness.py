"""The `jitney` model of lm-evaluation-harness. Importing this module registers it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval.models  # noqa: F401  The harness fills its registry only if it finds it empty.
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from jitney import receipts
from jitney.engine.device.programs import bucket
from jitney.engine.results import Scores, Span
from jitney.engine.scoring.budget import fitting_rows
from jitney.engine.settings import whole
from jitney.model.errors import JitneyError
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.scoring.rows import pair_span, prefix_token, rolling_windows, truncated
from jitney.session import MOST_ROWS, Session

# The harness passes cuda:0 when the user names no device.
_DEVICES = {"cuda:0": "auto", "cuda": "gpu"}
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
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        tokenizer: str | None = None,
        **placement: Any,
    ) -> None:
        super().__init__()
        self.session = _session(pretrained, tokenizer, max_length, placement)
        self._tokenizer = self.session.model.tokenizer
        self._prefix = prefix_token(self._tokenizer, "auto" if prefix_token_id is None else prefix_token_id)
        self._batch_size = _batch_size(batch_size)
        self._most_rows = MOST_ROWS if max_batch_size is None else whole("max_batch_size", max_batch_size, 1)
        self._max_gen_toks, self._think_end_token = max_gen_toks, think_end_token
        self._template_variables: dict[str, Any] = (
            {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        )
        self._ids = receipts.IdsDigest()
        receipts.start_hashing(self.session.model)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        context = self.session.context
        pairs = (request.args for request in requests)
        spans = [pair_span(self._tokenizer, before, after, self._prefix, parse_special=True) for before, after in pairs]
        if (longest := max((len(span.tokens) - span.first for span in spans), default=0)) > context:
            raise JitneyError(f"a continuation has {longest} tokens, too many for a context of {context}")
        _note_cut(sum(len(span.tokens) > context + 1 for span in spans), len(spans), context)
        found = self._scored([truncated(span, context) for span in spans], "loglikelihood")
        return self._cached("loglikelihood", requests, [(scores.logprob, scores.is_greedy) for scores in found])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Like `hf`, and unlike `documents`, this scores the BOS of a tokenizer that adds one, after the prefix."""
        prefix = [] if self._prefix is None else [self._prefix]
        spans = (Span(prefix + self._tokenizer.encode(request.args[0], parse_special=True)) for request in requests)
        documents = [rolling_windows(span, self.session.context) for span in spans]
        found = iter(self._scored([window for windows in documents for window in windows], "loglikelihood_rolling"))
        totals = [sum((next(found).logprob for _ in windows), 0.0) for windows in documents]
        return self._cached("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        prompts = [self._tokenizer.encode(request.args[0], parse_special=True) for request in requests]
        settings = [self._settings(request.args[1]) for request in requests]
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
                    at, text = jobs[job], self._tokenizer.decode([token.id for token in job.generated])
                    texts[at] = postprocess_generated_text(text, settings[at]["stop"], self._think_end_token)
                    self._cached("generate_until", [requests[at]], [texts[at]])
                    bar.update()
        return texts

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        if add_generation_prompt:
            return self._tokenizer.render_chat(chat_history, **self._template_variables)
        *earlier, last = chat_history
        messages = [*earlier, last | {"content": last["content"] + _UNFINISHED}]
        text = self._tokenizer.render_chat(messages, add_generation_prompt=False, **self._template_variables)
        before, mark, after = text.rpartition(_UNFINISHED.strip())
        if not mark:
            raise JitneyError("the chat template leaves out the last message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # as the template would have trimmed it

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise JitneyError(f"only the model's default chat template can be applied, not {chat_template!r}")
        return self._tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of requests by this."""
        return f"jitney-{self._tokenizer.digest[:16]}-{self._template_variables.get('enable_thinking')}"

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        record = {"model": receipts.model_record(self.session), "environment": receipts.environment(self.session)}
        scored = {"ids": self._ids.hexdigest()}
        return {"receipt": {"format": receipts.FORMAT, "kind": "eval", **record, "scored": scored}}

    def _scored(self, spans: Sequence[Span], name: str) -> list[Scores]:
        for span in spans:
            self._ids.add(span.tokens, span.first)
        order, found = sorted(range(len(spans)), key=lambda at: spans[at].tokens), dict[int, Scores]()
        with tqdm(total=len(spans), desc=name) as bar:
            rows = self._rows(max((len(span.tokens) for span in spans), default=1), len(spans))
            for block in self.session.scorer().blocks(order, lambda at: [spans[at]], rows):
                found |= {at: scores for at, (scores,) in block}
                bar.update(len(block))
        return [found[at] for at in range(len(spans))]

    def _rows(self, length: int, count: int) -> int:
        fitting = self._batch_size or min(fitting_rows(self.session.scorer().engine, length), self._most_rows)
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
        spelled = [self._tokenizer.encode(stop, bos=False, parse_special=True) for stop in stops]
        return {ours: asked[theirs] for theirs, ours in _SAMPLING.items() if theirs in asked} | {
            "max_tokens": budget,
            "temperature": temperature,
            "repeat_last_n": -1,
            "seed": int(np.random.randint(2**31)) if temperature else 0,  # the harness seeds this generator
            "stop": stops,
            # A special token has no text for a stop string to match.
            "stop_tokens": [ids[0] for ids in spelled if len(ids) == 1 and not self._tokenizer.decode(ids)],
        }

    def _cached(self, method: str, requests: list[Instance], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(method, request.args, result)
        return results


def _session(model: Any, tokenizer: str | None, context: int | None, placement: dict[str, Any]) -> Session:
    if unknown := sorted(placement.keys() - {"device", "backend", "precision", "threads", "mesh"}):
        raise JitneyError(f"the jitney model has no argument {unknown[0]!r}")
    if isinstance(model, Session):
        if placement or context or tokenizer:
            raise JitneyError("a session has its own tokenizer, context, device and precision")
        return model
    device = placement.pop("device", "auto")
    loaded = model if isinstance(model, Model) else load(str(model), tokenizer=tokenizer)
    for notice in loaded.notices:
        _log.warning("%s", notice)
    settings: dict[str, Any] = {"precision": "exact", "device": _DEVICES.get(device, device)} | placement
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
