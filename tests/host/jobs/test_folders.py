"""Jobs with an output for each input file."""

import fcntl
import itertools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import zstandard

import jitney as api
from jitney.cli import jobs
from jitney.data.storage import File
from jitney.jobs.driver import JobStatus
from support.backends import needs_native
from support.cli import jitney
from support.data import TINY
from support.scoring import interrupt, lasting, model, outputs, score, tree, write_rows, write_shards

pytestmark = needs_native


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("corpus"), 3, rows=6)


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return score(corpus, f"{out}/").json, out


@pytest.fixture
def own(corpus, tmp_path):
    """A corpus to change."""
    return shutil.copytree(corpus, tmp_path / "corpus")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_each_input_gets_the_rows_that_it_would_get_alone(corpus, unbroken):
    summary, out = unbroken
    assert sorted(outputs(out)) == ["000.jsonl", "001.jsonl", "more/002.jsonl"]
    for name, data in outputs(out).items():
        assert list(map(json.loads, data.splitlines())) == api.score(model(), corpus / f"{name}.zst", batch_size=4)
    everything = api.score(model(), corpus, batch_size=4)
    assert (summary["files"], summary["rows"], summary["timings"]["loads"]) == (3, 18, 1)
    assert summary["logprob"] == everything.receipt["numbers"]["logprob"]


def test_a_rerun_does_only_what_is_missing(corpus, unbroken, out):
    interrupt(corpus, f"{out}/", blocks=3)
    assert list(outputs(out)) == ["000.jsonl"]
    resumed = score(corpus, f"{out}/").json
    assert (resumed["resumed"], lasting(resumed), tree(out)) == (10, lasting(unbroken[0]), tree(unbroken[1]))
    (out / "001.jsonl").unlink()
    assert (score(corpus, out).json["resumed"], tree(out)) == (12, tree(unbroken[1]))


@pytest.mark.parametrize("step", range(3))
def test_a_crash_at_any_step_of_publishing_leaves_no_part_of_a_file(corpus, unbroken, out, monkeypatch, step):
    receive, steps = File.receive, ["000.jsonl.rows.job", "000.jsonl.job", "000.jsonl"]

    def crash(self, draft):
        if self.path.endswith(steps[step]):
            raise KeyboardInterrupt
        receive(self, draft)

    monkeypatch.setattr(File, "receive", crash)
    assert (score(corpus, f"{out}/").status, outputs(out)) == (130, {})
    monkeypatch.undo()
    assert score(corpus, out).status == 0 and tree(out) == tree(unbroken[1])


def test_another_job_is_not_mixed_in(corpus, unbroken, out):
    shutil.copytree(unbroken[1], out)
    new = write_rows(out.parent / "new.jsonl", [{"text": "a"}])
    assert "model.weights" in score(new, out, model=TINY / "qwen2" / "model.gguf").refusal
    assert "long" in score(corpus, out, "--long", "truncate").refusal
    assert "--output-format jsonl" in score(corpus, out, "--output-format", "csv").refusal
    with (out / ".jitney" / "lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process" in score(corpus, out).refusal
    assert tree(out) == tree(unbroken[1])
    assert score(new, out, "--output-format", "parquet", "--overwrite").status == 0
    assert list(outputs(out)) == ["new.parquet"] and len(pyarrow.parquet.read_table(out / "new.parquet")) == 1


def test_no_file_is_replaced_or_left_stale_in_silence(own, unbroken, out):
    shutil.copytree(unbroken[1], out)
    shard = own / "000.jsonl.zst"
    lines = zstandard.decompress(shard.read_bytes())
    shard.write_bytes(zstandard.compress(b"\n" + lines))
    assert score(own, out).json["resumed"] == 18
    shard.write_bytes(zstandard.compress(lines + b'{"text": "a"}'))
    assert "delete that output" in score(own, out).refusal
    (out / "000.jsonl").unlink()
    (out / "001.jsonl").write_text("mine")
    assert "001.jsonl has been changed" in score(own, out).refusal
    write_rows(own / "000.jsonl", [{"text": "a"}])
    assert "would both be written" in score(own, out).refusal
    assert "being read" in score(own / "000.jsonl", own, "--overwrite").refusal


def test_a_corrupt_shard_is_named_and_the_others_can_finish(corpus, own, unbroken, out):
    shard = own / "001.jsonl.zst"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "001.jsonl.zst" in score(own, f"{out}/").refusal
    rest = score(own, out, "--keep-going")
    assert (rest.status, json.loads(rest.out)["failed"][0]["input"]) == (1, str(shard)) and str(shard) in rest.err
    assert sorted(outputs(out)) == ["000.jsonl", "more/002.jsonl"]
    shutil.copy(corpus / shard.name, shard)
    assert score(own, out).json["resumed"] == 12 and outputs(out) == outputs(unbroken[1])


def test_a_finished_shard_that_turns_corrupt_keeps_its_output_and_does_not_stop_the_others(corpus, own, unbroken, out):
    shutil.copytree(unbroken[1], out)
    (out / "001.jsonl").unlink()
    shard = own / "000.jsonl.zst"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "add --keep-going" in score(own, out).refusal
    rest = score(own, out, "--keep-going")
    summary = json.loads(rest.out)
    assert (rest.status, summary["files"], [each["input"] for each in summary["failed"]]) == (1, 2, [str(shard)])
    assert outputs(out) == outputs(unbroken[1])
    shutil.copy(corpus / shard.name, shard)
    assert score(own, out).json["resumed"] == 18


def test_a_flag_that_gets_past_a_long_row_keeps_the_finished_files(own, out):
    write_rows(own / "z.jsonl", [{"text": "a"}, {"tokens": [5] * 100}])
    assert "z.jsonl, line 2" in score(own, f"{out}/", "--context", 80).refusal
    assert "another job" in score(own, out, "--context", 8, "--long", "truncate").refusal
    for resumed in (19, 20):
        assert score(own, out, "--context", 80, "--long", "truncate").json["resumed"] == resumed


def test_shards_of_the_files_share_a_folder_inside_the_input(own, unbroken):
    (own / "empty.jsonl").touch()
    found = [score(own, f"{own}/out/", "--shard", f"{index}/2").json["files"] for index in range(2)]
    assert (found, outputs(own / "out")) == ([2, 2], outputs(unbroken[1]) | {"empty.jsonl": b""})
    assert "delete the folder" in score(own, own / "out", "--shard", "0/2", "--overwrite").refusal


def test_a_folder_job_is_reproduced_from_its_summary_or_its_folder(own, unbroken):
    summary, out = unbroken
    assert api.reproduce(summary).identical and jitney("reproduce", out, "--text", own).status == 0
    shutil.copy(own / "000.jsonl.zst", own / "001.jsonl.zst")
    assert not api.reproduce(summary, text=own).same_numbers


def test_progress_covers_the_whole_job_and_counts_only_new_work_in_its_rate(corpus, out):
    status = JobStatus(size=1000, size_done=400, size_resumed=300, files=10, files_done=4, rows=1200, new_tokens=5000)
    assert jobs.describe(replace(status, seconds=20)) == "4 of 10 files, 1,200 rows, 250 tokens/s, 0:02:00 left"
    assert "3 of 3 files, 18 rows" in score(corpus, f"{out}/").err


def test_the_first_rate_counts_the_time_of_the_first_block(corpus, out, monkeypatch):
    shown, clock = [], itertools.count(step=10)
    monkeypatch.setattr("jitney.jobs.driver.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(jobs, "describe", lambda status: shown.append(status) or "")
    score(corpus, f"{out}/")
    assert shown[0].new_tokens and shown[0].seconds == 10
