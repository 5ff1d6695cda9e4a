"""`jitney.show`: results as a table, for a terminal, a page, a spreadsheet or a paper."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, get_args

from tabulate import tabulate

from jitney.data.delimited import inert
from jitney.evaluation import plot as plotting
from jitney.evaluation.saved import Saved, open_result
from jitney.evaluation.summary import describe, model_name, number, with_adapter
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject

TableFormat = Literal["text", "markdown", "csv", "latex"]

_DIGITS = {"MB": ",.1f", "log ratio": "+.5f", "log ratio 95% interval": "+.5f", "same top": ".2%"}
_DIGITS |= dict.fromkeys(("KL mean", "KL median", "KL 99%", "KL max"), "#.3g")
_ONLY_CSV = ("KL stderr",)
_LATEX = {character: rf"\{character}" for character in "&%$#_{}"} | {"[": "{[}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}

_log = logging.getLogger("jitney")


def show(results: Any, *, format: TableFormat = "text", plot: str | Path | None = None) -> str:
    """The table of a result, or of a list of results of one kind. Each is a result, its JSON or that JSON's path.

    Nothing is computed again, and no model is loaded. `plot` names a PNG, SVG or PDF file to draw them in too.
    """
    if format not in get_args(TableFormat):
        raise JitneyError(f"the format is {format!r}; the choices are {', '.join(get_args(TableFormat))}")
    if plot is not None:
        plotting.check_destination(Path(plot))
    several = isinstance(results, list | tuple) and not hasattr(results, "receipt")
    saved = [open_result(result) for result in (results if several else [results])]
    if len(kinds := {each.kind for each in saved}) != 1:
        raise JitneyError(f"a table takes results of one kind; these are of {' and '.join(sorted(kinds)) or 'none'}")
    rows = [row for each in saved for row in _rows(each)]
    _warn(saved)
    # What all the rows share is said once, below them.
    protocols = {row.get("protocol") for row in rows}
    caption = protocols.pop() if len(protocols) == 1 else None
    if plot is not None:
        plotting.figure(saved[0].kind, rows, caption or "").savefig(plot)
    if format == "csv":
        return _csv(rows)
    return _table(rows, [name for name in rows[0] if name not in (*_ONLY_CSV, caption and "protocol")], caption, format)


def _rows(saved: Saved) -> list[JsonObject]:
    if saved.result is saved.receipt:
        raise JitneyError(f"{saved.name} is only a receipt, without figures to show")
    try:
        rows = list(_ROWS[saved.kind](saved.result, saved.receipt))
        for row in rows:
            for name, value in row.items():
                _cell(name, value)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise JitneyError(f"{saved.name} is damaged: {type(error).__name__} {error}") from error
    if not rows:
        raise JitneyError(f"{saved.name} has no figures to show")
    return rows


def _of_perplexity(result: JsonObject, receipt: JsonObject) -> Iterator[JsonObject]:
    yield {
        "model": _model(receipt["model"]),
        "text": _file_names(receipt["text"]),
        "perplexity": result["perplexity"],
        "95% interval": _pair(result["interval"]),
        "word perplexity": result["word_perplexity"],
        "bits per byte": result["bits_per_byte"],
        "tokens": result["tokens"],
        "protocol": describe(receipt),
    }


def _of_comparison(result: JsonObject, receipt: JsonObject) -> Iterator[JsonObject]:
    for index, model in enumerate(result["models"]):
        against_base = {
            "log ratio": model["log_ratio"],
            "log ratio 95% interval": _pair(model["log_ratio_interval"]),
            "KL mean": model["kl_mean"],
            "KL stderr": model["kl_stderr"],
            "KL median": model["kl_median"],
            "KL 99%": model["kl_p99"],
            "KL max": model["kl_max"],
            "same top": model["same_top"],
        }
        if not index:
            against_base = dict.fromkeys(against_base) | {"log ratio 95% interval": _pair(None)}
        own = {"model": model["name"], "MB": model["size"] / 1e6, "perplexity": model["perplexity"]}
        yield own | against_base | {"protocol": describe(receipt)}


def _of_job(result: JsonObject, receipt: JsonObject) -> Iterator[JsonObject]:
    tokens, prefix = result["tokens"], receipt["settings"]["prefix_token"]
    yield {
        "model": _model(receipt["model"]),
        "input": _file_names(receipt["input"]),
        "prefix token": "none" if prefix is None else str(prefix),
        **{name: result[name] for name in ("rows", "errors", "truncated", "tokens")},
        "logprob": result["logprob"] if tokens else None,
        "perplexity": math.exp(-result["logprob"] / tokens) if tokens else None,
    }


def _of_eval(result: JsonObject, receipt: JsonObject) -> Iterator[JsonObject]:
    for task, metrics in result["results"].items():
        for key, value in metrics.items():
            metric, _, filter_ = key.partition(",")
            if filter_ and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = metrics.get(f"{metric}_stderr,{filter_}")
                yield {
                    "model": _model(receipt["model"]),
                    "task": task,
                    "shots": result.get("n-shot", {}).get(task),
                    "samples": _samples(result.get("n-samples", {}).get(task)),
                    "metric": metric if filter_ == "none" else key,
                    "value": float(value),
                    "stderr": error if isinstance(error, int | float) else None,
                }


_ROWS = {"perplexity": _of_perplexity, "compare": _of_comparison, "score": _of_job, "eval": _of_eval}


def _samples(counts: JsonObject | None) -> str:
    """A run with --limit must not pass for one of the whole task. A group has no counts."""
    if not counts:
        return "-"
    return f"{counts['effective']:,}" + f" of {counts['original']:,}" * (counts["effective"] != counts["original"])


def _pair(bounds: Sequence[float] | None) -> tuple[float | None, float | None]:
    low, high = bounds or (None, None)
    return low, high


def _file_names(record: JsonObject) -> str:
    paths = record["source"].get("path") or []
    return ", ".join(PurePath(path).name for path in ([paths] if isinstance(paths, str) else paths))


def _warn(saved: Sequence[Saved]) -> None:
    if saved[0].kind == "eval":
        return
    for each in saved:
        if each.has_narrow_intervals:
            _log.warning("the 95%% interval in %s may be too narrow: `jitney reproduce` corrects it", each.name)
    if len({str(each.receipt["scored"].get("ids")) for each in saved}) > 1:
        _log.warning(
            "these results scored different tokens, so their perplexities cannot be compared. Where only the "
            "tokenizers differ, bits per byte can"
        )


def _cell(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return " to ".join(_cell(name, bound) for bound in value) if value[0] is not None else "-"
    if isinstance(value, str):
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in value)
    if name in _DIGITS and value is not None:
        return format(value, _DIGITS[name])
    return f"{value:,}" if isinstance(value, int) else number(value)


def _table(rows: Sequence[JsonObject], columns: Sequence[str], caption: str | None, kind: TableFormat) -> str:
    def escaped(text: str) -> str:
        if kind == "markdown":
            return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", text)
        return text.translate(str.maketrans(_LATEX)) if kind == "latex" else text

    table = tabulate(
        [[escaped(_cell(name, row[name])) for name in columns] for row in rows],
        list(map(escaped, columns)),
        {"text": "plain", "markdown": "pipe", "latex": "latex_raw"}[kind],
        disable_numparse=True,
        colalign=["left" if isinstance(rows[0][name], str) else "right" for name in columns],
    )
    return f"{table}\n\n{escaped(_cell('', caption))}\n" if caption else f"{table}\n"


def _csv(rows: Sequence[JsonObject]) -> str:
    """Numbers are in full."""

    def cells(row: JsonObject) -> Iterator[tuple[str, Any]]:
        for name, value in row.items():
            if isinstance(value, tuple):
                yield from zip((f"{name} low", f"{name} high"), value, strict=True)
            else:
                yield name, inert(_cell(name, value)) if isinstance(value, str) else value

    lines, text = [dict(cells(row)) for row in rows], io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([lines[0], *(line.values() for line in lines)])
    return text.getvalue()


def _model(record: JsonObject) -> str:
    return with_adapter(model_name(record["path"], record.get("revision", {}).get("revision", "main")), record)
