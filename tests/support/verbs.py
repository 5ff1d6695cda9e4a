"""One cheap invocation of every command, for the tests that cover them all.

Each entry takes a model's path and a folder that holds `text.txt` and `rows.jsonl`, and returns a `support.cli.Result`.
"""

import asyncio
from unittest import mock

from jitney import checks
from jitney.embedded import EmbeddedBackend, Request
from support.cli import Result, jitney
from support.evaluation import DATA, own_tasks_only
from support.serving import serve_command

TEXT = "The river rose in the night."


def _check(model, folder):
    """All the checks compile a dozen programs, so the other architectures run only one that shares its programs."""
    one = {"cached against whole": checks._TESTS["cached against whole"]}
    with mock.patch.object(checks, "_TESTS", checks._TESTS if model.parent.name == "llama" else one):
        return jitney("check", model, "--precision", "fast")


def _score(model, folder):
    return jitney("score", model, folder / "rows.jsonl", "-o", folder / "scores.jsonl", "--overwrite")


def _merge(model, folder):
    scored = _score(model, folder)
    merging = "merge", folder / "scores.jsonl", "-o", folder / "merged.jsonl", "--overwrite"
    return scored if scored.status else jitney(*merging)


def _reproduce(model, folder):
    first = jitney("perplexity", model, folder / "text.txt", "--json")
    (folder / "result.json").write_text(first.out)
    return first if first.status else jitney("reproduce", folder / "result.json")


def _eval(model, folder):
    with own_tasks_only():
        return jitney("eval", model, "--tasks", "local_rolling", "--include_path", DATA / "tasks", "--limit", 1)


def _serve(model, folder):
    def visit(client):
        client.complete(prompt=TEXT, max_tokens=2, echo=True, logprobs=0)

    return serve_command(visit, model, "--no-warmup", "--batch-size", 1)


def _embedded(model, folder):
    answer = asyncio.run(EmbeddedBackend(model).complete(Request([{"role": "user", "content": TEXT}], max_tokens=2)))
    return Result(0, answer.content, "")


# The embedded backend is no command, but it runs models as they do.
OTHER_FRONTS = {"embedded": _embedded}
VERBS = {
    "eval": _eval,
    "serve": _serve,
    "reproduce": _reproduce,
    "show": lambda model, folder: jitney("show", DATA / "result-format-1.json"),
    "compare": lambda model, folder: jitney("compare", model, model, "--text", folder / "text.txt"),
    "score": _score,
    "merge": _merge,
    "perplexity": lambda model, folder: jitney("perplexity", model, folder / "text.txt"),
    "generate": lambda model, folder: jitney("generate", model, "--prompt", TEXT, "--max-tokens", 2),
    "chat": lambda model, folder: jitney("chat", model, "--max-tokens", 2, stdin=TEXT.encode()),
    "inspect": lambda model, folder: jitney("inspect", model),
    "check": _check,
    "bench": lambda model, folder: jitney("bench", model, "-p", 8, "-n", 2, "-r", 1),
    "convert": lambda model, folder: jitney("convert", model, folder / "converted.gguf"),
    "pull": lambda model, folder: jitney("pull"),
    "tokenize": lambda model, folder: jitney("tokenize", model, "--text", TEXT),
}
