import csv
import gzip
import hashlib
import json
import runpy
import tracemalloc
from dataclasses import replace
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest

import jitney
from jitney.engine.scoring.scorer import Scorer
from jitney.evaluation import plan
from support.backends import needs_native
from support.cli import jitney as command
from support.data import shared_file
from support.evaluation import CONTEXT, CORPUS, DATA, LLAMA, STRIDE, TASK_CONTEXT, references, session, with_bos

TEXT = CORPUS.read_text("utf-8")
ROWS = ["The ferry left, at noon.", "NA", "", 'A "café"\u2028by the quay\nwas shut.']


def check_protocols(model, expected, batch_size=8):
    for name, figures in expected.items():
        stride = STRIDE if name == "sliding" else None
        found = jitney.perplexity(model, TEXT, protocol=name, stride=stride, context=CONTEXT, batch_size=batch_size)
        assert {key: getattr(found, key) for key in figures} == pytest.approx(figures, rel=1e-5), name


def test_protocols_match_transformers():
    check_protocols(session(), references()["protocols"]["plain"])
    check_protocols(session(backend="xla"), references()["protocols"]["plain"], batch_size=2)


def test_protocols_match_transformers_with_a_bos(tmp_path):
    model = jitney.Session(jitney.load(with_bos(tmp_path)), context=CONTEXT)
    check_protocols(model, references()["protocols"]["bos"])


def test_a_sentencepiece_model_matches_llama_perplexity():
    model, text = jitney.load(shared_file("stories260K-f32.gguf")), shared_file("wiki.test.raw").read_text("utf-8")
    found = jitney.perplexity(model, text[:20_000], protocol="llama.cpp", context=128, windows=20)
    assert (found.perplexity, found.stderr) == pytest.approx((109.4427, 10.49776), rel=1e-4)  # llama.cpp build 9222


def test_documents_match_lm_evals_rolling_windows():
    expected = references()["tasks"]["plain"]["local_rolling"]
    rows = [row["question"] for row in runpy.run_path(DATA / "tasks" / "questions.py")["ROWS"]]
    assert "<|im_end|>" in rows.pop(3)  # which lm-eval parses, and a protocol does not
    del expected["responses"][3]
    found = jitney.perplexity(session(context=TASK_CONTEXT), rows, protocol="documents", batch_size=8)
    assert found.nll == pytest.approx(-sum(expected["responses"]), rel=1e-6)
    assert (found.receipt["scored"]["windows"], found.bytes, found.words) == (5, len("".join(rows)), 2 + 4 + 4 + 56)
    first = jitney.perplexity(session(), rows, protocol="documents", windows=1)
    assert first.nll == pytest.approx(-expected["responses"][0], rel=1e-6)


@needs_native
def test_the_batch_size_changes_no_bit():
    rows = [TEXT[10:13], TEXT[20:45], TEXT[50:200]]
    found = [jitney.perplexity(session(), rows, protocol="documents", batch_size=size) for size in (1, 2, 8)]
    assert found[0].receipt == found[1].receipt == found[2].receipt
    assert found[0].interval == found[1].interval == found[2].interval


def test_the_command_prints_the_same_figures_and_a_receipt():
    expected, flags = jitney.perplexity(session(), TEXT), ("-c", CONTEXT)
    found = command("perplexity", LLAMA, CORPUS, *flags, "--json").json
    assert [found[key] for key in ("perplexity", "stderr", "nll", "tokens", "bits_per_byte")] == [
        *(expected.perplexity, expected.stderr, expected.nll, expected.tokens, expected.bits_per_byte)
    ]
    assert set(found["timings"]) == {"load_s", "compile_s", "score_s"}
    assert found["route"]["precision"] == "exact"
    assert found["receipt"]["text"]["sha256"] == hashlib.sha256(CORPUS.read_bytes()).hexdigest()
    assert (
        hashlib.sha256((LLAMA / "model.safetensors").read_bytes()).hexdigest() in found["receipt"]["model"]["weights"]
    )
    plain = command("perplexity", LLAMA, "-", *flags, stdin=TEXT.encode())
    assert f"{expected.perplexity:.4f} +/- {expected.stderr:.5f}" in plain.out
    assert "186/186" in plain.err


