"""`Session`: the one way to run a model."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jitney.decode.processors import Processor
from jitney.engine.buckets import bucket
from jitney.engine.device.engine import Engine
from jitney.engine.device.mesh import place_on_mesh
from jitney.engine.device.placement import check_precision, place
from jitney.engine.device.replacements import replacement
from jitney.engine.edits import EditSet, GivenEdits
from jitney.engine.generation.batch import Batch
from jitney.engine.generation.bursts import Bursts
from jitney.engine.generation.interrupts import on_interrupt
from jitney.engine.generation.job import Job, Prompt, encode_prompt
from jitney.engine.generation.speculator import speculator_of
from jitney.engine.generation.stream import Stream
from jitney.engine.results import ForwardPass, Route, Scores, Span, Turn
from jitney.engine.scoring import forward
from jitney.engine.scoring.scorer import Scorer
from jitney.engine.scoring.spans import span_of
from jitney.engine.settings import checked_processors, for_each_prompt, whole
from jitney.engine.trace import Trace
from jitney.model.adapters.adapter import Adapter, factors_for
from jitney.model.adapters.factors import factors_in
from jitney.model.errors import JitneyError
from jitney.model.forks import refuse_if_forked
from jitney.model.model import Model
from jitney.model.network import Weights
from jitney.model.ops.base import Precision
from jitney.model.taps import matching
from jitney.spec import Drafter

MOST_ROWS = 1024


R = TypeVar("R", Turn, Scores)


class Session:
    """A model on a device, with the prefixes that its cache holds. Threads that share one take turns.

    Without `precision`, generation is `fast` and scoring is `exact`. `context` may shorten the model's own. A failing
    accelerator gives way to the CPU, with a notice, unless `device` names it or `fallback` is False.
    A `mesh` such as "data=4,model=2" spreads the work over several devices, and never gives way.

    `draft` turns speculation on: "suffix", "lookup", "mtp", the path of an EAGLE-3 head, a smaller model or a
    `Drafter`. `verify` is "rejection" or "coupled", and `spec` sets the fields of `SpecSettings`, as
    "max_draft=6,adaptive=0" or a mapping.
    """

    def __init__(
        self,
        model: Model,
        *,
        draft: str | os.PathLike | Model | Drafter | None = None,
        verify: str = "rejection",
        spec: str | Mapping[str, Any] | None = None,
        precision: Precision | None = None,
        backend: str = "auto",
        device: Any = "auto",
        mesh: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        fallback: bool = True,
        trace: Trace | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise JitneyError(f"a session takes a model from jitney.load, not {type(model).__name__}")
        refuse_if_forked()
        check_precision(precision)
        self.model = model
        self.context = (
            model.default_context if context is None else whole("the context", context, 2, model.config.context_length)
        )
        self._generating: Precision = precision or "fast"
        self._scoring: Precision = precision or "exact"
        self._latest = self._generating
        placement = place(device, backend, threads) if mesh is None else place_on_mesh(mesh, device, backend, threads)
        may_fall_back = fallback and device == "auto" and mesh is None and not placement.is_host
        self._engine = Engine(model, self.context, placement, backend, may_fall_back, trace)
        self._speculator = speculator_of(self._engine, draft, verify, spec)

    def __reduce__(self) -> NoReturn:
        raise JitneyError(
            "a session cannot be pickled or copied: pass its model, and open a session where that arrives"
        )

    @property
    def id(self) -> int:
        """What the witness knows this session by."""
        return self._engine.id

    @property
    def route(self) -> Route:
        """Where the session runs now, at the precision of its latest verb."""
        return self._engine.route(self._latest)

    @property
    def shape_invariant(self) -> bool:
        """Whether a token's logits have the same bits whatever the batch, the chunking and the prefix reused."""
        return self._engine.placement.ops(self._latest).shape_invariant

    @property
    def notices(self) -> tuple[str, ...]:
        return self.route.notices

    @property
    def weights(self) -> Weights:
        """The model's own, or what `set_weights` and `set_adapter` have made of them."""
        return self._engine.weights

    @property
    def batched_prefills(self) -> int:
        """How many forwards have fed a chunk of prompt tokens."""
        return self._engine.batched_prefills

    def generate(
        self, prompt: Prompt, *, processors: Iterable[Processor] = (), capture: str | Iterable[str] = (), **options: Any
    ) -> Turn:
        """Continues text or ids, or answers chat messages.

        `options` are the fields of `Settings`, and `parse_special` (special tokens spelled in a text prompt),
        `chat_template_kwargs`, `edits` (as for `forward`), `on_token` (called with each `Token`; returning False ends
        the turn), `cancel` (a `threading.Event`) and `timeout` (seconds). Ctrl-C ends the turn too. A turn that is
        ended so returns what it has, as `cancelled`. `capture` adds a `forward` over the prompt and the answer.
        """
        names = self._tap_names(capture)
        with self.batch(1, processors=processors) as batch:
            job = batch.submit(prompt, **options)
            job.streamed = False
            while batch:
                batch.step_or_interrupt()
        return self._with_taps(job.result(), self._generating, job.tokens, names, options.get("edits"))

    def stream(self, prompt: Prompt, *, processors: Iterable[Processor] = (), **options: Any) -> Stream:
        """`generate`, as an iterator of text."""
        batch = self.batch(1, processors=processors)
        return Stream(batch, batch.submit(prompt, **options))

    def prepare_turn(self, prompt: Prompt, *, processors: Iterable[Processor] = (), **options: Any) -> None:
        """Does ahead of time what `generate` would do before prefill: admission, the guard, reserving and compiling."""
        with self.batch(1, processors=processors) as batch:
            batch.submit(prompt, **options)
            batch.prepare()

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        n: int = 1,
        batch_size: int = 8,
        processors: Iterable[Processor] = (),
        parse_special: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        edits: GivenEdits = None,
        on_turn: Callable[[int, Turn], object] | None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> list[Turn]:
        """`n` samples of each prompt: sample `j` of prompt `i` is result `i * n + j`.

        Each has its own seed, with which `generate` repeats it. `on_turn(index, turn)` hears of each as it ends.
        `json_schema`, `regex` and `grammar` may each be a list, with an entry or None for each prompt.
        """
        if isinstance(prompts, str):
            raise JitneyError("generate_many takes a list of prompts, not one text")
        given, samples = (parse_special, chat_template_kwargs), range(whole("n", n, 1))
        encoded = [encode_prompt(self._engine, prompt, *given, index) for index, prompt in enumerate(prompts)]
        edit_set = EditSet.of(self.model, edits)
        jobs = [
            Job(self._engine, prompt, own.for_sample(index, sample), None, cancel, timeout, edit_set)
            for index, (prompt, own) in enumerate(zip(encoded, for_each_prompt(settings, len(encoded)), strict=True))
            for sample in samples
        ]
        places = {job: index for index, job in enumerate(jobs)}
        rows = min(whole("batch_size", batch_size, 1, MOST_ROWS), bucket(len(jobs)))
        with self.batch(rows, processors=processors) as batch, on_interrupt(batch.cancel):
            for job in jobs:
                batch.add(job).streamed = False
            while batch:
                for job in batch.step():
                    turn = job.result()
                    if on_turn is not None:
                        on_turn(places[job], turn)
        return [job.result() for job in jobs]

    def batch(self, rows: int = 8, *, processors: Iterable[Processor] = ()) -> Batch:
        """Up to `rows` turns at a time, which join and leave as the caller steps it. The other verbs use it."""
        if self._engine.placement.processes > 1:
            # Bursts, timeouts and fresh seeds are each process's own, so the processes would fall out of step.
            raise JitneyError("a mesh across several processes can score, but not generate")
        self._latest = self._generating
        bursts = Bursts(self._engine, whole("rows", rows, 1, MOST_ROWS), checked_processors(processors))
        return Batch(self._engine, self._generating, bursts, self._speculator)

    def score(
        self,
        sequence: str | Sequence[int] | Span,
        *,
        top_logprobs: int = 0,
        edits: GivenEdits = None,
        capture: str | Iterable[str] = (),
        on_logits: Callable[[int, Float[np.ndarray, "V"]], object] | None = None,
    ) -> Scores:
        """Scores every token of text, every id after the first, or a span.

        `on_logits(index, logits)` is given the logits that predict each scored token. Returning False stops there.
        `capture` adds a `forward` over the same ids, the unscored ones included.
        """
        span, scorer, names = (
            span_of(self._engine, sequence),
            self.scorer(top_logprobs, edits),
            self._tap_names(capture),
        )
        scores = scorer.score([span], 1)[0] if on_logits is None else scorer.until_stopped(span, on_logits)
        return self._with_taps(scores, self._scoring, span.tokens, names, edits)

    def score_many(
        self,
        sequences: Iterable[str | Sequence[int] | Span],
        *,
        batch_size: int = 8,
        top_logprobs: int = 0,
        edits: GivenEdits = None,
    ) -> list[Scores]:
        """`score` for each, `batch_size` at a time. Context that spans share is computed once."""
        if isinstance(sequences, str):
            raise JitneyError("score_many takes a list of sequences, not one text")
        spans = [span_of(self._engine, sequence) for sequence in sequences]
        return self.scorer(top_logprobs, edits).score(spans, whole("batch_size", batch_size, 1, MOST_ROWS))

    def scorer(self, top_logprobs: int = 0, edits: GivenEdits = None) -> Scorer:
        """The scoring verbs' own means, for callers that form their batches and want the timings."""
        self._latest = self._scoring
        top = whole("top_logprobs", top_logprobs, 0, self.model.config.vocab_size)
        return Scorer(self._engine, self._scoring, top, edits=EditSet.of(self.model, edits))

    def forward(
        self,
        prompt: Prompt,
        *,
        capture: str | Iterable[str] = (),
        edits: GivenEdits = None,
        parse_special: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ForwardPass:
        """One pass over a prompt as `generate` would read it, at the precision of scoring.

        `capture` names taps of `model.taps`, where `*` stands for anything. `edits` maps such names to pure functions
        `f(x, position) -> x` of one position's value. On the xla back end, `jax.grad` goes through them.
        """
        self._latest = self._scoring
        tokens = encode_prompt(self._engine, prompt, parse_special, chat_template_kwargs, answered=False).tokens
        return forward.forward(self._engine, self._scoring, tokens, capture, edits)

    def _tap_names(self, capture: str | Iterable[str]) -> list[str]:
        return matching(capture, self.model.taps) if capture else []

    def _with_taps(self, result: R, precision: Precision, tokens: list[int], names: list[str], edits: GivenEdits) -> R:
        if not names:
            return result
        run = forward.forward(self._engine, precision, tokens[: self.context], names, edits)
        return replace(result, activations=run.activations)

    def unembed(self, x: Float[ArrayLike, "... D"]) -> Float[np.ndarray, "... V"]:
        """The logit lens: the final norm and then the head, for values of the residual stream."""
        self._latest = self._scoring
        return forward.unembed(self._engine, self._scoring, x)

    def forget_prefix(self) -> None:
        """Drops what the cache holds of ended turns, so that the next one prefills its whole prompt.

        Suffix lookup forgets them too.
        """
        self._engine.forget()
        if self._speculator:
            self._speculator.forget()

    def set_weights(self, weights: Weights) -> None:
        """Serves from a tree like `model.weights` from now on. Forgets prefixes, and recompiles nothing.

        A float32 matrix may stand where the model has a packed one. The first such tree compiles anew.
        """
        self._engine.set_weights(replacement(weights, self.model, factors_in(self.weights)))

    def set_adapter(self, adapter: Adapter | None) -> None:
        """Serves with this adapter from now on, or with none. Forgets prefixes.

        Only the first adapter with a given rank and targets compiles anything.
        """
        self._engine.set_factors(factors_for(self.model.config, jax.device_get(adapter)))
