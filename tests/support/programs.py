"""The three compiled programs, inputs for them, and quicker ways to compile."""

from functools import partial

import jax
import numpy as np

from jitney.decode.loop import decode, prefill
from jitney.decode.rows import Rows
from jitney.decode.sampling import Sampling
from jitney.decode.scoring import teacher_force
from jitney.model.ops.base import Truncation

PROGRAMS = {"prefill": prefill, "decode": decode, "score": teacher_force}
UNOPTIMIZED = {"xla_backend_optimization_level": 0}  # the same HLO, compiled sooner
# Not for tests of HLO, or of bits that XLA computes. Its older emitters take half the time; JAX 0.11 has dropped them.
QUICK = UNOPTIMIZED | ({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {})
quick_jit = partial(jax.jit, compiler_options=QUICK)


def greedy_rows(tokens, length):
    """Rows that hold their first `length` tokens, and may fill the rest."""

    def each(value, dtype=np.int32):
        return np.full(len(tokens), value, dtype)

    truncation = Truncation(each(0, np.float32), each(0), each(1, np.float32), each(0, np.float32))
    sampling = Sampling(truncation, each(1, np.float32), each(0), np.zeros((len(tokens), 2), np.uint32))
    return Rows(tokens, each(length), each(tokens.shape[1]), each(-1)[:, None], each(False, bool), sampling)


def inputs_of(program, rows, tokens):
    """What follows the state in a call, and the keywords. Scoring has two chunks, so that its scan stays a loop."""
    ids, counts = np.ones((rows, tokens + 1), np.int32), np.full(rows, tokens, np.int32)
    if program == "decode":
        return (greedy_rows(ids, 1), np.int32(tokens)), {}
    return ((ids[:, 1:], counts), {}) if program == "prefill" else ((ids, counts), {"chunk": tokens // 2})
