"""Jitney and llama.cpp behind the same two measures, each through its public interface."""

from pathlib import Path
from typing import Any

import numpy as np
from timing import prompt, rate

import jitney
from jitney.model.cores import default_threads

DEPTH = 2048
STEPS = 24


class Ours:
    def __init__(self, model: jitney.Model, precision: str = "fast") -> None:
        self.session = jitney.Session(model, precision=precision, device="cpu", backend="native")
        self.session.generate(prompt(8), max_tokens=2)

    def prefill(self, tokens: int = 512) -> float:
        """Up to the first new token."""
        self.session.prepare_turn(prompt(tokens), max_tokens=1)
        self.session.forget_prefix()
        return rate(tokens, lambda: self.session.generate(prompt(tokens), max_tokens=1))

    def decode(self, held: int = 8, steps: int = STEPS, **settings: Any) -> float:
        ids = prompt(held)
        self.session.generate(ids, max_tokens=steps, on_token=lambda _: False)
        return rate(steps, lambda: self.session.generate(ids, max_tokens=steps, ignore_eos=True, **settings))


class LlamaCpp:
    def __init__(self, path: Path) -> None:
        from llama_cpp import Llama

        threads = {"n_threads": default_threads(), "n_threads_batch": default_threads()}
        self._llama = Llama(str(path), n_ctx=DEPTH + 256, flash_attn=True, verbose=False, **threads)
        self._llama.eval(prompt(8))

    def prefill(self, tokens: int = 512) -> float:
        self._llama.reset()
        return rate(tokens, lambda: self._llama.eval(prompt(tokens)))

    def decode(self, held: int = 8) -> float:
        from llama_cpp import llama_get_logits_ith

        llama, ids = self._llama, prompt(held)
        llama.n_tokens = min(llama.n_tokens, held - 1)
        if missing := ids[llama.n_tokens : -1]:
            llama.eval(missing)

        def steps() -> None:
            token = ids[-1]
            for _ in range(STEPS):
                llama.eval([token])
                token = int(np.ctypeslib.as_array(llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),)).argmax())

        found = rate(STEPS, steps)
        llama.n_tokens = held - 1
        return found
