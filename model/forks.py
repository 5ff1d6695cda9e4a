"""Refuses to compute in a process that was forked after JAX had started. Its threads are gone, so JAX would hang."""

import os
import sys

from jitney.model.errors import JitneyError

_forked = False


def refuse_if_forked() -> None:
    if _forked:
        raise JitneyError(
            "this process was forked after JAX had started, and JAX cannot run in it. Start workers with "
            'multiprocessing.get_context("spawn"), and open a session in each: a model can be passed to them.'
        )


def _note_fork() -> None:
    global _forked
    # JAX's own function for this takes a lock, which a thread of the parent may have held.
    _forked = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_note_fork)
