"""The endpoints."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from jitney.server import errors, gate
from jitney.server.bodies import Body, CompletionBody
from jitney.server.chat_bodies import ChatBody
from jitney.server.chat_prompts import chat_prompt
from jitney.server.choices import ChatChoice, EncodedPrompt, Json, TextChoice
from jitney.server.errors import ApiError
from jitney.server.exchange import Exchange
from jitney.server.replies import Reply
from jitney.server.worker import Worker

B = TypeVar("B", bound=Body)
Choices = Sequence[ChatChoice | TextChoice]

LARGE_BYTES = 1 << 16


def create_app(
    worker: Worker, *, name: str, queue: int, api_key: str | None = None, template_arguments: Json | None = None
) -> FastAPI:
    """Serves the worker's model as `name`. Besides the worker's rows, `queue` choices may wait.

    `template_arguments` go to the chat template, unless a request sets them itself.
    """
    app = FastAPI(openapi_url=None)
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, errors.respond)
    session, capacity = worker.session, worker.rows + queue
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jitney"}
    in_flight: set[Exchange] = set()
    # Large bodies are parsed and tokenized one at a time, which bounds their memory and lets small ones go past.
    # They share a thread, since the allocator keeps each thread's freed memory apart.
    large, large_turn = ThreadPoolExecutor(1, "jitney-large-requests"), asyncio.Lock()

    async def authorize(request: Request) -> None:
        gate.authorize(request, api_key)

    async def open_exchange() -> AsyncIterator[Exchange]:
        """FastAPI resumes this after the response has ended, in whatever way it ended."""
        exchange = Exchange(worker)
        in_flight.add(exchange)
        try:
            yield exchange
        finally:
            in_flight.remove(exchange)
            exchange.cancel()

    def taken() -> int:
        return sum(exchange.choices for exchange in in_flight)

    def admit(exchange: Exchange, choices: int) -> None:
        if choices > capacity:
            raise ApiError(400, f"the request has more choices (prompts times n) than the server's limit of {capacity}")
        if taken() + choices > capacity:
            raise ApiError(429, "the queue is full: try again shortly", code="queue_full", headers={"Retry-After": "1"})
        exchange.choices = choices

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    async def answer(
        request: Request, exchange: Exchange, kind: type[B], start: Callable[[Exchange, B], Choices]
    ) -> Response:
        data = await gate.read_body(request)
        is_large = len(data) > LARGE_BYTES
        work = partial(asyncio.get_running_loop().run_in_executor, large if is_large else None)
        async with large_turn if is_large else nullcontext():
            body = await work(kind.parse, data)
            del data
            admit(exchange, body.choices)
            choices = await work(start, exchange, body)
        return await Reply(exchange, choices, name, body).response(request)

    @v1.post("/chat/completions")
    async def chat(request: Request, exchange: Annotated[Exchange, Depends(open_exchange)]) -> Response:
        return await answer(request, exchange, ChatBody, partial(_start_chat, template_arguments or {}))

    @v1.post("/completions")
    async def complete(request: Request, exchange: Annotated[Exchange, Depends(open_exchange)]) -> Response:
        return await answer(request, exchange, CompletionBody, _start_text)

    @v1.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @v1.get("/models/{model:path}")
    async def model(model: str) -> Json:
        if model != name:
            raise ApiError(404, f"the only model here is {name!r}", param="model", code="model_not_found")
        return card

    @app.get("/health")
    async def health() -> Json:
        route = session.route
        place = {"device": route.device, "backend": route.backend, "precision": route.precision}
        return {"status": "ok", **place, "context": session.context, "in_flight": taken()}

    app.include_router(v1)
    return app


def _start_chat(template_arguments: Json, exchange: Exchange, body: ChatBody) -> list[ChatChoice]:
    tokenizer, settings = exchange.tokenizer, body.settings()
    exchange.start([chat_prompt(body, tokenizer, exchange.most_tokens, template_arguments)], body.n, settings)
    return [ChatChoice(index, tokenizer, body.logprobs) for index in range(body.n)]


def _start_text(exchange: Exchange, body: CompletionBody) -> list[TextChoice]:
    tokenizer = exchange.tokenizer
    encode = partial(tokenizer.encode, parse_special=body.parse_special, most=exchange.most_tokens)
    prompts = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in body.prompt]
    exchange.start(prompts, body.n, body.settings(), score=body.echo and body.wants_logprobs)
    choices: list[TextChoice] = []
    for given, order in zip(body.prompt, exchange.orders, strict=True):
        prompt = EncodedPrompt.of(tokenizer, given, body.parse_special)
        for _ in order.jobs:
            choices.append(TextChoice(len(choices), tokenizer, body.wants_logprobs, prompt, body.echo, order.scored))
    return choices
