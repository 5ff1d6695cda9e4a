"""Saved results as tables and plots. No model runs."""

import csv
import json

import pytest

import jitney
from jitney.evaluation import plot
from support.cli import jitney as command
from support.evaluation import DATA

STORED = DATA / "result-format-1.json"
RESULT = json.loads(STORED.read_text())
NAME = "=a|b_&$\\x$\n\x1b.gguf"


def comparison(name="q8.gguf"):
    own = {"perplexity": 20.5, "log_ratio": 0.25, "log_ratio_interval": [0.125, 0.375], "same_top": 0.5}
    own |= {f"kl_{part}": 0.01 for part in ("mean", "stderr", "median", "p99", "max")}
    models = [own | {"name": "base", "size": 4_000_000}, own | {"name": name, "size": 2_000_000}]
    return {"models": models, "receipt": RESULT["receipt"] | {"kind": "compare"}}


def test_csv_has_every_digit():
    (row,) = csv.DictReader(command("show", STORED, "--format", "csv").out.splitlines())
    found = [float(row[name]) for name in ("perplexity", "95% interval low", "95% interval high")]
    assert found == [RESULT["perplexity"], *RESULT["interval"]]
    assert row["protocol"].startswith("sliding, context 32, stride 12: ")


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("text", r"=a|b_&$\x$\n\x1b.gguf 2.0 20.5000 +0.25000 +0.12500 to +0.37500 0.0100"),
        ("markdown", r"| =a\|b\_\&\$\\x\$\\n\\x1b.gguf | 2.0 | 20.5000 |"),
        ("csv", r"'=a|b_&$\x$\n\x1b.gguf,2.0,20.5,0.25,0.125,0.375,0.01"),
        ("latex", r"=a\textbar{}b\_\&\$\textbackslash{}x\$\textbackslash{}n\textbackslash{}x1b.gguf & 2.0 & 20.5000"),
    ],
)
def test_a_name_stays_text(format, expected):
    assert expected in " ".join(jitney.show(comparison(NAME), format=format).split())


def test_results_on_other_tokens_get_a_warning_and_their_own_protocols(caplog):
    other = json.loads(STORED.read_text())
    other["receipt"]["scored"]["ids"], other["receipt"]["protocol"]["stride"] = "0", 6
    lines = jitney.show([STORED, other]).splitlines()
    assert "stride 12" in lines[1] and "stride 6" in lines[2]
    assert "cannot be compared" in caplog.text and "may be too narrow" in caplog.text


def test_plots(tmp_path, monkeypatch):
    drawn, figure = [], plot.figure
    monkeypatch.setattr(plot, "figure", lambda *arguments: (drawn.append(figure(*arguments)), drawn[-1])[1])
    jitney.show(comparison(), plot=tmp_path / "a.svg")
    assert drawn[0].axes[0].containers[0][0].get_xydata().tolist() == [[2, 0.01]]
    assert command("show", STORED, "--plot", tmp_path / "b.pdf").status == 0
    assert [list(line.get_xdata()) for line in drawn[1].axes[0].lines] == [RESULT["interval"], [RESULT["perplexity"]]]
    assert (tmp_path / "b.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([RESULT, comparison()], "one kind"),
        ([], "one kind"),
        (RESULT["receipt"], "only a receipt"),
        (RESULT | {"interval": 3}, "damaged"),
        (RESULT | {"perplexity": {}}, "damaged"),
    ],
    ids=range(5),
)
def test_refusals(results, message):
    with pytest.raises(jitney.JitneyError, match=message):
        jitney.show(results)


def test_scoring_jobs_name_their_first_token(caplog):
    def job(prefix):
        receipt = {"format": 2, "kind": "score", "model": {"path": "m.gguf"}, "input": {"source": {"path": "a.txt"}}}
        receipt |= {"settings": {"prefix_token": prefix}, "scored": {"ids": str(prefix)}}
        return {"rows": 1, "errors": 0, "truncated": 0, "tokens": 2, "logprob": -1.0, "receipt": receipt}

    rows = csv.DictReader(jitney.show([job(0), job(None)], format="csv").splitlines())
    assert [row["prefix token"] for row in rows] == ["0", "none"]
    assert "cannot be compared" in caplog.text