@pytest.mark.parametrize(
    ("data", "encoding", "changes"),
    [
        (TEXT.replace("\n", "\r\n").encode(), "utf-8", ["10 CRLF or CR line ends were read as LF"]),
        (TEXT.encode("utf-8-sig"), "utf-8", ["the byte order mark was dropped"]),
        (TEXT.encode("utf-16"), "utf-16", []),
    ],
    ids=["crlf", "bom", "utf-16"],
)
def test_a_text_as_windows_saves_it(tmp_path, data, encoding, changes):
    (path := tmp_path / "corpus.md").write_bytes(data)
    clean, found = jitney.perplexity(session(), TEXT), jitney.perplexity(session(), path, encoding=encoding)
    assert (found.nll, found.receipt["text"]["sha256"]) == (clean.nll, clean.receipt["text"]["sha256"])
    assert found.receipt["text"]["source"]["changes"] == changes
    if changes:
        exact = jitney.perplexity(session(), path, exact_bytes=True)
        assert exact.receipt["text"]["sha256"] == hashlib.sha256(data).hexdigest()
        assert exact.nll != clean.nll


def test_results_name_the_first_token_and_what_could_mislead(tmp_path):
    arguments = "perplexity", with_bos(tmp_path), CORPUS, "-c", CONTEXT
    usual, every = command(*arguments), command(*arguments, "--bos-every-window", "--json")
    assert "'<|endoftext|>' (id 0) starts the first window" in usual.out
    assert all(part in usual.err for part in ("--bos-every-window", "6 windows are few", "fill no window"))
    assert (every.json["prefix_token"], "--bos-every-window" in every.err) == (0, False)
    assert any("6 windows are few" in notice for notice in every.json["route"]["notices"])
    model = jitney.Session(jitney.load(tmp_path), context=CONTEXT)
    ids = model.model.tokenizer.encode(TEXT)
    windows = [[0, *ids[at + 1 : at + CONTEXT]] for at in range(0, 6 * CONTEXT, CONTEXT)]
    assert every.json["nll"] == pytest.approx(-sum(scores.logprob for scores in model.score_many(windows)))
    assert jitney.reproduce(every.json, model=model).identical
    assert "no prefix token" in command(*arguments, "--prefix-token", "none").out


def test_folders_patterns_and_urls_are_read_in_order(tmp_path):
    for name, rows in (("b.jsonl.gz", ROWS[2:]), ("a.jsonl.gz", ROWS[:2])):
        lines = "".join(json.dumps({"meta": {"body": row}}) + "\n" for row in rows)
        (tmp_path / name).write_bytes(gzip.compress(lines.encode()))
    expected = jitney.perplexity(session(), ROWS, protocol="documents")
    flags = "-c", CONTEXT, "--protocol", "documents", "--text-column", "meta.body", "--json"
    for places in ([tmp_path], [f"file://{tmp_path}/*.gz"], sorted(tmp_path.iterdir())):
        found = command("perplexity", LLAMA, *places, *flags).json
        assert (found["nll"], found["receipt"]["text"]["sha256"]) == (expected.nll, expected.receipt["text"]["sha256"])
        assert jitney.reproduce(found, model=session()).identical
    (tmp_path / "c.jsonl").write_text("never opened")
    assert command("perplexity", LLAMA, tmp_path, *flags, "--windows", 1).status == 0


