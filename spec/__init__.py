"""Speculative decoding: a drafter proposes tokens, and the target checks them all in one pass."""

from jitney.spec.drafter import Draft, Drafter, Observation, Request
from jitney.spec.lookup import PromptLookup
from jitney.spec.loop import Progress, speculate
from jitney.spec.model_drafter import ModelDrafter
from jitney.spec.rollback import rollback
from jitney.spec.settings import SpecSettings
from jitney.spec.verify import Verdict, verify_draft

__all__ = [
    "Draft",
    "Drafter",
    "ModelDrafter",
    "Observation",
    "Progress",
    "PromptLookup",
    "Request",
    "SpecSettings",
    "Verdict",
    "rollback",
    "speculate",
    "verify_draft",
]
