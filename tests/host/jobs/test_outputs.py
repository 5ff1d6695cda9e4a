"""One output in any format and place, from any number of inputs."""

import csv
import gzip
import io
import json
import math
import os
import shutil
import threading
from pathlib import Path

import fsspec
import pyarrow.parquet
import pytest
import zstandard

from jitney import reproduce
from jitney.data.storage import locate
from jitney.jobs import tables
from jitney.jobs.tables import OutputFormat
from support.backends import needs_native
from support.cli import jitney
from support.scoring import MODEL, interrupt, lasting, mixed_rows, read_rows, score, tree, write_rows

pytestmark = needs_native
ROWS = mixed_rows(20)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("input") / "in.jsonl", ROWS)


@pytest.fixture(scope="module")
def plain(source):
    """The summary, the bytes and the rows of the job as JSON Lines."""
    out = source.with_name("out.jsonl")
    return score(source, out).json, out.read_bytes(), read_rows(out)


def test_a_row_has_its_perplexity(plain):
    assert [row["perplexity"] for row in plain[2]] == [math.exp(-row["logprob"] / row["n_tokens"]) for row in plain[2]]


def unpacked(data, name):
    return gzip.decompress(data) if name.endswith(".gz") else zstandard.open(io.BytesIO(data)).read()


@pytest.mark.parametrize("name", ["o.jsonl.gz", "o.jsonl.zst", "o.csv", "o.csv.gz", "o.parquet"])
def test_an_output_is_what_its_name_says_and_appears_only_when_it_is_whole(source, plain, tmp_path, name):
    out = tmp_path / name
    interrupt(source, out, blocks=2)
    assert not out.exists()
    resumed = score(source, out).json
    assert (resumed["resumed"], lasting(resumed)) == (8, lasting(plain[0]))
    assert sorted(tree(tmp_path)) == [name, f"{name}.job"]
    data = unpacked(out.read_bytes(), name) if name.count(".") == 2 else out.read_bytes()
    if "jsonl" in name:
        assert data == plain[1]
    elif "csv" in name:
        spelled = [{key: str(value).upper() for key, value in row.items()} | {"error": ""} for row in plain[2]]
        assert list(csv.DictReader(data.decode().splitlines())) == spelled
    else:
        assert pyarrow.parquet.read_table(out).to_pylist() == [row | {"error": None} for row in plain[2]]
    before = out.read_bytes()
    assert score(source, out).json["resumed"] == 20
    assert score(source, out, "--overwrite").json["resumed"] == 0 and out.read_bytes() == before


