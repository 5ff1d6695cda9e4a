"""`jitney score` and `jitney merge`: what survives, and what is refused."""

import datetime
import fcntl
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from jitney import Session, load, receipts, reproduce
from jitney import score as score_in_memory
from support.backends import needs_native
from support.cli import jitney
from support.data import TINY
from support.scoring import MODEL, interrupt, lasting, mixed_rows, model, read_rows, score, write_rows

pytestmark = needs_native
ROWS = mixed_rows(40)
STORED = Path(__file__).parent / "data"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The bytes and the summary of the whole job."""
    folder = tmp_path_factory.mktemp("unbroken")
    summary = score(write_rows(folder / "in.jsonl", ROWS), folder / "out.jsonl").json
    return (folder / "out.jsonl").read_bytes(), summary


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def command(source, out, before=""):
    program = f"{before}\nimport sys, jitney.cli\nsys.exit(jitney.cli.main())"
    return [sys.executable, "-c", program, "score", MODEL, source, "-o", out, "--batch-size", "4"]


@pytest.mark.parametrize("batch_size", [1, 7, 32])
def test_the_batch_size_changes_no_byte(source, out, unbroken, batch_size):
    assert lasting(score(source, out, "--batch-size", batch_size).json) == lasting(unbroken[1])
    assert out.read_bytes() == unbroken[0]


def test_the_summary_describes_the_output(source, out):
    summary, rows = score(source, out).json, read_rows(out)
    assert [row["id"] for row in rows] == list(range(40))
    assert (summary["rows"], summary["tokens"]) == (40, sum(row["n_tokens"] for row in rows))
    assert summary["logprob"] == pytest.approx(sum(row["logprob"] for row in rows), rel=1e-14)
    assert summary["receipt"]["numbers"]["output"] == receipts.file_digest(out)
    assert reproduce(summary, model=Session(model())).result["receipt"] == summary["receipt"]
    again = score(source, out).json
    assert (again["resumed"], again["timings"]["score_s"], again["receipt"]) == (40, 0, summary["receipt"])


def test_a_job_resumes_from_a_cut_at_any_byte_of_either_file(source, out, unbroken):
    draw, journal = random.Random(0), Path(f"{out}.job")
    for _ in range(8):
        score(source, out)
        lines = journal.read_bytes().splitlines(keepends=True)
        kept = draw.randrange(2, len(lines))
        size = draw.randint(1, json.loads(lines[kept - 1])["size"])
        journal.write_bytes(b"".join(lines[:kept]) + lines[kept][: draw.randrange(200)])
        out.write_bytes(unbroken[0][:size] + b"\0" * draw.choice([0, 300]))
        resumed = score(source, out, "--batch-size", draw.choice([1, 4])).json
        assert (out.read_bytes(), lasting(resumed)) == (unbroken[0], lasting(unbroken[1]))


@pytest.mark.exhaustive
def test_a_job_survives_kills_and_a_full_disk(tmp_path, out):
    source, draw = write_rows(tmp_path / "in.jsonl", mixed_rows(1200)), random.Random(0)
    score(source, tmp_path / "whole.jsonl")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    full = subprocess.run(command(source, out, limit), capture_output=True, text=True)
    assert (full.returncode, out.stat().st_size) == (2, 9000)
    assert "the same command resumes" in full.stderr
    for _ in range(2):
        size = out.stat().st_size
        with subprocess.Popen(command(source, out), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            while out.stat().st_size <= size and child.poll() is None:
                time.sleep(0.002)
            time.sleep(draw.uniform(0, 0.05))
            child.kill()
        assert child.returncode == -9
    assert 100 < score(source, out).json["resumed"] < 1200
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_xla_keeps_its_batches_and_records_another_device(source, out, tmp_path, monkeypatch):
    whole, xla = tmp_path / "whole.jsonl", ("--backend", "xla")
    assert score(source, whole, *xla).json["receipt"]["environments"] is None
    assert "line 23" in score(write_rows(source, [*ROWS[:22], "{", *ROWS[23:]]), out, *xla).refusal
    environment = receipts.environment
    monkeypatch.setattr(receipts, "environment", lambda session: environment(session) | {"device": "gpu"})
    resumed = score(write_rows(source, ROWS), out, *xla, "--batch-size", 2)
    assert out.read_bytes() == whole.read_bytes()
    assert "keeps its batch size, 4" in resumed.err
    assert "device was 'cpu' and is now 'gpu'" in resumed.err
    found = [(part["from_row"], part["environment"]["device"]) for part in resumed.json["receipt"]["environments"]]
    assert found == [(0, "cpu"), (16, "gpu")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--token-logprobs"], "token_logprobs"),
        (["--precision", "fast"], "precision"),
        (["--backend", "xla"], "backend"),
        (["--long", "truncate"], "long"),
        (["--context", 512], "context"),
        (["--prefix-token", "none"], "prefix_token"),
        (["--shard", "0/2"], "shard"),
    ],
)
def test_a_changed_setting_is_refused(source, out, flags, cause):
    interrupt(source, out)
    before = out.read_bytes()
    assert cause in score(source, out, *flags).refusal
    assert (out.read_bytes(), score(source, out).json["resumed"]) == (before, 16)


def test_a_changed_model_or_input_is_refused_but_a_moved_one_is_not(source, out, tmp_path, unbroken):
    interrupt(source, out)
    assert "model.weights" in score(source, out, model=TINY / "qwen2" / "model.gguf").refusal
    assert "input's rows have changed" in score(write_rows(source, [*ROWS[:-1], {"text": "a"}]), out).refusal
    moved = write_rows(tmp_path / "moved.jsonl", ["", *ROWS])
    assert score(moved, out, model=shutil.copy(MODEL, tmp_path)).json["resumed"] == 16
    assert out.read_bytes() == unbroken[0]


def test_someone_elses_file_is_left_alone(source, out, unbroken):
    def refused(content):
        out.write_bytes(content)
        return "--overwrite" in score(source, out).refusal and out.read_bytes() == content

    assert refused(unbroken[0])
    assert score(source, out, "--overwrite").json["resumed"] == 0
    whole = unbroken[0]
    assert all(map(refused, [b"notes", b'{"id": 0, "text": "a"}\n', whole.replace(b"false", b"true ", 1), whole * 2]))
    assert all(map(refused, [b'{"saved": "without a newline"}', whole + b'{"id": "added by hand"}']))
    assert "being read" in score(source, source, "--overwrite").refusal
    assert read_rows(source) == ROWS


def test_a_second_writer_is_refused(source, out):
    interrupt(source, out)
    with out.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process" in score(source, out, "--overwrite").refusal
    assert len(read_rows(out)) == 16


def test_a_mended_row_loses_nothing(source, out, unbroken):
    assert (
        "in.jsonl, line 23: the row has no field"
        in score(write_rows(source, [*ROWS[:22], {}, *ROWS[23:]]), out).refusal
    )
    assert len(read_rows(out)) == 22
    assert "before the bad one" in score(write_rows(source, [{"text": "a"}, *ROWS[1:]]), out).refusal
    resumed = score(write_rows(source, ROWS), out).json
    assert (resumed["resumed"], out.read_bytes(), lasting(resumed)) == (22, unbroken[0], lasting(unbroken[1]))


@pytest.mark.parametrize("remedy", [["--keep-going"], ["--long", "rolling"], ["--context", 200]])
def test_a_flag_that_gets_past_a_bad_row_loses_nothing(source, out, tmp_path, remedy):
    write_rows(source, [*ROWS[:6], {"tokens": [5] * 100}, *ROWS[6:9]])
    assert "line 7" in score(source, out, "--context", 80).refusal
    assert "another job" in score(source, out, "--context", 8, "--long", "truncate").refusal
    assert score(source, out, "--context", 80, *remedy).json["resumed"] == 6
    score(source, tmp_path / "whole.jsonl", "--context", 80, *remedy)
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert ("line 7" in read_rows(out)[6].get("error", "")) == (remedy == ["--keep-going"])


def test_a_job_that_wrote_nothing_may_change_freely(tmp_path, out):
    (tmp_path / "in.csv").write_text("sentence\nNA\n")
    assert "--text-column" in score(tmp_path / "in.csv", out).refusal
    assert score(tmp_path / "in.csv", out, "--text-column", "sentence").json["rows"] == 1


def test_kept_columns_become_strict_json(tmp_path, out):
    row = {"id": "\x1b\u2028", "text": "a", "day": datetime.date(2020, 1, 2), "rating": float("nan")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "in.parquet")
    assert score(tmp_path / "in.parquet", out, "--keep-columns", "all").status == 0
    assert read_rows(out)[0].items() >= (row | {"day": "2020-01-02", "rating": None}).items()


def test_a_stored_job_of_version_1_resumes(tmp_path):
    folder = Path(shutil.copytree(STORED, tmp_path / "job"))
    source, out, journal = (folder / name for name in ("rows.jsonl", "partial.jsonl", "partial.jsonl.job"))
    stored = out.read_bytes()
    assert score(source, out).json["resumed"] == 8
    assert out.read_bytes().splitlines()[:8] == stored.splitlines()[:8]
    assert [row["id"] for row in read_rows(out)] == list(range(20))
    assert not any("perplexity" in row for row in read_rows(out))
    journal.write_text(journal.read_text().replace('"format": 1', '"format": 3', 1))
    assert "upgrade" in score(source, out).refusal


def shards(source, count):
    paths = [source.with_name(f"part-{index}") for index in range(count)]
    return paths, [score(source, path, "--shard", f"{index}/{count}") for index, path in enumerate(paths)]


def test_merged_shards_are_the_unsharded_job(source, out, tmp_path, unbroken):
    shards(source, 3)
    for _ in range(2):
        merged = jitney("merge", *sorted(tmp_path.glob("part-*"), reverse=True), "-o", out, "--json").json
        assert (out.read_bytes(), lasting(merged)) == (unbroken[0], lasting(unbroken[1]))
    assert score(source, out).json["resumed"] == 40


def test_a_job_keeps_the_date_that_its_chat_template_wrote(source, out, tmp_path, monkeypatch):
    def on(day):
        class Calendar(datetime.date):
            today = staticmethod(lambda: datetime.date(2020, 1, day))

        for module in ("blocks", "task"):
            monkeypatch.setattr(f"jitney.scoring.{module}.date", Calendar)

    folder = shutil.copytree(TINY / "llama" / "hf", tmp_path / "dated", copy_function=shutil.copyfile)
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d') }}" + template)
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]}] * 8
    dated, parts = ("--tokenizer", folder), [tmp_path / "part-0", tmp_path / "part-1"]
    session = Session(load(MODEL, tokenizer=folder))
    on(1)
    interrupt(write_rows(source, rows), out, *dated, blocks=1)
    score(source, parts[0], *dated, "--shard", "0/2")
    in_memory = score_in_memory(session, rows, batch_size=4)
    on(2)
    resumed = score(source, out, *dated).json
    assert (resumed["resumed"], read_rows(out)) == (4, in_memory)
    assert reproduce(resumed, model=session).identical and reproduce(in_memory, model=session, text=rows).identical
    score(source, parts[1], *dated, "--shard", "1/2")
    assert read_rows(parts[1])[0]["logprob"] != in_memory[0]["logprob"]
    assert "began on 2020-01-01 and 2020-01-02" in jitney("merge", *parts, "-o", tmp_path / "merged").err


def test_a_shard_may_be_empty(source, out):
    paths, _ = shards(write_rows(source, ROWS[:1]), 3)
    assert jitney("merge", *paths, "-o", out, "--json").json["rows"] == len(read_rows(out)) == 1


def test_merge_checks_its_shards(source, out):
    (a, b, c), _ = shards(source, 3)

    def refusal(*paths):
        return jitney("merge", *paths, "-o", out).refusal

    assert "missing shard 1 of 3" in refusal(a, c)
    assert "twice" in refusal(a, b, b, c)
    assert ".job" in refusal(a, b, source)
    assert "being read" in jitney("merge", a, b, c, "-o", a, "--overwrite").refusal
    b.write_bytes(b.read_bytes().replace(b"false", b"true ", 1))
    assert "changed" in refusal(a, b, c)
    interrupt(source, b, "--shard", "1/3", "--overwrite", blocks=1)
    assert "unfinished" in refusal(a, b, c)
    score(source, b, "--shard", "1/3", "--overwrite", "--token-logprobs")
    assert "token_logprobs" in refusal(a, b, c)
    assert not out.exists()


def test_mending_one_shards_row_costs_the_others_nothing(source, out, unbroken):
    paths, first = shards(write_rows(source, [*ROWS[:30], "{", *ROWS[31:]]), 2)
    assert [result.status for result in first] == [0, 2]
    score(write_rows(source, ROWS), paths[1], "--shard", "1/2")
    assert "different inputs" in jitney("merge", *paths, "-o", out).refusal
    assert [result.json["resumed"] for result in shards(source, 2)[1]] == [20, 20]
    assert (jitney("merge", *paths, "-o", out).status, out.read_bytes()) == (0, unbroken[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--shard", "2/2"], "--shard"), (["--prefix-token", "x"], "--prefix-token"), (["--encoding", "x"], "encoding")],
)
def test_a_wrong_flag_writes_nothing(source, out, flags, message):
    assert message in score(source, out, *flags).refusal
    assert not out.exists()
