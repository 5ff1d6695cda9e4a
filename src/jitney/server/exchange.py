"""One request's jobs, as the event loop sees them."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from starlette.requests import ClientDisconnect

from jitney.engine.generation.job import Job, Prompt
from jitney.engine.results import Token, Turn
from jitney.engine.settings import Settings
from jitney.model.errors import ComputeError
from jitney.server.errors import ApiError
from jitney.server.worker import Order, Worker


@dataclass(frozen=True)
class ChoiceNews:
    """A choice's new tokens, and its result if it has ended."""

    choice: int
    tokens: list[Token]
    turn: Turn | None


class Exchange:
    def __init__(self, worker: Worker) -> None:
        self.choices = 0  # its share of the server's capacity
        self.orders: list[Order] = []
        self.tokenizer = worker.session.model.tokenizer
        self.most_tokens = worker.session.context - 1  # of a prompt
        self._worker = worker
        self._cancel = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Job | Exception] = asyncio.Queue()

    @property
    def jobs(self) -> list[Job]:
        return [job for order in self.orders for job in order.jobs]

    def start(self, prompts: Sequence[Prompt], n: int, settings: dict[str, Any], score: bool = False) -> None:
        """Starts `n` choices for each prompt, or refuses them all. Several get the seeds of `generate_many`."""
        common = Settings.checked(**settings)
        checking = self._worker.session.batch(1)  # never stepped: it only makes the jobs
        for index, prompt in enumerate(prompts):
            each = [common] if len(prompts) * n == 1 else [common.for_sample(index, sample) for sample in range(n)]
            jobs = [checking.submit(prompt, cancel=self._cancel, **asdict(one)) for one in each]
            self.orders.append(Order(jobs, self._notify, self._cancel, score))
        for order in self.orders:
            self._worker.submit(order)

    def cancel(self) -> None:
        self._cancel.set()
        self._news.put_nowait(ClientDisconnect())

    async def progress(self) -> AsyncIterator[ChoiceNews]:
        """Ends when every choice has."""
        places = {job: index for index, job in enumerate(self.jobs)}
        heard = dict.fromkeys(places, 0)
        while heard:
            news = await self._news.get()
            if isinstance(news, Exception):
                raise _for_the_client(news)
            if news in heard:
                # The worker goes on meanwhile. Once it has set the turn, it adds no more tokens.
                turn = news.turn
                if turn is not None and news.error:
                    raise ApiError(400, str(news.error))
                tokens = news.generated[heard[news] :]
                heard[news] += len(tokens)
                if turn is not None:
                    del heard[news]
                yield ChoiceNews(places[news], tokens, turn)

    def _notify(self, news: Job | Exception) -> None:
        with suppress(RuntimeError):  # the loop closes before the worker stops
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


def _for_the_client(error: Exception) -> Exception:
    if isinstance(error, ClientDisconnect):
        return error
    cause = str(error) if isinstance(error, ComputeError) else "the server's log has the details"
    return ApiError(500, f"generation failed: {cause}")
