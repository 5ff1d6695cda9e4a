"""`jitney check` passes on a healthy model, and each of its checks can fail."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jitney.decode.loop import decode
from jitney.decode.scoring import teacher_force_logits
from jitney.engine.device.runner import Runner
from jitney.model.ops import library
from jitney.model.text.tokenizer import Tokenizer
from support.cli import jitney
from support.data import TINY

pytestmark = pytest.mark.skipif(library.library() is None, reason="needs the native back end")
MODEL = TINY / "llama" / "model.gguf"


def failures():
    result = jitney("check", MODEL, "--precision", "fast", "--json")
    found = json.loads(result.out)
    failed = {check["name"] for check in found["checks"] if check["result"] != "passed"}
    assert (len(found["checks"]), result.status, found["passed"]) == (5, int(bool(failed)), not failed)
    return failed


def tamper(monkeypatch, target, rows, change):
    """Changes what one program returns on the native back end."""
    run = Runner.run

    def tampered(runner, program, sequences, count, *inputs, **options):
        results, interval = run(runner, program, sequences, count, *inputs, **options)
        if (program, count, runner.placement.backend) == (target, rows, "native"):
            results = results[0], change(results[1])
        return results, interval

    monkeypatch.setattr(Runner, "run", tampered)


def one_bit_off(burst):
    logprobs = np.nextafter(burst.scores.logprobs, np.float32(0))
    return replace(burst, scores=replace(burst.scores, logprobs=logprobs))


def test_a_healthy_model_passes():
    assert not failures()
    assert jitney("check", MODEL, "--precision", "fast").out.count("bit-identical") == 2


def test_infinite_logits_fail(monkeypatch):
    tamper(monkeypatch, teacher_force_logits, 1, lambda logits: np.where(logits == logits.min(), -np.inf, logits))
    assert failures() == {"finite logits", "against the reference"}


def test_logits_unlike_the_reference_fail(monkeypatch):
    tamper(monkeypatch, teacher_force_logits, 1, lambda logits: logits * 1.5)
    assert failures() == {"against the reference"}


@pytest.mark.parametrize(("rows", "name"), [(1, "cached against whole"), (4, "batched against alone")])
def test_one_bit_of_difference_fails_on_the_native_back_end(monkeypatch, rows, name):
    tamper(monkeypatch, decode, rows, one_bit_off)
    assert failures() == {name}


def test_a_tokenizer_that_loses_text_fails(monkeypatch):
    whole = Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda *given: whole(*given).replace("\t", " "))
    assert failures() == {"tokenizer round trip"}
