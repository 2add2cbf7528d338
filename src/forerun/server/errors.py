"""Every failure, in OpenAI's error shape or, on its routes, in Anthropic's."""

import re
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from forerun.errors import GenerationError, InputError, PromptTooLongError
from forerun.server.wire import JsonResponse

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "api_error"}
_ANTHROPIC_PATH = re.compile(r"/v1/messages(/|$)")
_LONGEST_MESSAGE = 1000


class ApiError(HTTPException):
    """A refusal or a failure, with the status that it deserves."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], headers)
        self._param = param and param[:_LONGEST_MESSAGE]
        self._code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self._param, "code": self._code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.detail}}

    def response(self, path: str) -> JsonResponse:
        body = self.anthropic_body() if _ANTHROPIC_PATH.search(path) else self.body()
        return JsonResponse(body, self.status_code, self.headers)


def engine_stopped(cause: str) -> ApiError:
    return ApiError(503, cause, code="engine_stopped")


def unexpected() -> ApiError:
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JsonResponse:
        return _translate(request, error).response(request.scope["path"])

    for kind in HTTPException, InputError, GenerationError, Exception:
        app.add_exception_handler(kind, handle)


def _translate(request: Request, error: Exception) -> ApiError:
    if isinstance(error, HTTPException) and not isinstance(error, ApiError):
        message = f"{error.detail}: {request.method} {request.scope['path']}."
        return ApiError(error.status_code, message, headers=dict(error.headers or {}))
    return api_error(error)


def api_error(error: Exception) -> ApiError:
    """What a client is told of an exception."""
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            # Anthropic's clients and LangChain look for the first words, to shorten a conversation.
            return ApiError(400, f"prompt is too long: {error}", code="context_length_exceeded")
        case InputError():
            return ApiError(400, str(error), param=error.param)
        case GenerationError():
            return engine_stopped(str(error))
    return unexpected()
