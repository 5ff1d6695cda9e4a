"""A small model inside an asyncio application, for side jobs such as summaries.

Importing this module does not import JAX. That happens with everything else that is slow, on a worker thread.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jitney.model.errors import JitneyError
from jitney.model.text.chat import checked_arguments

if TYPE_CHECKING:
    from jitney.model.model import Model
    from jitney.session import Session

__all__ = ["BusyError", "Completion", "EmbeddedBackend", "Request", "Usage"]

_T = TypeVar("_T")
_DEVICE_VARIABLE = "JITNEY_EMBEDDED_DEVICE"
_DEVICES = ("cpu", "gpu", "tpu", "auto")
_CHATML_END = "<|im_end|>"
_slot = threading.Lock()  # one for the process, however many backends and event loops it has
_log = logging.getLogger("jitney")


class BusyError(RuntimeError):
    """Another embedded call is running in this process. Nothing is queued."""


@dataclass(frozen=True)
class Request:
    messages: Sequence[Mapping[str, Any]]
    max_tokens: int = 512
    temperature: float = 0.2
    seed: int | None = 42  # None for a fresh one
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] | None = None  # such as {"enable_thinking": False}


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Completion:
    content: str
    model: str
    usage: Usage
    finish_reason: str  # "stop", "length" or "context"


class EmbeddedBackend:
    """Answers chat messages with a model that is loaded once, by the first call.

    It runs on the CPU unless JITNEY_EMBEDDED_DEVICE says otherwise and `force_cpu` is not set. With `pin`, `hashes`
    identifies the bytes that were loaded.
    """

    name = "jitney-embedded"
    in_process = True
    endpoint = None

    def __init__(
        self, model: str | Path, *, pin: bool = False, force_cpu: bool = False, threads: int | None = None
    ) -> None:
        self.model = str(model)
        self._pin, self._threads = pin, threads
        self._wanted = "cpu" if force_cpu else _device_from_environment()
        self._session: Session | None = None
        self._hashes: dict[str, str] | None = None

    @property
    def device(self) -> str | None:
        """Where the model runs, once it is loaded."""
        return None if self._session is None else self._session.route.device

    @property
    def hashes(self) -> dict[str, str] | None:
        """SHA-256 by file name, once a pinned model is loaded."""
        return None if self._hashes is None else dict(self._hashes)

    async def load(self, *, timeout: float | None = None) -> None:
        """Loads and pins the model now rather than at the first `complete`, under the same rules."""
        await _in_the_slot(lambda _: self._loaded(), timeout)

    async def complete(
        self, request: Request | Sequence[Mapping[str, Any]], *, timeout: float | None = None
    ) -> Completion:
        """Answers a request, or bare messages with the default settings.

        Raises `BusyError` at once if another call is running, and `TimeoutError` after `timeout` seconds in all.
        """
        asked = request if isinstance(request, Request) else Request(request)
        return await _in_the_slot(lambda cancel: self._answer(asked, cancel), timeout)

    def _answer(self, request: Request, cancel: threading.Event) -> Completion:
        session = self._loaded()
        tokenizer = session.model.tokenizer
        stop = [request.stop] if isinstance(request.stop, str) else list(request.stop or ())
        arguments = checked_arguments(request.chat_template_kwargs)
        turn = session.generate(
            tokenizer.encode_chat(request.messages, fallback_chatml=True, most=session.context - 1, **arguments),
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            # A model without a template may have no token for ChatML's end marker, and spell it out.
            stop=stop if tokenizer.chat_template else [*stop, _CHATML_END],
            cancel=cancel,
        )
        usage = Usage(turn.prompt_tokens, len(turn.tokens), turn.prompt_tokens + len(turn.tokens))
        return Completion(turn.text, self.model, usage, turn.finish_reason)

    def _loaded(self) -> "Session":
        """A load outlives the call that gave up on it. Otherwise a short timeout would never get an answer."""
        if self._session is None:
            from jitney.model import loading, pinning

            model, hashes = pinning.load_pinned(self.model) if self._pin else (loading.load(self.model), None)
            for notice in model.notices:
                _log.warning("%s", notice)
            self._session, self._hashes = self._open(model), hashes
        return self._session

    def _open(self, model: "Model") -> "Session":
        import jax

        from jitney.session import Session

        device = self._wanted
        if device in ("gpu", "tpu"):
            try:
                found = jax.local_devices(backend=device)[0]
            except RuntimeError as error:
                _log.warning("%s is %s, but the model runs on the CPU: %s", _DEVICE_VARIABLE, device, error)
                device = "cpu"
            else:
                # Only a session that chooses its own device moves to the CPU when that device fails.
                device = "auto" if found == jax.local_devices()[0] else device
        return Session(model, device=device, threads=self._threads)


def _device_from_environment() -> str:
    device = os.environ.get(_DEVICE_VARIABLE, "").strip().lower() or "cpu"
    if device not in _DEVICES:
        raise JitneyError(f"{_DEVICE_VARIABLE} is {device!r}; the choices are {', '.join(_DEVICES)}")
    return device


async def _in_the_slot(work: Callable[[threading.Event], _T], timeout: float | None) -> _T:
    """Runs `work` on a thread that holds the slot until it ends. Its event is set once nobody waits for the result."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise JitneyError(f"the timeout is {timeout!r}; it must be a number of seconds that is not negative, or None")
    cancel = threading.Event()
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def holding_the_slot() -> _T:
        try:
            return work(cancel)
        finally:
            _slot.release()  # before the caller hears, so that its next call does not find it taken

    def run() -> None:
        try:
            result.set_result(holding_the_slot())
        except BaseException as error:
            result.set_exception(error)

    async with asyncio.timeout(timeout):
        if not _slot.acquire(blocking=False):
            raise BusyError("the embedded model is busy with another call")
        try:
            # Not a daemon, since an interpreter that exits under a running XLA program can crash.
            threading.Thread(target=run, name="jitney-embedded", daemon=False).start()
        except RuntimeError:
            _slot.release()
            raise
        try:
            return await asyncio.wrap_future(result)
        finally:
            cancel.set()
