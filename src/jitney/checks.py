"""Self-checks: whether a model's numbers can be trusted on one device, and which promises hold there."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Float

from jitney.engine.device import guard
from jitney.engine.results import Span, Turn
from jitney.model.errors import ComputeError, JitneyError
from jitney.model.ops import library
from jitney.model.text.tokenizer import Tokenizer
from jitney.session import Session

Result = Literal["passed", "failed", "skipped"]
_Finding = tuple[Result, str]

# The mean absolute difference of log-probabilities, in nats, where bit-identity is not promised.
TOLERANCES = {"exact": 1e-3, "fast": guard.THRESHOLDS["fast"]}
PROBE = f"{guard.PROBE} Nobody in the town could remember a flood like it, and the school stayed shut for a week."
PROBE_TOKENS = 40
NEW_TOKENS = 8
TEXTS = (PROBE, "def f(x):\n\treturn x ** 2  # 1,024.5\n\nend", "Café, straße, Привет, 你好, नमस्ते and 🙂.")


@dataclass(frozen=True)
class Check:
    name: str
    precision: str | None
    result: Result
    detail: str


def run_checks(sessions: Sequence[Session], progress: Callable[[int, int], None] | None = None) -> list[Check]:
    """Checks each session, all of one model and each with a precision of its own, and then the tokenizer."""
    tokenizer, room = sessions[0].model.tokenizer, sessions[0].context - NEW_TOKENS
    if room < NEW_TOKENS:
        raise JitneyError(f"the checks need a context of {2 * NEW_TOKENS} or more, not {sessions[0].context}")
    ids = tokenizer.encode(PROBE)[: min(PROBE_TOKENS, room)]
    plan: list[tuple[str, str | None, Callable[[], _Finding]]] = [
        (name, session.route.precision, partial(test, session, ids))
        for session in sessions
        for name, test in _TESTS.items()
    ]
    plan.append(("tokenizer round trip", None, partial(_round_trip, tokenizer)))
    checks = []
    for name, precision, run in plan:
        try:
            checks.append(Check(name, precision, *run()))
        except ComputeError as error:
            checks.append(Check(name, precision, "failed", str(error)))
        if progress:
            progress(len(checks), len(plan))
    return checks


def _finite_logits(session: Session, ids: list[int]) -> _Finding:
    logits = _logits(session, ids)
    if wrong := np.count_nonzero(~np.isfinite(logits)):
        return "failed", f"{wrong:,} of {logits.size:,} are NaN or infinite"
    return "passed", f"{logits.size:,} logits from {logits.min():.1f} to {logits.max():.1f}"


def _against_reference(session: Session, ids: list[int]) -> _Finding:
    """The reference is `exact` on the CPU's xla back end. That itself is compared with the native one."""
    route = session.route
    backend = "native" if (route.device, route.backend, route.precision) == ("cpu", "xla", "exact") else "xla"
    if backend == "native" and library.library() is None:
        return "skipped", "this is the reference, and there is no native back end to compare it with"
    reference = Session(session.model, device="cpu", backend=backend, precision="exact", context=session.context)
    difference = guard.disagreement(*(guard.log_softmax(_logits(each, ids)) for each in (reference, session)))
    result, detail = _within(difference, TOLERANCES[route.precision])
    return result, f"{detail}, against {backend} on the CPU"


def _cached_against_whole(session: Session, ids: list[int]) -> _Finding:
    """A turn that resumes from a cached prefix and decodes token by token, against one pass over all of it."""
    session.forget_prefix()
    start = ids[: len(ids) // 2]
    prompt = [*start, *_turns(session, [start])[0].tokens, *ids[len(start) + NEW_TOKENS :]][: len(ids)]
    turn = _turns(session, [prompt])[0]
    if not turn.reused:
        return "failed", "the cached prefix was not reused"
    return _same(session, [(turn.token_logprobs, _alone(session, prompt, turn))])


def _batched_against_alone(session: Session, ids: list[int]) -> _Finding:
    """Rows of uneven lengths, generated together and scored together, against each one scored by itself."""
    prompts = [ids, ids[1 : len(ids) // 2], ids[2:5]]
    session.forget_prefix()
    turns = _turns(session, prompts)
    session.forget_prefix()
    scores = session.score_many([_span(*pair) for pair in zip(prompts, turns, strict=True)])
    alone = [_alone(session, *pair) for pair in zip(prompts, turns, strict=True)]
    together = [turn.token_logprobs for turn in turns] + [found.token_logprobs.tolist() for found in scores]
    return _same(session, zip(together, alone * 2, strict=True))


def _round_trip(tokenizer: Tokenizer) -> _Finding:
    for text in TEXTS:
        if (found := tokenizer.decode(tokenizer.encode(text, bos=False))) != text:
            return "failed", f"{text!r} comes back as {found!r}"
    return "passed", f"{len(TEXTS)} texts come back unchanged"


_TESTS = {
    "finite logits": _finite_logits,
    "against the reference": _against_reference,
    "cached against whole": _cached_against_whole,
    "batched against alone": _batched_against_alone,
}


def _logits(session: Session, ids: list[int]) -> Float[np.ndarray, "T V"]:
    rows: list[np.ndarray] = []
    session.forget_prefix()
    session.score(ids, on_logits=lambda _, logits: rows.append(logits))
    return np.stack(rows)


def _turns(session: Session, prompts: list[list[int]]) -> list[Turn]:
    turns = session.generate_many(prompts, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=True)
    if any(turn.finish_reason == "cancelled" for turn in turns):
        raise KeyboardInterrupt
    return turns


def _span(prompt: list[int], turn: Turn) -> Span:
    return Span(prompt + turn.tokens, len(prompt))


def _alone(session: Session, prompt: list[int], turn: Turn) -> list[float]:
    session.forget_prefix()
    return session.score(_span(prompt, turn)).token_logprobs.tolist()


def _same(session: Session, pairs: Iterable[tuple[list[float] | None, list[float]]]) -> _Finding:
    differences = np.concatenate([np.abs(np.array(found) - expected) for found, expected in pairs])
    if not differences.any():
        return "passed", f"{len(differences)} log-probabilities are bit-identical"
    if session.shape_invariant:
        return "failed", f"differs by up to {differences.max():.2g} nats, where the bits must be the same"
    return _within(float(differences.mean()), TOLERANCES[session.route.precision])


def _within(difference: float, tolerance: float) -> _Finding:
    return (
        "passed" if difference <= tolerance else "failed",
        f"differs by {difference:.2g} nats of {tolerance:g} allowed",
    )
