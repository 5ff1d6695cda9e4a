"""Every verb applies an adapter, and receipts and jobs keep to it."""

import shutil
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

import jitney
from jitney import JitneyError
from jitney.engine.device.runner import Runner
from support import cli, verbs
from support.adapters import TOKENS, peft_folder, reference
from support.scoring import MODEL, interrupt, read_rows, score, write_rows
from support.sessions import session_of, tiny

EXPECTED = reference("llama")["logprobs"]
SLOW = pytest.mark.exhaustive


@pytest.fixture
def adapter(tmp_path):
    return peft_folder(tmp_path / "adapter")


@pytest.fixture
def other(tmp_path):
    return peft_folder(tmp_path / "other", lora_alpha=4)


@pytest.mark.parametrize(
    "verb",
    ["generate", "chat", "score", "perplexity", "compare", "check", "bench", "serve", pytest.param("eval", marks=SLOW)],
)
def test_a_verb_runs_the_model_with_the_adapter(verb, adapter, tmp_path):
    (text := tmp_path / "text.txt").write_text(verbs.TEXT)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": verbs.TEXT}])
    rest = {
        "generate": ["--prompt", "a"],
        "score": [rows, "-o", tmp_path / "out.jsonl"],
        "perplexity": [text],
        "compare": [MODEL, "--text", text],
        "serve": ["--port", 0],
        "eval": ["--tasks", "local_rolling", "--include_path", verbs.DATA / "tasks"],
    }

    def stop(self, network, weights, *others):
        raise JitneyError(f"stopped with {sorted(weights['blocks']['attn_v'])}")

    with mock.patch.object(Runner, "__init__", stop), verbs.own_tasks_only() if verb == "eval" else nullcontext():
        result = cli.jitney(verb, MODEL, *rest.get(verb, ()), "--adapter", adapter, stdin=b"Hello\n")
    assert "stopped with ['kernel', 'lora_a', 'lora_b']" in result.err


def test_set_adapter_forgets_prefixes_and_can_be_undone(adapter):
    session, loaded = session_of(), jitney.load(MODEL, adapter=adapter)
    plain = session.score(TOKENS * 3).token_logprobs
    session.set_adapter(loaded.adapter)
    adapted = session.score(TOKENS * 3).token_logprobs
    np.testing.assert_allclose(adapted[: len(EXPECTED)], EXPECTED, atol=1e-4)
    np.testing.assert_array_equal(adapted, jitney.Session(loaded).score(TOKENS * 3).token_logprobs)
    session.set_weights(tiny().weights)
    np.testing.assert_array_equal(session.score(TOKENS * 3).token_logprobs, adapted)
    session.set_adapter(None)
    np.testing.assert_array_equal(session.score(TOKENS * 3).token_logprobs, plain)


@SLOW
@pytest.mark.parametrize("where", [{"backend": "xla"}, {"mesh": "model=2"}], ids=str)
def test_other_placements_apply_it(where, adapter):
    session = session_of(**where, fallback=False)
    session.set_adapter(jitney.load(MODEL, adapter=adapter).adapter)
    np.testing.assert_allclose(session.score(TOKENS).token_logprobs, EXPECTED, atol=1e-4)


def test_reproduce_uses_the_receipts_adapter(adapter, other, tmp_path):
    rows, saved = write_rows(tmp_path / "rows.jsonl", [{"tokens": TOKENS}]), tmp_path / "result.json"
    saved.write_text(score(rows, tmp_path / "out.jsonl", "--adapter", adapter).out)
    assert read_rows(tmp_path / "out.jsonl")[0]["logprob"] == pytest.approx(sum(EXPECTED), abs=1e-4)
    assert jitney.reproduce(saved).identical
    assert jitney.reproduce(saved, adapter=other).cause == "the adapter is not the recorded one"
    moved = shutil.move(adapter, tmp_path / "moved")
    assert "say where it is with --adapter" in cli.jitney("reproduce", saved).refusal
    assert cli.jitney("reproduce", saved, "--adapter", moved, "--json").json["identical"]


def test_an_adapter_in_memory_is_reproduced_from_its_saved_copy(adapter, tmp_path):
    session, rows = session_of(), [{"tokens": TOKENS}]
    session.set_adapter(loaded := jitney.load(MODEL, adapter=adapter).adapter)
    result = jitney.score(session, rows, batch_size=4)
    with pytest.raises(JitneyError, match="adapter did not come from a file"):
        jitney.reproduce(result, text=rows)
    loaded.save(tmp_path / "saved")
    assert jitney.reproduce(result, text=rows, adapter=tmp_path / "saved").identical


def test_a_job_does_not_mix_adapters(adapter, other, tmp_path):
    rows, out = write_rows(tmp_path / "rows.jsonl", [{"tokens": TOKENS}] * 24), tmp_path / "out.jsonl"
    interrupt(rows, out, "--adapter", adapter)
    for flags in ([], ["--adapter", other]):
        assert "model.adapter.values was" in score(rows, out, *flags).refusal
    assert score(rows, out, "--adapter", adapter).json["resumed"]

    shards = [tmp_path / f"{index}.jsonl" for index in range(2)]
    for index, own in enumerate((adapter, other)):
        assert score(rows, shards[index], "--shard", f"{index}/2", "--adapter", own).json
    assert "adapter" in cli.jitney("merge", *shards, "-o", tmp_path / "merged.jsonl").refusal


def test_a_batch_scorer_loads_it(adapter):
    batch = jitney.BatchScorer(MODEL, adapter=adapter, batch_size=4)({"tokens": [TOKENS]})
    assert batch["logprob"][0] == pytest.approx(sum(EXPECTED), abs=1e-4)
    with pytest.raises(JitneyError, match="adapter goes with a model's name"):
        jitney.BatchScorer(tiny(), adapter=adapter)


def test_tables_tell_an_adapted_model_from_its_base(adapter):
    base, adapted, in_memory = tiny(), jitney.load(MODEL, adapter=adapter), session_of()
    in_memory.set_adapter(jitney.lora(base))
    results = [jitney.perplexity(model, verbs.TEXT, context=32, windows=1) for model in (base, adapted, in_memory)]
    names = [line.partition(",")[0] for line in jitney.show(results, format="csv").splitlines()[1:]]
    assert names == ["model.gguf", "model.gguf + adapter", "model.gguf + an adapter"]


def test_compare_sets_a_base_against_its_adapter(adapter, tmp_path):
    (text := tmp_path / "text.txt").write_text(verbs.TEXT)
    command = "compare", MODEL, "--text", text, "--context", 32, "--json"
    assert "or an --adapter" in cli.jitney(*command).refusal
    found = cli.jitney(*command, "--adapter", adapter).json
    expected = jitney.compare(tiny(), [jitney.load(MODEL, adapter=adapter)], text, context=32).models
    assert [model["name"] for model in found["models"]] == ["model.gguf", "model.gguf + adapter"]
    assert [model["nll"] for model in found["models"]] == [model.nll for model in expected]
    assert found["models"][1]["kl_mean"] > 0
    assert jitney.reproduce(found, adapter=shutil.move(adapter, tmp_path / "moved")).identical


def test_a_new_adapter_says_that_it_replaces_the_loaded_one(adapter, caplog):
    jitney.lora(tiny())
    assert "takes the place" not in caplog.text
    jitney.lora(jitney.load(MODEL, adapter=adapter))
    assert "takes the place" in caplog.text
