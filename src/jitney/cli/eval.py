"""`jitney eval`: lm-evaluation-harness's own command line, with the `jitney` model."""

import io
import json as json_module
import logging
import re
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Annotated

import typer

from jitney.cli import REFUSED, options, output
from jitney.model.errors import ComputeError, JitneyError

# The short flags are left to the harness, where -t is --tasks and -c is --use_cache.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def evaluate(
    invocation: typer.Context,
    model: options.ModelName,
    context: Annotated[int | None, typer.Option("--context", metavar="N", min=2, help="In tokens.")] = None,
    tokenizer: options.TokenizerPath = None,
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    precision: options.Precision = None,
    threads: Annotated[
        int | None, typer.Option("--threads", metavar="N", min=1, help="Of the native back end.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Run lm-evaluation-harness's tasks: jitney eval MODEL --tasks NAME,NAME.

    Every other flag after MODEL is that of `lm-eval run`, such as --num_fewshot, --limit, --include_path,
    --apply_chat_template, --output_path and --log_samples. The harness downloads a task's data.
    """
    from jitney.model.files.locate import locate

    if model.startswith("-"):
        raise JitneyError("the model comes first: jitney eval MODEL --tasks NAME")
    locate(model)
    if find_spec("lm_eval") is None:
        raise JitneyError("eval needs lm-evaluation-harness: pip install 'jitney[eval]'")
    flags = [re.sub(r"(?<=^--)[a-z-]+", lambda name: name[0].replace("-", "_"), flag) for flag in invocation.args]
    if any(flag.partition("=")[0] in ("--model", "-M") for flag in flags):
        raise JitneyError("eval takes no --model: its model is MODEL")
    own = {
        "max_length": context,
        "tokenizer": tokenizer,
        "backend": backend,
        "precision": precision,
        "threads": threads,
    }
    arguments = {"pretrained": model} | {name: value for name, value in own.items() if value not in (None, "auto")}
    start = ["--model", "jitney", "--model_args", json_module.dumps(arguments), "--device", device]
    options.configure_jax(device)
    printed = _run([*start, "--batch_size", "auto", *flags, *["--show_config"] * json])
    if json:
        # --show_config prints the results as indented JSON, among the harness's other lines.
        opening = printed.rindex('{\n  "results"')
        output.print_json(json_module.JSONDecoder().raw_decode(printed, opening)[0])
    else:
        output.write(printed)


def _run(arguments: list[str]) -> str:
    """Returns what the harness prints."""
    from lm_eval.__main__ import cli_evaluate

    import jitney.evaluation.harness  # noqa: F401  Registers the model.

    original, sys.argv = sys.argv, ["lm-eval", "run", *arguments]
    try:
        with redirect_stdout(io.StringIO()) as printed:
            cli_evaluate()
    except SystemExit as exit_:  # its parser has printed the reason
        raise typer.Exit(REFUSED if exit_.code else 0) from None
    except (JitneyError, ComputeError, MemoryError):
        raise
    except Exception as error:  # a task is the user's own configuration and code, and can fail in any way
        logging.getLogger("lm_eval").debug("The harness failed", exc_info=True)
        raise JitneyError(f"lm-eval stopped with {type(error).__name__}: {error}") from error
    finally:
        sys.argv = original
    return printed.getvalue()
