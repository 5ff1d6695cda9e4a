"""`jitney.perplexity`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitney import receipts
from jitney.engine.results import Route
from jitney.evaluation import protocols, trial
from jitney.evaluation.corpus import Corpus, Reading, Source, read_corpus
from jitney.evaluation.protocols import Protocol
from jitney.evaluation.statistics import Figures
from jitney.evaluation.trial import Trial
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import JsonObject
from jitney.scoring.run import OnProgress, ScoreTimings, checked_batch_size
from jitney.session import Session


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
    by_window, done, total = {}, 0, plan.tokens
    for block in run.scorer.blocks(plan.windows, lambda window: [window.span()], batch_size):
        by_window |= {window: scores.token_logprobs for window, (scores,) in block}
        done += sum(window.scored for window, _ in block)
        if progress:
            progress(done, total)
    found, own = run.outcome(plan, [np.concatenate([by_window[w] for w in passage]) for passage in plan.passages])
    own["environment"] = receipts.batched_environment(run.session, batch_size)
    receipt = trial.receipt("perplexity", corpus, protocol, plan) | own
    return Perplexity(**vars(found), timings=run.timings(), route=run.session.route, receipt=receipt)
