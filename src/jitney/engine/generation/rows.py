"""Jobs as the arrays that a compiled loop takes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jitney.decode.processors import ProcessorStates
from jitney.decode.rows import Rows
from jitney.decode.sampling import LogitBias, Penalties, Sampling
from jitney.engine.buckets import bucket
from jitney.engine.generation.grammars import constraints_of
from jitney.engine.generation.job import Job
from jitney.model.errors import JitneyError
from jitney.model.ops.base import Truncation

LEAST_STOPS, LEAST_BIASES = 16, 512  # room that every row has, so that the usual settings share one program
_BEYOND = 2**30  # more than any length or id


def rows_of(jobs: Sequence[Job], rows: int, capacity: int, on_host: bool = False) -> Rows:
    """The jobs as the first rows of a batch. The others copy the first job's settings, and are done from the start.

    NumPy's arrays stand in for JAX's, and reach the device with the call.
    """
    histories, padded = [job.tokens for job in jobs], [*jobs, *[jobs[0]] * (rows - len(jobs))]
    lengths: Any = np.array([len(history) for history in histories] + [1] * (rows - len(jobs)), np.int32)
    limits: Any = np.array([job.limit for job in padded], np.int32)
    stop_ids = _table([list(job.stop_ids) for job in jobs], rows, LEAST_STOPS, -1, np.int32)
    tokens: Any = np.zeros((rows, capacity), np.int32)
    for row, history in enumerate(histories):
        tokens[row, : len(history)] = history
    done: Any = np.arange(rows) >= len(jobs)
    return Rows(tokens, lengths, limits, stop_ids, done, _sampling(padded, lengths, on_host))


def _sampling(jobs: Sequence[Job], lengths: Any, on_host: bool) -> Sampling:
    def setting(name: str, dtype: type = np.float32) -> Any:
        return np.array([getattr(job.settings, name) for job in jobs], dtype)

    # Top-p 0 keeps the best token, as any very small share does.
    top_p = np.maximum(setting("top_p"), np.float32(1e-30))
    last_n, biases = setting("repeat_last_n", np.int32), [dict(job.settings.logit_bias) for job in jobs]
    last_n[last_n < 0] = _BEYOND
    prompt_lengths: Any = np.array([len(job.prompt.tokens) for job in jobs], np.int32)
    return Sampling(
        Truncation(setting("temperature"), setting("top_k", np.int32), top_p, setting("min_p")),
        setting("repeat_penalty"),
        last_n,
        setting("seed", np.uint64).view(np.uint32).reshape(-1, 2),
        LogitBias(
            _table([list(bias) for bias in biases], len(jobs), LEAST_BIASES, _BEYOND, np.int32),
            _table([list(bias.values()) for bias in biases], len(jobs), LEAST_BIASES, 0, np.float32),
        ),
        Penalties(setting("presence_penalty"), setting("frequency_penalty"), prompt_lengths),
        constraints_of([job.matcher for job in jobs], on_host),
        ProcessorStates(_stacked([job.processor_states for job in jobs]), lengths)
        if jobs[0].processor_states
        else None,
    )


def _table(entries: Sequence[Sequence[float]], rows: int, least: int, padding: float, dtype: type) -> Any:
    table: Any = np.full((rows, bucket(max(map(len, entries)), least)), padding, dtype)
    for row, values in enumerate(entries):
        table[row, : len(values)] = values
    return table


def _stacked(states: Sequence[Any]) -> Any:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    except ValueError as error:
        raise JitneyError(f"a processor's state must have the same shapes for every prompt: {error}") from None