def test_a_few_windows_of_a_large_file_take_little_memory(tmp_path):
    (path := tmp_path / "large.txt").write_bytes(data := TEXT.encode() * (40_000_000 // len(TEXT.encode())))
    expected, digest = jitney.perplexity(session(), TEXT, windows=4), hashlib.sha256(data).hexdigest()
    tracemalloc.start()
    try:
        found, peak = jitney.perplexity(session(), path, windows=4), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.nll, found.receipt["text"]["sha256"]) == (expected.nll, digest)
    assert peak < 25_000_000


def test_progress_ends_at_the_total_when_the_corpus_is_not_read_ahead(monkeypatch):
    monkeypatch.setattr(plan, "READ_AHEAD", 1)
    heard = []
    found = jitney.perplexity(session(), TEXT, batch_size=1, progress=lambda *counts: heard.append(counts))
    assert [done for done, _ in heard] == list(range(31, 187, 31)) and heard[-1] == (186, 186)
    assert all(done <= total for done, total in heard) and found.nll == jitney.perplexity(session(), TEXT).nll


def test_a_gzipped_text_is_that_text(tmp_path):
    (path := tmp_path / "corpus.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert jitney.perplexity(session(), path).nll == jitney.perplexity(session(), TEXT).nll


def test_a_session_that_leaves_its_device_gives_no_result(monkeypatch):
    route, batch = jitney.Session.route, Scorer.score

    def leaving(*arguments):
        monkeypatch.setattr(jitney.Session, "route", route)
        return batch(*arguments)

    monkeypatch.setattr(Scorer, "score", leaving)
    for verb in (partial(jitney.perplexity, text=TEXT), partial(jitney.score, rows=["a"] * 8)):
        monkeypatch.setattr(jitney.Session, "route", replace(session().route, device="gpu"))
        with pytest.raises(jitney.ComputeError, match="the session left gpu"):
            verb(session())


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_data_sets(tmp_path, name):
    path, rows = tmp_path / name, [{"id": at, "Body": row} for at, row in enumerate(ROWS)]
    if name == "rows.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif name == "rows.jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([("id", "Body"), *enumerate(ROWS)])

    def ids(text, **options):
        return jitney.perplexity(session(), text, batch_size=1, **options).receipt["scored"]

    assert ids(path, text_column="body", join=" | ", protocol="sliding") == ids(" | ".join(ROWS), protocol="sliding")
    assert ids(path, text_column="body", protocol="gptq") == ids("\n\n".join(ROWS))
    assert ids(path, text_column="body", protocol="documents") == ids(ROWS, protocol="documents")


def test_join_reads_escapes_and_the_lines_of_plain_text():
    found = command("perplexity", LLAMA, CORPUS, "-c", CONTEXT, "--join", r"\n\t", "--json").json
    assert found["nll"] == jitney.perplexity(session(), "\n\t".join(filter(str.strip, TEXT.split("\n")))).nll


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"", (), "is empty"),
        ("a.txt", b"caf\xe9 au lait", (), "--encoding"),
        ("a.gz", gzip.compress(b"text", mtime=0)[:-4], (), "ended before"),
        ("a.txt", b"text", ("--text-column", "body"), "no columns"),
        ("a.txt", b"text", ("--protocol", "documents", "--join", " "), "takes no --join"),
        ("a.txt", b"text", ("--protocol", "gptq", "--join", " "), "two newlines"),
        ("a.txt", b"text", ("--context", 100_000), "at most 65536"),
        ("a.jsonl", b'{"text": "a b"}', (), "--join"),
        ("a.jsonl", b'{"text": "a b"}', ("--exact-bytes",), "plain text"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', ("--join", ""), "line 2: the row has no field 'text'"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": null}', ("--join", ""), "line 3: text must be text, not null"),
        ("a.jsonl", b'{"text": "a"}\n{"te', ("--join", ""), "line 2: the line is not JSON"),
        ("a.jsonl", b'{"text": "a \\ud800"}', ("--join", ""), "surrogate"),
    ],
)
def test_the_command_refuses(tmp_path, name, content, flags, message):
    (tmp_path / name).write_bytes(content)
    assert message in command("perplexity", LLAMA, tmp_path / name, *flags).refusal


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TEXT, {"precision": "fast"}, "cannot be given with a session"),
        (TEXT, {"context": CONTEXT + 1}, f"at most {CONTEXT}"),
        (TEXT, {"protocol": "strided"}, "the choices are"),
        (TEXT, {"batch_size": 0}, "batch_size is 0"),
        (TEXT.encode(), {}, "not bytes"),
        ([1, 2, 3], {"join": ""}, "row 0 must be text"),
        ("wiki.test.raw", {}, "name of a file"),
        (str(CORPUS), {}, "name of a file"),
        ([str(CORPUS)], {"protocol": "documents"}, "name of a file"),
        (TEXT, {"protocol": "documents", "prefix_token": None}, "needs a token to start from"),
        (TEXT, {"prefix_token": 384}, "prefix token is 384"),
    ],
    ids=range(11),
)
def test_the_function_refuses(text, options, message):
    with pytest.raises(jitney.JitneyError, match=message):
        jitney.perplexity(session(), text, **options)
