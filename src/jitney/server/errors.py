"""Errors in OpenAI's shape."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from jitney.model.errors import JitneyError
from jitney.model.text.piecewise import TooManyTokens

CLIENT_LEFT = 499  # nginx's status; nobody is left to read it
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


EXPECTED = (ApiError, JitneyError, HTTPException, ClientDisconnect)


async def respond(request: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            known = error
        case TooManyTokens():
            message = (
                f"the prompt has {error.count} tokens; with a context of {error.most + 1} it can have {error.most}"
            )
            known = ApiError(400, f"{message}, to leave room for an answer", code="context_length_exceeded")
        case JitneyError():
            known = ApiError(400, str(error))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}"
            known = ApiError(error.status_code, message, headers=dict(error.headers or {}))
        case ClientDisconnect():
            known = ApiError(CLIENT_LEFT, "the client has disconnected")
        case _:
            known = ApiError(500, "the server failed; its log has the details")
    return JSONResponse(known.body(), known.status, known.headers)
