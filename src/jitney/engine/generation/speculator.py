"""What a session keeps for speculation: its drafter, its settings and its gates."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jitney.engine.device.engine import Engine
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.spec import Drafter, ModelDrafter, PromptLookup, SpecSettings
from jitney.spec.control import Rules
from jitney.spec.gate import Gate
from jitney.spec.loop import ring_for
from jitney.spec.verify import verifier_named


class Speculator:
    """What a session keeps for speculation. The gates read the time from `clock`."""

    def __init__(self, engine: Engine, draft: str | Model | Drafter, verify: str, settings: SpecSettings) -> None:
        self.verify, self.settings, self.rules = verify, settings, Rules.of(settings)
        self.clock: Callable[[], float] = time.perf_counter
        self.gates: dict[tuple[str, int], Gate] = defaultdict(lambda: Gate(settings))  # by device and active rows
        self.drafter: Drafter | None = None  # None for a draft model, whose weights the engine places
        self.limit = engine.context
        engine.ring = ring_for(settings.max_draft)
        if isinstance(draft, Model):
            if difference := engine.model.tokenizer.disagreement(draft.tokenizer):
                raise JitneyError(f"the draft's tokenizer is not the model's: {difference}")
            self.limit = min(engine.context, draft.default_context)
            engine.add_draft(draft)
        elif isinstance(draft, Drafter) and not isinstance(draft, ModelDrafter):
            self.drafter = jax.tree.map(np.asarray, draft)
        elif isinstance(draft, str) and draft == "lookup":
            self.drafter = PromptLookup()
        else:
            given = repr(draft) if isinstance(draft, str) else f"a {type(draft).__name__}"
            raise JitneyError(f"draft is {given}; it must be 'lookup', a model from jitney.load, or your own Drafter")


def speculator_of(
    engine: Engine, draft: str | Model | Drafter | None, verify: str, spec: str | Mapping[str, Any] | None
) -> Speculator | None:
    verifier_named(verify)
    settings, warnings = SpecSettings.parse(spec)
    for warning in warnings:
        engine.notify(warning)
    if draft is None and spec:
        engine.notify("the spec settings have no effect without a draft")
    return None if draft is None else Speculator(engine, draft, verify, settings)
