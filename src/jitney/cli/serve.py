"""`jitney serve`."""

import ipaddress
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from jitney.cli import options, output, sessions
from jitney.cli.groups import with_groups
from jitney.cli.turn_options import Drafting
from jitney.model.errors import JitneyError

# A chat without max_tokens reserves a whole context of cache, which for many models would be tens of gigabytes.
DEFAULT_CONTEXT = 4096


@with_groups
def serve(
    model: options.ModelName,
    *,
    host: Annotated[str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option("--api-key", metavar="KEY", help="Require this key; or set JITNEY_API_KEY.")
    ] = None,
    alias: Annotated[str | None, typer.Option("--alias", metavar="NAME", help="The model's id in answers.")] = None,
    batch_size: Annotated[
        int, typer.Option("--batch-size", "--parallel", metavar="N", min=1, help="Choices that decode together.")
    ] = 8,
    queue: Annotated[int, typer.Option("--queue", metavar="N", min=0, help="Choices that may wait for a row.")] = 120,
    no_warmup: Annotated[bool, typer.Option("--no-warmup", help="Listen at once, and compile on demand.")] = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    where: Drafting,
) -> None:
    """Serve a model through OpenAI's API.

    Here the context is by default at most 4096 tokens, and the precision is fast for log-probabilities too.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise JitneyError("serving needs FastAPI and uvicorn: pip install 'jitney[serve]'")
    from jitney.server import listening

    key = os.environ.get("JITNEY_API_KEY") if api_key is None else api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise JitneyError("the API key must be one or more ASCII characters, without spaces")
    arguments = options.template_arguments(chat_template_kwargs)
    with listening.bind(host, port) as bound:
        # One precision for both verbs, so that an echoed prompt's cache serves its completion.
        session = sessions.open_session(
            model, default_context=DEFAULT_CONTEXT, **{"precision": "fast", **where.keywords()}
        )
        from jitney.server.app import create_app
        from jitney.server.worker import Worker, warm_up

        if not no_warmup:
            warm_up(session, batch_size)
        # Clients have no need to learn the server's folders.
        name = alias or (Path(os.path.abspath(model)).name if os.path.exists(os.path.expanduser(model)) else model)
        with Worker(session, batch_size) as worker:
            app = create_app(worker, name=name, queue=queue, api_key=key, template_arguments=arguments)
            if key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
                output.note(f"notice: there is no API key, so anyone who can reach {host} can use the model")
            bound.listen()
            output.note(f"serving {name} with a context of {session.context} at {listening.url_of(bound)}/v1")
            listening.server_for(app).run([bound])
