"""The arguments that commands share, and the model and session that they describe."""

import gc
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.model.model import Model
    from jitney.session import Session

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


def open_session(
    model: str,
    *,
    tokenizer: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    backend: str = "auto",
    default_context: int | None = None,
    **options: Any,
) -> "Session":
    """Loads a model into a session. `options` are the other keywords of `Session`, whose `draft` may name a model.

    `default_context` shortens the model's own unless a `context` is given.
    """
    platform = "cpu" if (device, backend) == ("auto", "native") else device
    loaded = open_model(model, tokenizer=tokenizer, adapter=adapter, device=platform, mesh=options.get("mesh"))
    from jitney.engine.generation.draft_source import names_a_model

    if isinstance(options.get("draft"), str) and names_a_model(options["draft"]):
        options["draft"] = open_model(options["draft"], device=platform, mesh=options.get("mesh"))
    if default_context is not None:
        options.setdefault("context", min(loaded.default_context, default_context))
    from jitney.session import Session

    return Session(loaded, device=device, backend=backend, **options)


def open_model(
    model: str,
    *,
    tokenizer: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    mesh: str | None = None,
) -> "Model":
    """Sets JAX up for `device`, loads a model and prints its notices."""
    from jitney.model.files.locate import locate

    locate(model)  # a wrong name is refused before the seconds that JAX takes to import
    with _starting():
        configure_jax(device)
        from jitney.engine.device.mesh import sends_weights
        from jitney.model.loading import load

        loaded = load(model, tokenizer=tokenizer, adapter=adapter, lazy=sends_weights(device, mesh))
    for notice in loaded.notices:
        logging.getLogger("jitney").warning("%s", notice)
    return loaded


@contextmanager
def _starting() -> Iterator[None]:
    """What a process imports and loads first lives as long as it does, so searching it for garbage is wasted time."""
    if "jax" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_jax(device: str) -> None:
    import platformdirs

    if "jax" not in sys.modules:  # otherwise this is someone's program, which may have patched what gets traced
        os.environ.setdefault("JITNEY_CACHE_DIR", str(platformdirs.user_cache_path("jitney") / "kept"))
    import jax

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")  # so that no accelerator is started, and none of its memory taken
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jitney") / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return  # the cache only saves time
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
