"""Reproducible language-model inference in JAX.

Names are imported on first use, so that importing Jitney costs nothing and starts no device.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitney.model import forks as _forks  # noqa: F401 (it must be there to hear of a fork)

if TYPE_CHECKING:
    from jitney.decode.processors import StatefulProcessor as StatefulProcessor
    from jitney.engine.results import ForwardPass as ForwardPass
    from jitney.engine.results import Scores as Scores
    from jitney.engine.results import Span as Span
    from jitney.engine.results import Speculation as Speculation
    from jitney.engine.results import Token as Token
    from jitney.engine.results import Turn as Turn
    from jitney.engine.settings import Settings as Settings
    from jitney.engine.trace import Trace as Trace
    from jitney.evaluation.compare import Comparison as Comparison
    from jitney.evaluation.compare import compare as compare
    from jitney.evaluation.perplexity import Perplexity as Perplexity
    from jitney.evaluation.perplexity import perplexity as perplexity
    from jitney.evaluation.reproduce import reproduce as reproduce
    from jitney.evaluation.tables import show as show
    from jitney.evaluation.verdict import Reproduction as Reproduction
    from jitney.model.adapters.adapter import Adapter as Adapter
    from jitney.model.adapters.lora import lora as lora
    from jitney.model.errors import ComputeError as ComputeError
    from jitney.model.errors import JitneyError as JitneyError
    from jitney.model.loading import load as load
    from jitney.model.model import Model as Model
    from jitney.model.text.loading import load_tokenizer as load_tokenizer
    from jitney.scoring.api import score as score
    from jitney.scoring.batch_scorer import BatchScorer as BatchScorer
    from jitney.session import Session as Session

_HOMES = {
    "Adapter": "jitney.model.adapters.adapter",
    "BatchScorer": "jitney.scoring.batch_scorer",
    "Comparison": "jitney.evaluation.compare",
    "ComputeError": "jitney.model.errors",
    "ForwardPass": "jitney.engine.results",
    "JitneyError": "jitney.model.errors",
    "Model": "jitney.model.model",
    "Perplexity": "jitney.evaluation.perplexity",
    "Reproduction": "jitney.evaluation.verdict",
    "Scores": "jitney.engine.results",
    "Session": "jitney.session",
    "Settings": "jitney.engine.settings",
    "Span": "jitney.engine.results",
    "Speculation": "jitney.engine.results",
    "StatefulProcessor": "jitney.decode.processors",
    "Token": "jitney.engine.results",
    "Trace": "jitney.engine.trace",
    "Turn": "jitney.engine.results",
    "compare": "jitney.evaluation.compare",
    "load": "jitney.model.loading",
    "load_tokenizer": "jitney.model.text.loading",
    "lora": "jitney.model.adapters.lora",
    "perplexity": "jitney.evaluation.perplexity",
    "reproduce": "jitney.evaluation.reproduce",
    "score": "jitney.scoring.api",
    "show": "jitney.evaluation.tables",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitney' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
