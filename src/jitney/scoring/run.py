"""What every result with a receipt shares: a session that stays on one device, and the time that it takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jitney.engine.settings import whole
from jitney.model.errors import ComputeError, JitneyError
from jitney.model.model import Model
from jitney.session import MOST_ROWS, Session

OnProgress = Callable[[int, int], object]  # told how much is done, and of how much


@dataclass(frozen=True)
class ScoreTimings:
    """Seconds. Scoring is time on the device, without compiling."""

    load_s: float
    compile_s: float
    score_s: float


class Run:
    def __init__(self, session: Session, top_logprobs: int = 0) -> None:
        self.session, self.model = session, session.model
        self.scorer = session.scorer(top_logprobs)
        self._device = session.route.device

    def check_device(self) -> None:
        """A caller's own session may give way to the CPU, and then no one receipt describes its numbers."""
        if self.session.route.device != self._device:
            raise ComputeError(f"the session left {self._device} while it scored, so run it again where it is now")

    def timings(self) -> ScoreTimings:
        return ScoreTimings(self.scorer.engine.load_s, self.scorer.compile_s, self.scorer.score_s)


def session_for(model: Model | Session, context: int | None, placement: Mapping[str, Any]) -> Session:
    """`placement` holds keywords of `Session`, which are None where the caller left them out."""
    given = {name: value for name, value in placement.items() if value is not None}
    if not isinstance(model, Session):
        return Session(model, context=context, fallback=False, **given)
    if given:
        raise JitneyError(f"{', '.join(given)} cannot be given with a session, which has its own")
    return model


def checked_batch_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else whole("batch_size", batch_size, 1, MOST_ROWS)
