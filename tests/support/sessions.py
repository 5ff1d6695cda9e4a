"""Sessions on the tiny models. Sessions share compiled programs, so a fresh one is cheap."""

from contextlib import contextmanager
from functools import cache

import jax
import numpy as np

import jitney
from support.data import tiny_folder

_COMPILED = "/jax/core/compile/backend_compile_duration"


@cache
def tiny(architecture="llama", dtype=None):
    return jitney.load(tiny_folder(architecture) / "model.gguf", dtype=dtype)


def session_of(architecture="llama", **options):
    return jitney.Session(tiny(architecture), **{"precision": "exact"} | options)


def ids(count, seed=0):
    """Ordinary tokens of the tiny vocabulary."""
    return np.random.default_rng(seed).integers(3, 384, count).tolist()


def cache_of(session):
    """The session's cache, once everything that has ended has been returned to it."""
    return session._engine.step(session.route.precision, lambda runner: runner.cache)


@contextmanager
def compilations():
    """Lists what is compiled meanwhile, or fetched from the persistent cache."""
    found = []

    def listen(event, _, **details):
        if event == _COMPILED:
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
