"""`jitney.perplexity`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitney import receipts
from jitney.engine.device.programs import bucket
from jitney.engine.results import Route
from jitney.engine.scoring.scorer import Scorer
from jitney.evaluation import protocols, trial
from jitney.evaluation.corpus import Corpus, Reading, Source, read_corpus
from jitney.evaluation.protocols import Plan, Protocol
from jitney.evaluation.statistics import Figures
from jitney.evaluation.trial import Trial
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import JsonObject
from jitney.scoring.batching import automatic_batch_size
from jitney.scoring.run import OnProgress, ScoreTimings, checked_batch_size
from jitney.session import Session

BUSY_CPU_TOKENS = 512  # a window of this many gains nothing from company


@dataclass(frozen=True)
class Perplexity(Figures):
    timings: ScoreTimings
    route: Route
    receipt: JsonObject


def perplexity(
    model: Model | Session,
    text: Source,
    *,
    protocol: str = "disjoint",
    context: int | None = None,
    stride: int | None = None,
    windows: int | None = None,
    batch_size: int | None = None,
    join: str | None = None,
    text_column: str | None = None,
    format: str | None = None,
    encoding: str = "utf-8",
    exact_bytes: bool = False,
    precision: Precision | None = None,
    backend: str | None = None,
    device: Any = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Perplexity:
    """Scores a string, a file given as a `pathlib.Path`, or a list of rows. Keywords are named as the command's flags.

    `progress(done, total)` hears of the scored tokens. A failing device ends the run, and never gives way to another.
    """
    corpus = read_corpus(text, protocol, Reading(join, text_column, format, encoding, exact_bytes))
    settled = trial.protocol_for([model], protocol, context, stride, windows)
    run = Trial(model, settled, precision=precision, backend=backend, device=device, threads=threads)
    return measure(run, corpus, settled, batch_size, progress)


def measure(
    run: Trial, corpus: Corpus, protocol: Protocol, batch_size: int | None, progress: OnProgress | None
) -> Perplexity:
    batch_size = checked_batch_size(batch_size)
    plan = protocols.plan(protocol, run.model.tokenizer, corpus.texts)
    rows = min(batch_size or _batch_size(run.scorer, plan), bucket(len(plan.windows)))
    by_window, done, total = {}, 0, plan.tokens
    for window, logprobs in _scored(run.scorer, plan, rows):
        by_window[window], done = logprobs, done + len(logprobs)
        if progress:
            progress(done, total)
    found, own = run.outcome(plan, [np.concatenate([by_window[w] for w in passage]) for passage in plan.passages])
    own["environment"] = receipts.batched_environment(run.session, rows)
    receipt = trial.receipt("perplexity", corpus, protocol, plan) | own
    return Perplexity(**vars(found), timings=run.timings(), route=run.session.route, receipt=receipt)


def _batch_size(scorer: Scorer, plan: Plan) -> int:
    lengths = [len(window.ids) for window in plan.windows]
    if scorer.engine.placement.is_host and np.median(lengths) >= BUSY_CPU_TOKENS:
        return 1
    return automatic_batch_size(scorer, max(lengths))


def _scored(scorer: Scorer, plan: Plan, rows: int) -> Iterator[tuple[protocols.Window, np.ndarray]]:
    """Longest first, so that a batch's windows end together and the cache grows only once."""
    windows = sorted(plan.windows, key=lambda window: -len(window.ids))
    for at in range(0, len(windows), rows):
        chosen = windows[at : at + rows]
        for window, scores in zip(chosen, scorer.batch([window.span() for window in chosen], rows), strict=True):
            yield window, scores.token_logprobs
