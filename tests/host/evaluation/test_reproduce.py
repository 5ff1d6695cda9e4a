import json
import shutil

import pytest

import jitney
from jitney.evaluation.saved import as_json
from support.backends import needs_native
from support.cli import jitney as command
from support.data import TINY
from support.evaluation import CONTEXT, CORPUS, DATA, LLAMA, references, session, with_bos

STORED = DATA / "result-format-1.json"


def names(found):
    return {difference.name for difference in found.differences}


def saved(path, *arguments):
    path.write_text(json.dumps(command(*arguments, "-c", CONTEXT, "--json").json), "utf-16")  # as PowerShell does
    return path


@pytest.fixture(scope="module")
def result():
    return jitney.perplexity(session(), CORPUS)


def test_a_result_is_identical_after_its_files_move(tmp_path):
    model, text = shutil.copy(LLAMA.parent / "model.gguf", tmp_path), shutil.copy(CORPUS, tmp_path)
    path = saved(tmp_path / "result.json", "perplexity", model, text, "--protocol", "sliding", "--stride", 20)
    assert command("reproduce", path, "--json").json["identical"] is True
    moved = shutil.move(model, tmp_path / "moved.gguf")
    assert "--model" in command("reproduce", path).refusal
    (tmp_path / "crlf.txt").write_bytes(CORPUS.read_bytes().replace(b"\n", b"\r\n"))
    assert command("reproduce", path, "--model", moved, "--text", tmp_path / "crlf.txt").out.startswith("Identical")
    different = command("reproduce", path, "--model", LLAMA)
    assert (different.status, "model.weights was" in different.out) == (1, True)


