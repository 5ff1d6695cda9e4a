"""A turn as an iterator of text."""

from collections.abc import Generator

from jitney.engine.generation.batch import Batch
from jitney.engine.generation.job import Job
from jitney.engine.results import Turn


class Stream:
    """Yields pieces of text that join to `turn.text`. Leaving early, or `close`, cancels the turn."""

    def __init__(self, batch: Batch, job: Job) -> None:
        self._batch, self._job = batch, job
        self._pieces = _pieces(batch, job)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
        self._batch.close()

    @property
    def turn(self) -> Turn | None:
        """The result, once the stream has ended or been closed."""
        return self._job.turn


def _pieces(batch: Batch, job: Job) -> Generator[str, None, None]:
    tokens = characters = 0
    with batch:
        while batch:
            batch.step_or_interrupt()
            for token in job.generated[tokens:]:
                tokens, characters = tokens + 1, characters + len(token.text)
                if token.text:
                    yield token.text
    if rest := job.result().text[characters:]:
        yield rest
