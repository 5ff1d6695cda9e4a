"""The one thread that uses the session. It steps the batch, and scores echoed prompts between the steps."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field

from jitney.engine.generation.job import Job
from jitney.engine.results import Span, Token
from jitney.model.errors import ComputeError
from jitney.model.state import PAGE
from jitney.session import Session

_log = logging.getLogger("jitney")


@dataclass(eq=False)
class Order:
    """The samples of one prompt.

    `notify` is called on the worker's thread, with a job that has new tokens or has ended, or with the exception that
    has ended them all. With `score`, `scored` holds the prompt's tokens after the first before any job starts.
    """

    jobs: list[Job]
    notify: Callable[[Job | Exception], object]
    cancel: threading.Event  # the one that the jobs were given
    score: bool = False
    scored: list[Token] = field(default_factory=list)


class Worker:
    """Runs inside a `with` block."""

    def __init__(self, session: Session, rows: int) -> None:
        self.session, self.rows = session, rows
        self._batch = session.batch(rows)
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._scoring: deque[tuple[Order, Generator[None, None, None]]] = deque()
        self._generating: dict[Job, tuple[Order, int]] = {}  # with the number of tokens that the order has heard of
        self._thread = threading.Thread(target=self._run, name="jitney-worker")

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, order: Order) -> None:
        self._inbox.put(order)

    def _run(self) -> None:
        while self._take_orders():
            try:
                self._score()
                self._generate()
            except Exception as error:
                _log.error("a step failed, and with it the requests in flight: %r", error, exc_info=error)
                self._fail(error)
        self._fail(ComputeError("the server is stopping"))

    def _take_orders(self) -> bool:
        """Sleeps while there is nothing to do. Returns False when it is time to stop."""
        while not (self._inbox.empty() and (self._scoring or self._generating)):
            order = self._inbox.get()
            if order is None:
                return False
            if order.score:
                self._scoring.append((order, self._walk(order)))
            else:
                self._start(order)
        return True

    def _start(self, order: Order) -> None:
        for job in order.jobs:
            self._generating[self._batch.add(job)] = order, 0

    def _score(self) -> None:
        """Scores one chunk. The jobs start straight after the last, while the cache still holds their prompt."""
        if not self._scoring:
            return
        _, chunks = self._scoring[0]
        try:
            next(chunks)
        except StopIteration:
            self._start(self._scoring.popleft()[0])

    def _walk(self, order: Order) -> Generator[None, None, None]:
        job = order.jobs[0]
        ids = job.prompt.tokens
        with closing(self.session.scorer(job.settings.top_logprobs).walk(Span(ids))) as chunks:
            while not order.cancel.is_set() and (chunk := next(chunks, None)):
                found = chunk[0]
                columns = found.logprobs.tolist(), found.top_ids.tolist(), found.top_logprobs.tolist()
                for logprob, top_ids, top_logprobs in zip(*columns, strict=True):
                    top = tuple(zip(top_ids, top_logprobs, strict=True))
                    order.scored.append(Token(ids[len(order.scored) + 1], "", logprob, logprob, top))
                yield

    def _generate(self) -> None:
        self._batch.step()
        for job, (order, heard) in list(self._generating.items()):
            if job.turn is not None:
                del self._generating[job]
                order.notify(job)
            elif len(job.generated) > heard:
                self._generating[job] = order, len(job.generated)
                order.notify(job)

    def _fail(self, error: Exception) -> None:
        for order in {order for order, _ in (*self._scoring, *self._generating.values())}:
            order.notify(error)
        for _, chunks in self._scoring:
            chunks.close()
        self._scoring.clear()
        self._generating.clear()
        self._batch.close()


def warm_up(session: Session, rows: int) -> None:
    """Compiles for the usual requests: a chat that may fill the context, and a short one, each in company and alone.

    Every program depends on the size of the cache. The long turn goes first to settle it, leaving a page for the other.
    """
    long = max(1, session.context - 2 * PAGE)
    with session.batch(rows) as batch:
        for budgets in ([long, 1], [long], [1, 1], [1]):
            for budget in budgets:
                batch.submit([0, 0][: session.context - 1], max_tokens=budget, on_token=lambda _: False)
            while batch:
                batch.step()
            session.forget_prefix()