def test_a_model_from_the_hub_is_found_in_another_machines_cache(result, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    stated, commit = as_json(result), "a" * 40
    origin = {"repository": "owner/tiny", "revision": "main", "commit": commit, "file": None}
    stated["receipt"]["model"] |= {"path": str(tmp_path / "gone"), "revision": origin}
    with pytest.raises(jitney.JitneyError, match=f"jitney pull owner/tiny@{commit}"):
        jitney.reproduce(stated)
    shutil.copytree(LLAMA, tmp_path / "models--owner--tiny" / "snapshots" / commit)
    assert jitney.reproduce(stated).identical


def test_what_differs_is_named(result, tmp_path):
    numbers, text = {"numbers.nll", "numbers.logprobs"}, CORPUS.read_text("utf-8")
    other = jitney.reproduce(result, model=session("qwen2"))
    assert (names(other), other.same_numbers) == ({"model.weights", "model.architecture", *numbers}, False)
    assert names(jitney.reproduce(result, precision="fast")) == {"environment.precision", *numbers}
    # The recorded prefix token holds, which is none.
    assert names(jitney.reproduce(result, model=with_bos(tmp_path))) == {"model.tokenizer"}
    assert {"text.sha256", "scored.ids"} <= names(jitney.reproduce(result, model=session(), text=text.upper()))
    longer = jitney.reproduce(result, model=session(), text=text + "!")  # in the tail that is dropped
    assert (longer.identical, longer.same_numbers, names(longer)) == (False, True, {"text.sha256", "text.bytes"})


def test_an_edited_figure_is_found(result):
    found = jitney.reproduce({"perplexity": 5.5, "nll": result.nll, "receipt": result.receipt}, model=session())
    assert [str(difference) for difference in found.differences] == [
        f"perplexity was 5.5 and is now {result.perplexity}"
    ]


def elsewhere(result, factor):
    """As if another processor had given it."""
    stated = as_json(result)
    stated["perplexity"] *= factor
    stated["receipt"]["numbers"]["logprobs"] = "0" * 64
    stated["receipt"]["environment"]["instruction_set"] = "neon"
    return stated


@needs_native
def test_the_size_and_the_cause_of_a_difference_are_told(result, tmp_path):
    (path := tmp_path / "result.json").write_text(json.dumps(elsewhere(result, 1 + 3e-8)))
    found = jitney.reproduce(path, model=session(), tolerance=1e-7)
    assert (found.identical, found.within_tolerance) == (False, True)
    assert found.relative_difference == pytest.approx(3e-8, rel=1e-4) and "JITNEY_ISA=neon" in found.cause
    plain = command("reproduce", path)
    assert plain.status == 1 and "3.0e-08" in plain.out and "7 digits" in plain.out and "JITNEY_ISA" in plain.out
    assert [command("reproduce", path, "--tolerance", share).status for share in (1e-7, 1e-8, -1)] == [0, 1, 2]
    assert "seldom" in jitney.reproduce(elsewhere(result, 1.1), model=session()).cause


def test_no_tolerance_covers_other_inputs_or_an_edited_figure(result):
    other = jitney.reproduce(result, model=session("qwen2"), tolerance=1)
    assert (other.within_tolerance, "weights" in other.cause) == (False, True)
    edited = as_json(result) | {"word_perplexity": 1.0}
    edited["receipt"]["environment"]["versions"]["jax"] = "0.4"
    found = jitney.reproduce(edited, model=session(), tolerance=1)
    assert (found.within_tolerance, "edited" in found.cause) == (False, True)


def test_a_narrow_interval_of_format_1_is_corrected_and_is_no_difference(result):
    stated = as_json(result) | {"interval": [result.perplexity - 1, result.perplexity + 1]}
    assert not jitney.reproduce(stated, model=session()).identical
    stated["receipt"]["format"] = 1
    stated["receipt"]["model"]["tokenizer"] = session().model.tokenizer.format_1().digest
    stated["receipt"]["protocol"] = {"name": "disjoint", "context": CONTEXT, "stride": None, "windows": None}
    found = jitney.reproduce(stated, model=session())
    assert found.identical and found.result.interval == result.interval and "too narrow" in found.notices[0]


def test_xla_runs_again_at_the_same_batch_size():
    first = jitney.perplexity(session(backend="xla"), CORPUS, batch_size=2)
    found = jitney.reproduce(first.receipt)
    assert found.identical
    assert (found.result.route.backend, found.result.receipt["environment"]["batch_size"]) == ("xla", 2)


def test_comparisons_and_scoring_jobs(tmp_path):
    other = TINY / "qwen2" / "hf"
    compared = saved(tmp_path / "a.json", "compare", LLAMA, other, "--text", CORPUS, "--windows", 1)
    assert jitney.reproduce(compared, model=[session(), session("qwen2")]).identical
    assert "models.1.numbers.kl_mean" in names(jitney.reproduce(compared, model=[session(), session()]))
    assert "has 2 models, but 1" in command("reproduce", compared, "--model", LLAMA).refusal
    scored = saved(tmp_path / "b.json", "score", LLAMA, CORPUS, "-o", tmp_path / "out.jsonl", "--long", "rolling")
    assert command("reproduce", scored, "--json").json["identical"] is True
    (tmp_path / "other.txt").write_text("Another row.\n")
    assert "numbers.output" in names(jitney.reproduce(scored, model=session(), text=tmp_path / "other.txt"))


def test_a_result_of_format_1_still_opens():
    """Never regenerate this file. Its last bits belong to the machine that made it, but its hashes do not."""
    found = jitney.reproduce(STORED, model=LLAMA, text=CORPUS, backend="auto")
    assert not [name for name in names(found) if not name.startswith(("environment.", "numbers."))]
    assert found.result.perplexity == pytest.approx(references()["protocols"]["plain"]["sliding"]["perplexity"], 1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "upgrade Jitney"),
        ('"receipt"', '"bill"', "holds no receipt"),
        ("{", "", "is not JSON"),
        ('"kind": "perplexity"', '"kind": "bench"', "only results of"),
        ('"stride": 12', '"stride": "12"', "its protocol.stride is '12'"),
        ('"environment"', '"weather"', "it has no environment"),
        ('"device": "cpu"', '"device": "tpu"', "pass --device"),
    ],
)
def test_bad_results_are_refused(tmp_path, old, new, message):
    (path := tmp_path / "result.json").write_text(STORED.read_text().replace(old, new))
    assert message in command("reproduce", path, "--model", LLAMA, "--text", CORPUS).refusal
