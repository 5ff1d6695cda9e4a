"""A model on a protocol's windows: what `perplexity` and `compare` share, from the session to the receipt."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from jitney import receipts
from jitney.evaluation.corpus import Corpus
from jitney.evaluation.protocols import Plan, Protocol
from jitney.evaluation.statistics import Figures, PerPassage, figures
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.receipts import JsonObject
from jitney.scoring.run import Run, session_for
from jitney.session import Session


def protocol_for(
    models: Sequence[Model | Session], name: str, context: int | None, stride: int | None, windows: int | None
) -> Protocol:
    for model in models:
        if not isinstance(model, Model | Session):
            raise JitneyError(f"expected a model from jitney.load, or a session, not {type(model).__name__}")
    usual = min(model.context if isinstance(model, Session) else model.default_context for model in models)
    most = min(model.context if isinstance(model, Session) else model.config.context_length for model in models)
    return Protocol.checked(name, context, stride, windows, usual=usual, most=most)


class Trial(Run):
    def __init__(self, model: Model | Session, protocol: Protocol, **placement: Any) -> None:
        super().__init__(session_for(model, protocol.context, placement))
        # On xla, a prefix that an earlier call computed in another shape would change the last bits.
        self.session.forget_prefix()
        receipts.start_hashing(self.model)

    def outcome(self, plan: Plan, logprobs: PerPassage) -> tuple[Figures, JsonObject]:
        """The figures, and the part of a receipt that is this model's."""
        self.check_device()
        found, digest = figures(logprobs, plan.words, plan.bytes), hashlib.sha256()
        for passage in logprobs:
            digest.update(np.asarray(passage, "<f4").tobytes())
        return found, {
            "model": receipts.model_record(self.session),
            "environment": receipts.environment(self.session),
            "numbers": {"nll": found.nll, "logprobs": digest.hexdigest()},
        }


def receipt(kind: str, corpus: Corpus, protocol: Protocol, plan: Plan) -> JsonObject:
    """The part of a receipt that does not depend on the model's weights."""
    return {
        "format": receipts.FORMAT,
        "kind": kind,
        "text": corpus.record(),
        "protocol": asdict(protocol),
        "scored": {"ids": plan.digest(), "windows": len(plan.windows), "tokens": plan.tokens},
    }
