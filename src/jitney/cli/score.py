"""`jitney score`."""

from functools import cache
from typing import Annotated, Any, Literal

import typer

from jitney.cli import jobs, options, output
from jitney.cli.groups import with_groups
from jitney.cli.hosts import Hosts, join, refuse_on_ray
from jitney.model.errors import JitneyError


@with_groups
def score(
    model: options.ModelName,
    places: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Files of rows, folders, quoted patterns, URLs, or -.")
    ],
    *,
    job: jobs.JobOptions,
    token_logprobs: Annotated[
        bool, typer.Option("--token-logprobs", help="Add each token's log-probability, id and character span.")
    ] = False,
    top_logprobs: Annotated[int, typer.Option(metavar="K", min=0, help="Add each position's K likeliest tokens.")] = 0,
    word_logprobs: Annotated[
        bool, typer.Option("--word-logprobs", help="Add each word's log-probability and surprisal.")
    ] = False,
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score this field as the text, such as meta.body.")
    ] = None,
    id_column: Annotated[str | None, typer.Option(metavar="NAME", help="Take each row's id from this field.")] = None,
    keep_columns: Annotated[str, typer.Option(metavar="A,B|all", help="Copy these fields to the output.")] = "",
    long: Annotated[
        Literal["error", "truncate", "rolling"], typer.Option(help="What to do with a row longer than the context.")
    ] = "error",
    prefix_token: options.PrefixToken = None,
    parse_special: options.ParseSpecial = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    encoding: options.Encoding = "utf-8",
    where: options.Where,
    hosts: Hosts = None,
    json: options.Json = False,
) -> None:
    """Write the log-probability and perplexity of each row. The same command resumes an interrupted job."""
    if job.output is None:
        raise JitneyError("name the output with -o or --output: a file, a FOLDER/, or - for standard output")
    refuse_on_ray(job.engine, where.mesh, hosts)
    is_table = {"csv", "tsv"} & {*f"{job.out.name}.{job.output_format}".lower().split(".")[1:]}
    if word_logprobs and is_table and (token_logprobs or top_logprobs):
        raise JitneyError("with --word-logprobs a CSV has one word a row, and no place for tokens: use JSON Lines")
    prefix, source = options.prefix(prefix_token), job.source(places, encoding, json)
    if hosts is not None:
        if any(file.is_stream for file in source.files):
            raise JitneyError("with --hosts every process reads the input, so it cannot be a pipe")
        join(hosts, where.mesh)
    from jitney.scoring.options import Options
    from jitney.scoring.task import ScoringTask

    copying, extras = (text_column, id_column, keep_columns), (token_logprobs, top_logprobs, word_logprobs)
    arguments = options.template_arguments(chat_template_kwargs)
    chosen = Options(None, long, prefix, parse_special, *copying, *extras, arguments)
    opening = job.opener(model, fallback=False, **vars(where))
    task = ScoringTask(opening if hosts is None else cache(opening), chosen, job.keep_going, job.batch_size)
    if hosts is None:
        summary = job.run(task, source, job.executor(where))
    else:
        import jax

        from jitney.jobs.hosts import follow, leading

        if jax.process_index():
            return follow(task, source)
        with leading(source) as executor:
            summary = job.run(task, source, executor)
    report(summary, json)
    jobs.exit_if_incomplete(summary)


def report(summary: dict[str, Any], json: bool) -> None:
    jobs.note_errors(summary)
    if json:
        output.print_json(summary)
    elif summary["output"] is not None:
        counts = [name for name in ("files", "rows", "resumed", "errors", "truncated", "tokens") if summary.get(name)]
        lines = [("output", summary["output"]), *((name, f"{summary[name]:,}") for name in counts)]
        if summary["receipt"]["kind"] == "score":
            prefix, logprob = summary["receipt"]["settings"]["prefix_token"], summary["logprob"]
            lines += [("prefix token", "none" if prefix is None else prefix)]
            lines += [("logprob", "none" if logprob is None else f"{logprob:.4f}")]
        output.print_table(lines)
