"""`jitney.compare`: models against a base model, on the same tokens. They advance together, so no logits are stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jitney.engine.results import Route, Span
from jitney.evaluation import statistics
from jitney.evaluation.corpus import Corpus, Reading, Source
from jitney.evaluation.plan import WindowPlan
from jitney.evaluation.protocols import PrefixChoice, Protocol, Window
from jitney.evaluation.statistics import Bounds, Figures
from jitney.evaluation.summary import model_name, with_adapter
from jitney.evaluation.trial import Trial, by_passage, counting
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import JsonObject
from jitney.scoring.run import OnProgress, ScoreTimings, checked_batch_size
from jitney.session import Session

# What is kept of each scored token, for each model.
_TOKEN = np.dtype([("logprob", np.float64), ("kl", np.float64), ("best", np.int32)])


@dataclass(frozen=True)
class Compared(Figures):
    """One model. KL is KL(base || model) over the whole vocabulary, in nats, for each scored token."""

    name: str
    size: int  # of its files, in bytes
    log_ratio: float  # ln(its perplexity / the base's)
    log_ratio_stderr: float | None  # paired by token
    log_ratio_interval: Bounds | None  # 95%, paired by window or document
    kl_mean: float
    kl_stderr: float | None
    kl_median: float
    kl_p99: float
    kl_max: float
    same_top: float  # the share of tokens at which its likeliest token is the base's
    timings: ScoreTimings
    route: Route


@dataclass(frozen=True)
class Comparison:
    """What `jitney.compare` returns."""

    models: list[Compared]  # the base first
    receipt: JsonObject
    prefix_token: int | None = None  # the id that was put before the text, for every model


def compare(
    base: Model | Session,
    others: Sequence[Model | Session],
    text: Source,
    *,
    protocol: str = "disjoint",
    context: int | None = None,
    stride: int | None = None,
    windows: int | None = None,
    prefix_token: PrefixChoice = "auto",
    bos_every_window: bool = False,
    batch_size: int | None = None,
    precision: Precision | None = None,
    backend: str | None = None,
    device: Any = None,
    mesh: str | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
    **reading: Any,
) -> Comparison:
    """The text and the keywords are those of `jitney.perplexity`. Any `batch_size` scores one window at a time."""
    checked_batch_size(batch_size)
    if not isinstance(others, Sequence) or not others:
        raise JitneyError("compare takes a base model, a list of one or more other models, and a text")
    corpus, models = Corpus(text, protocol, Reading(**reading)), [base, *others]
    plan = WindowPlan(corpus, Protocol(protocol, context, stride, windows, prefix_token, bos_every_window), models)
    placement = {"precision": precision, "backend": backend, "device": device, "mesh": mesh, "threads": threads}
    return measure([Trial(model, plan, **placement) for model in models], plan, progress)


def measure(runs: Sequence[Trial], plan: WindowPlan, progress: OnProgress | None) -> Comparison:
    scored = counting(plan, progress)
    passages = by_passage((window, _walk(runs, window, scored)) for window in plan)
    base, names = [passage[:, 0] for passage in passages], _names([run.model for run in runs])
    found = [_compared(run, names[at], [p[:, at] for p in passages], base) for at, run in enumerate(runs)]
    receipt: JsonObject = plan.receipt("compare") | {"models": [record for _, record in found]}
    return Comparison([compared for compared, _ in found], receipt, receipt["protocol"]["prefix_token"])


def _walk(runs: Sequence[Trial], window: Window, scored: Callable[[int], None]) -> np.ndarray:
    """A `_TOKEN` for each scored token and each model."""
    # Heads of one family may be padded to different sizes, with rows that stand for no token.
    shared, span = min(run.model.config.vocab_size for run in runs), window.span()
    found = np.zeros((window.scored, len(runs)), _TOKEN)
    for row, positions in zip(found, zip(*(_positions(run, span) for run in runs), strict=True), strict=True):
        row["logprob"], row["best"], logits = zip(*positions, strict=True)
        row["kl"][1:] = divergences(logits[0][:shared], [other[:shared] for other in logits[1:]])
    scored(window.scored)
    return found


def _positions(run: Trial, span: Span) -> Iterator[tuple[Any, Any, Float[np.ndarray, "V"]]]:
    """One position at a time, since the models' chunks need not be equally long."""
    for found, logits in run.scorer.walk(span):
        yield from zip(found.logprobs, found.best, logits, strict=True)


def divergences(base: Float[np.ndarray, "V"], others: Sequence[Float[np.ndarray, "V"]]) -> list[float]:
    """In float64: between two 16-bit copies of a model, the divergence is below float32's rounding."""
    shares, logs = _softmax(base)
    return [max(0.0, float((shares * (logs - _softmax(other)[1])).sum())) for other in others]


def _softmax(logits: Float[np.ndarray, "V"]) -> tuple[Float[np.ndarray, "V"], Float[np.ndarray, "V"]]:
    """The probabilities and their logarithms."""
    shifted = logits.astype(np.float64) - logits.max()
    weights = np.exp(shifted)
    total = weights.sum()
    return weights / total, shifted - math.log(total)


def _compared(
    run: Trial, name: str, own: Sequence[np.ndarray], base: Sequence[np.ndarray]
) -> tuple[Compared, JsonObject]:
    figures, record = run.outcome([passage["logprob"] for passage in own])
    ratios = [theirs["logprob"] - ours["logprob"] for ours, theirs in zip(own, base, strict=True)]
    tokens = np.concatenate(own)
    median, p99, most = np.quantile(tokens["kl"], [0.5, 0.99, 1.0]).tolist()
    compared = Compared(
        **vars(figures),
        name=with_adapter(name, record["model"]),
        size=sum(file.stat().st_size for file in run.model.files),
        log_ratio=statistics.mean(ratios),
        log_ratio_stderr=statistics.standard_error(ratios),
        log_ratio_interval=statistics.interval(ratios),
        kl_mean=statistics.mean([tokens["kl"]]),
        kl_stderr=statistics.standard_error([tokens["kl"]]),
        kl_median=median,
        kl_p99=p99,
        kl_max=most,
        same_top=float(np.mean(tokens["best"] == np.concatenate(base)["best"])),
        timings=run.timings(),
        route=run.route,
    )
    record["numbers"] |= {"kl_mean": compared.kl_mean, "same_top": compared.same_top}
    return compared, record


def _names(models: Sequence[Model]) -> list[str]:
    """Short names, where those tell them apart."""
    names = [model_name(model.path.absolute(), model.origin.revision if model.origin else "main") for model in models]
    return names if len(set(names)) == len({model.path for model in models}) else [str(m.path) for m in models]
