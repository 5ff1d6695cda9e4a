"""`jitney.perplexity`."""

from dataclasses import dataclass
from typing import Any

from jitney import receipts
from jitney.engine.results import Route
from jitney.evaluation.corpus import Corpus, Reading, Source
from jitney.evaluation.plan import WindowPlan
from jitney.evaluation.protocols import PrefixChoice, Protocol
from jitney.evaluation.statistics import Figures
from jitney.evaluation.trial import Trial, by_passage, counting
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import JsonObject
from jitney.scoring.run import OnProgress, ScoreTimings, checked_batch_size
from jitney.session import Session


@dataclass(frozen=True)
class Perplexity(Figures):
    """What `jitney.perplexity` returns. `route.notices` holds what to know before trusting the figures."""

    timings: ScoreTimings
    route: Route
    receipt: JsonObject
    prefix_token: int | None = None  # the id that was put before the text


def perplexity(
    model: Model | Session,
    text: Source,
    *,
    protocol: str = "disjoint",
    context: int | None = None,
    stride: int | None = None,
    windows: int | None = None,
    prefix_token: PrefixChoice = "auto",
    bos_every_window: bool = False,
    batch_size: int | None = None,
    join: str | None = None,
    text_column: str | None = None,
    format: str | None = None,
    encoding: str = "utf-8",
    exact_bytes: bool = False,
    precision: Precision | None = None,
    backend: str | None = None,
    device: Any = None,
    mesh: str | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Perplexity:
    """Scores a string, a list of rows, or files given as `pathlib.Path`. Keywords are named as the command's flags.

    `progress(done, total)` hears of the scored tokens. A failing device ends the run, and never gives way to another.
    """
    corpus = Corpus(text, protocol, Reading(join, text_column, format, encoding, exact_bytes))
    plan = WindowPlan(corpus, Protocol(protocol, context, stride, windows, prefix_token, bos_every_window), [model])
    run = Trial(model, plan, precision=precision, backend=backend, device=device, mesh=mesh, threads=threads)
    return measure(run, plan, batch_size, progress)


def measure(run: Trial, plan: WindowPlan, batch_size: int | None, progress: OnProgress | None) -> Perplexity:
    batch_size = checked_batch_size(batch_size)
    blocks = run.scorer.blocks(plan, lambda window: [window.span()], batch_size, progress=counting(plan, progress))
    found, own = run.outcome(by_passage((window, s.token_logprobs) for block in blocks for window, (s,) in block))
    own["environment"] = receipts.batched_environment(run.session, batch_size)
    receipt = plan.receipt("perplexity") | own
    prefix = receipt["protocol"]["prefix_token"]
    return Perplexity(**vars(found), timings=run.timings(), route=run.route, receipt=receipt, prefix_token=prefix)
