"""What a request must pass before it is parsed."""

import secrets

from starlette.requests import Request

from jitney.server.errors import ApiError

MOST_BODY_BYTES = 4 << 20


def authorize(request: Request, api_key: str | None) -> None:
    if api_key is None:
        # Any web page can make a browser post to loopback. Browsers then name the page in this header.
        if "origin" in request.headers:
            raise ApiError(403, "requests from web pages are refused unless the server has an API key")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())):
        message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


async def read_body(request: Request) -> bytearray:
    """Starlette's own limit would answer in plain text, which OpenAI's clients cannot read."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(413, f"the request is larger than {MOST_BODY_BYTES:,} bytes", code="request_too_large")
