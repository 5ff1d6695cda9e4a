"""The arguments that commands share."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from jitney.model.errors import JitneyError

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, or a pulled hub id or alias.")
]
TokenizerPath = Annotated[
    str | None,
    typer.Option(
        "--tokenizer", metavar="PATH", help="A tokenizer.json, tokenizer.model or model to take the tokenizer from."
    ),
]
AdapterPath = Annotated[
    str | None, typer.Option("--adapter", "--lora", metavar="PATH", help="Apply a PEFT folder or a LoRA GGUF file.")
]
Device = Annotated[
    Literal["auto", "cpu", "gpu", "tpu"],
    typer.Option("--device", help="Where to run. A device that is named never gives way to the CPU."),
]
Backend = Annotated[
    Literal["auto", "native", "pallas", "xla"],
    typer.Option("--backend", help="auto is native on a CPU and xla elsewhere. On a CPU, pallas is only for tests."),
]
Mesh = Annotated[
    str | None, typer.Option("--mesh", metavar="data=N,model=M", help="Divide the rows N ways and the weights M ways.")
]
Precision = Annotated[
    Literal["exact", "fast"] | None,
    typer.Option("--precision", help="By default, generation is fast and scoring is exact."),
]
Threads = Annotated[
    int | None, typer.Option("--threads", "-t", metavar="N", min=1, help="Threads of the native back end.")
]
Context = Annotated[
    int | None, typer.Option("--context", "-c", "--ctx-size", metavar="N", min=2, help="The context, in tokens.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
ParseSpecial = Annotated[
    bool, typer.Option("--parse-special", help="Read special tokens spelled in the text as those tokens.")
]
ChatTemplateKwargs = Annotated[
    str | None,
    typer.Option(
        "--chat-template-kwargs", metavar="JSON", help='Arguments of the chat template: {"enable_thinking": false}.'
    ),
]
PrefixToken = Annotated[
    str | None,
    typer.Option("--prefix-token", metavar="ID|none", help="The token that is put before a text, in place of its BOS."),
]
Encoding = Annotated[str, typer.Option("--encoding", metavar="NAME", help="The encoding of the text files.")]


@dataclass(frozen=True)
class Where:
    """The keywords of `open_session`, as a group of options."""

    context: Context = None
    tokenizer: TokenizerPath = None
    adapter: AdapterPath = None
    device: Device = "auto"
    backend: Backend = "auto"
    mesh: Mesh = None
    precision: Precision = None
    threads: Threads = None


def prefix(given: str | None) -> int | Literal["auto"] | None:
    """The value of `--prefix-token`."""
    if given is None or given == "auto":
        return "auto"
    if given.lower() != "none" and not (given.isdecimal() and len(given) < 10):
        raise JitneyError(f"--prefix-token is {given!r}; it must be a token id, or none")
    return None if given.lower() == "none" else int(given)


def template_arguments(given: str | None) -> dict[str, Any]:
    """The value of `--chat-template-kwargs`."""
    from jitney.model.text.chat import checked_arguments

    try:
        return checked_arguments(None if given is None else json.loads(given))
    except json.JSONDecodeError as error:
        raise JitneyError(f"--chat-template-kwargs is not JSON: {error}") from None
