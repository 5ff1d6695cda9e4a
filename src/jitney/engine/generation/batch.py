"""The one generation loop of the host. A single turn is a batch of one row."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

from jitney.decode.rows import Emitted
from jitney.engine.cache.manager import CachedSequence
from jitney.engine.device.engine import Engine
from jitney.engine.device.layer_times import time_layers
from jitney.engine.device.runner import Runner
from jitney.engine.edits import EditSet, GivenEdits
from jitney.engine.generation.bursts import Bursts, Running, tokens_of
from jitney.engine.generation.interrupts import on_interrupt
from jitney.engine.generation.job import Job, OnToken, Prompt, encode_prompt
from jitney.engine.generation.speculator import Speculator
from jitney.engine.settings import Settings
from jitney.model.ops.base import Precision


class Batch:
    """Jobs that decode together, joining and leaving between bursts. One thread calls `step`; any may submit."""

    def __init__(self, engine: Engine, precision: Precision, bursts: Bursts, speculator: Speculator | None) -> None:
        self._engine, self._precision, self._bursts, self._speculator = engine, precision, bursts, speculator
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, tuple[Runner, CachedSequence]] = {}

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of jobs that have not ended."""
        return len(self._waiting) + len(self._running)

    def submit(
        self,
        prompt: Prompt,
        *,
        parse_special: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        edits: GivenEdits = None,
        on_token: OnToken | None = None,
        cancel: threading.Event | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> Job:
        """Refuses a bad prompt or setting at once, and otherwise queues the turn."""
        encoded = encode_prompt(self._engine, prompt, parse_special, chat_template_kwargs)
        checked, edit_set = Settings.checked(**settings), EditSet.of(self._engine.model, edits)
        return self.add(Job(self._engine, encoded, checked, on_token, cancel, timeout, edit_set))

    def add(self, job: Job) -> Job:
        self._waiting.append(job)
        return job

    def step(self) -> list[Job]:
        """Runs a prefill chunk, a burst or one of each, delivers the tokens, and returns the jobs that have ended."""
        ended = self._retire()
        if self:
            jobs, burst = self._engine.step(self._precision, self._advance)
            if burst is not None:
                _deliver(jobs, burst)
        return ended + self._retire()

    def step_or_interrupt(self) -> list[Job]:
        """`step`, in which Ctrl-C cancels every job."""
        try:
            with on_interrupt(self.cancel):
                return self.step()
        except KeyboardInterrupt:
            return self.close()

    def prepare(self) -> None:
        """Admits, reserves and compiles for the jobs submitted so far."""

        def compile_all(runner: Runner) -> None:
            self._admit(runner)
            if running := self._sequences():
                runner.compile_prefill(next(iter(running.values())))
                if self._speculator:
                    self._speculator.compile(self._bursts, runner, running)
                else:
                    self._bursts.compile(runner, running)

        self._retire()
        self._engine.step(self._precision, compile_all)

    def cancel(self) -> None:
        for job in [*self._running, *self._waiting.copy()]:
            job.cancel()

    def close(self) -> list[Job]:
        """Ends every job as cancelled, and returns them."""
        self.cancel()
        return self._retire(everywhere=True)

    def _retire(self, everywhere: bool = False) -> list[Job]:
        ended = [job for job in self._running if job.poll()]
        for job in ended:
            # A pass that ended in an error may have fed more tokens than the job was given.
            self._engine.release(*self._running.pop(job), reusable=job.error is None)
        # A long queue is not searched at every step: its cancelled jobs end as they near the front.
        for index in reversed(range(len(self._waiting) if everywhere else min(len(self._waiting), 256))):
            if self._waiting[index].poll():
                ended.append(self._waiting[index])
                del self._waiting[index]
        for job in ended:
            if self._speculator:
                self._speculator.release(job)
            job.conclude(self._engine.route(self._precision), self._engine.load_s)
        return ended

    def _advance(self, runner: Runner) -> tuple[list[Job], Emitted | None]:
        compiled = runner.programs.compile_s
        self._admit(runner)
        running, burst = self._sequences(), None
        if unfilled := {job: sequence for job, sequence in running.items() if sequence.unfilled}:
            self._bursts.prefill(runner, unfilled, "prefill")
            self._engine.batched_prefills += 1
            # Bursts are cheapest when all rows are in them, so only a stream that is being read gets one meanwhile.
            read = any(job.streamed and job not in unfilled for job in running)
            running = {job: sequence for job, sequence in running.items() if read and not sequence.unfilled}
        if running and self._speculator:
            running, burst = self._speculator.run(self._bursts, runner, running)
        elif running:
            burst = self._bursts.decode(runner, running)
        for job in self._running:
            job.note_time(compile_s=runner.programs.compile_s - compiled)
        return list(running), burst

    def _admit(self, runner: Runner) -> None:
        for job, (_, sequence) in self._running.items():
            if sequence.lost:
                self._open(runner, job)
        while self._waiting and len(self._running) < self._bursts.rows and not self._waiting[0].poll():
            job = self._waiting[0]
            # Edits apply to a whole forward, so a job with others waits until the batch is empty.
            if self._running and job.edits != next(iter(self._running)).edits:
                break
            # Waiting for another row's prefill lets samples of one prompt share its pages.
            if self._running and runner.cache.awaits(job.prompt.tokens[:-1], job.edits):
                break
            if self._engine.trace and self._engine.trace.layers:
                time_layers(runner, self._engine.trace, job.prompt.tokens)
            self._open(runner, job)
            self._waiting.popleft()

    def _open(self, runner: Runner, job: Job) -> None:
        sequence = runner.cache.open(
            job.tokens[:-1], job.limit - 1, mark=job.prompt.history, keep=self._bursts.rows, edits=job.edits
        )
        self._running[job] = runner, sequence
        job.reused = min(len(sequence.tokens), len(job.prompt.tokens))
        self._engine.witness("generate", job.prompt.tokens)

    def _sequences(self) -> Running:
        return {job: sequence for job, (_, sequence) in self._running.items()}


def _deliver(jobs: list[Job], burst: Emitted) -> None:
    """A callback that raises ends its own job. The others still get their tokens, since their cache has moved on."""
    raised: list[BaseException] = []
    for row, job in enumerate(jobs):
        try:
            for token in tokens_of(burst, row, job.settings.top_logprobs):
                if not job.poll():
                    job.deliver(*token)
        except BaseException as error:
            job.cancel()
            raised.append(error)
    if raised:
        raise raised[0]