def test_a_finished_table_is_guarded_as_json_lines_are(source, tmp_path):
    (out := tmp_path / "o.csv").write_text("notes")
    assert "--overwrite" in score(source, out).refusal and tree(tmp_path) == {"o.csv": b"notes"}
    score(source, out, "--overwrite")
    assert "token_logprobs" in score(source, out, "--token-logprobs").refusal
    out.write_bytes(out.read_bytes().replace(b"FALSE", b"false", 1))
    assert "has been changed" in score(source, out).refusal
    out.unlink()
    assert score(source, out).json["resumed"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "o.xlsx"], "an output is .jsonl"),
        (["-o", "o.csv", "--output-format", "parquet"], "says otherwise"),
        (["-o", "absent/o.csv"], "no folder"),
        (["-o", "-", "--json"], "need -o"),
        (["-o", "-", "--output-format", "parquet"], "name a file"),
        (["-o", "o.jsonl", "--workers", 2], "--engine ray"),
        (["-o", "o.csv", "--word-logprobs", "--token-logprobs"], "one word a row"),
        ([], "-o"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(source, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in jitney("score", MODEL, source, *flags).refusal and not tree(tmp_path)


def written(tmp_path, name, rows):
    lines, file = write_rows(tmp_path / "lines", rows), io.BytesIO()
    OutputFormat.of(locate(name)).write(lines, {"id": None, "logprob": "float64"}, file)
    return io.BytesIO(file.getvalue())


def test_a_parquet_column_gets_a_type_that_holds_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ROW_GROUP_BYTES", 1)
    rows = [
        {"id": 1, "n": 1, "meta": {"a": 1}, "none": {}},
        {"id": "b", "n": 0.5, "meta": {"b": [2]}, "late": "\ud800"},
    ]
    assert pyarrow.parquet.read_table(written(tmp_path, "o.parquet", rows)).to_pydict() == {
        "id": ["1", "b"],
        "logprob": [None, None],
        "n": [1.0, 0.5],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": [2]}],
        "none": ["{}", None],
        "late": [None, "\\ud800"],
    }


def test_a_cell_stays_text_in_a_spreadsheet_and_otherwise_as_it_was(tmp_path):
    plain, formulas = ["-", "=", "-5", "@anna", "NA", 'a,"b"\r\nc', "-ish"], ["=A1", "+cmd|x", "@SUM(A1)", "-2+3"]
    table = written(tmp_path, "o.csv", [{"id": text, "logprob": -1.5} for text in plain + formulas])
    _, *found = csv.reader(io.TextIOWrapper(table, newline=""))
    assert found == [[text, "-1.5"] for text in plain + [f"'{text}" for text in formulas]]


def test_pipes_serve_as_input_and_output(source, plain, tmp_path):
    def piped(*flags):
        return jitney("score", MODEL, "-", "--batch-size", 4, *flags, stdin=source.read_bytes())

    assert piped("-o", "-").out.encode() == plain[1]
    assert piped("-o", "-", "--output-format", "csv").out.count("\r\n") == 21
    assert [piped("-o", tmp_path / "o", "--json").json["resumed"] for _ in range(2)] == [0, 20]
    assert (tmp_path / "o").read_bytes() == plain[1]
    os.mkfifo(pipe := tmp_path / "63")
    threading.Thread(target=pipe.write_bytes, args=[source.read_bytes()], daemon=True).start()
    assert score(pipe, tmp_path / "p").json["rows"] == 20
    assert "--format" in jitney("score", MODEL, "-", "-o", "-", stdin=b"plain words\n").refusal


def test_several_inputs_make_one_output_and_a_bad_row_names_its_file(plain, tmp_path):
    first, out = write_rows(tmp_path / "a.jsonl", ROWS[:7]), tmp_path / "out.jsonl"
    write_rows(tmp_path / "b.jsonl", [*ROWS[7:9], "{", *ROWS[10:]])
    assert "b.jsonl, line 3" in score(tmp_path, out).refusal
    write_rows(tmp_path / "b.jsonl", ROWS[7:])
    summary = score(tmp_path, out).json
    assert (summary["resumed"], out.read_bytes()) == (9, plain[1]) and reproduce(summary).identical
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(first.read_bytes())[:-9])
    assert "c.jsonl.gz" in score(tmp_path, out).refusal
    rest = score(tmp_path, out, "--keep-going")
    assert (rest.status, [Path(entry["input"]).name for entry in json.loads(rest.out)["failed"]]) == (1, ["c.jsonl.gz"])


def test_nothing_scored_is_not_a_probability_of_one(tmp_path):
    summary = score(write_rows(tmp_path / "in.jsonl", [{"text": ""}]), tmp_path / "o", "--keep-going").json
    assert (summary["errors"], summary["logprob"], summary["receipt"]["numbers"]["logprob"]) == (1, None, None)


def test_compressed_shards_at_a_url_merge_into_a_table(source, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bucket = f"memory://{tmp_path.name}"
    interrupt(source, f"{bucket}/0.jsonl.gz", "--shard", "0/2", blocks=1)
    found = [score(source, f"{bucket}/{index}.jsonl.gz", "--shard", f"{index}/2").json for index in range(2)]
    assert [summary["resumed"] for summary in found] == [4, 0]
    merged = jitney("merge", f"{bucket}/*.gz", "-o", f"{bucket}/all.parquet", "--json").json
    assert lasting(merged) == lasting(plain[0])
    with fsspec.open(f"{bucket}/all.parquet") as file:
        assert pyarrow.parquet.read_table(file)["logprob"].to_pylist() == [row["logprob"] for row in plain[2]]
    assert "is a table" in jitney("merge", f"{bucket}/all.parquet", "-o", tmp_path / "o").refusal


def test_a_job_of_format_1_stays_json_lines_whatever_its_name(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parent / "data", tmp_path / "job"))
    for suffix in ("", ".job"):
        (folder / f"partial.jsonl{suffix}").rename(folder / f"o.csv{suffix}")
    resumed = score(folder / "rows.jsonl", folder / "o.csv")
    assert (resumed.json["resumed"], len(read_rows(folder / "o.csv"))) == (8, 20) and "format 1" in resumed.err


def test_an_error_row_names_its_file_alike_however_that_was_given(tmp_path):
    corpus, outs = tmp_path / "corpus", [tmp_path / "of-folder.jsonl", tmp_path / "of-files.jsonl"]
    files = [corpus / language / "0.jsonl" for language in ("de", "en")]
    for file in files:
        file.parent.mkdir(parents=True)
        write_rows(file, [ROWS[0], "{"])
    summary = score(corpus, outs[0], "--keep-going").json
    assert reproduce(summary).identical
    assert score(files[0], outs[1], files[1], "--keep-going").json["errors"] == 2
    for out in outs:
        places = [row["error"].partition(":")[0] for row in read_rows(out)[1::2]]
        assert places == ["de/0.jsonl, line 2", "en/0.jsonl, line 2"]


def test_overwrite_spares_an_input_that_a_folder_or_a_pattern_gives(tmp_path):
    kept, _ = (write_rows(tmp_path / name, ROWS[:2]) for name in ("a.jsonl", "b.jsonl"))
    for given in (tmp_path, tmp_path / "*.jsonl"):
        assert "one of the files that are being read" in score(given, kept, "--overwrite").refusal
    assert read_rows(kept) == ROWS[:2]
