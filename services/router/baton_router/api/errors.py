"""Every failure, as OpenAI's error body or Anthropic's."""

import re
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from baton.core.errors import InvalidRequest
from baton_router import metrics
from baton_router.errors import GenerationFailed, Overloaded, Unavailable
from baton_router.telemetry.record import Record

EXPECTED = (InvalidRequest, Unavailable, Overloaded, GenerationFailed, HTTPException)
_STATUS_BY_CODE = {"invalid_api_key": 401, "model_not_found": 404, "request_too_large": 413}
_STATUS_BY_KIND = {Overloaded: 429, ClientDisconnect: 499, Unavailable: 503}
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "overloaded_error"}


def record_failure(record: Record, error: Exception) -> None:
    record.status, record.error = _status(error), _reason(error)
    metrics.FAILED.labels(record.model, record.status).inc()


def error_body(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPException):
        message = error.detail
    else:
        message = str(error) if isinstance(error, EXPECTED) else "The router failed; its log has the cause."
    status = _status(error)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    param, code = (error.param, error.code) if isinstance(error, InvalidRequest) else (None, None)
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    details = error_body(error)["error"]
    details["type"] = _ANTHROPIC_TYPES.get(_status(error), details["type"])
    if details["code"] == "thread_unsupported_request":  # it makes the client's tool runner send the whole history
        details["details"] = {"error_code": details["code"]}
    return {"type": "error", "error": details}


def error_response(error: Exception, path: str) -> JSONResponse:
    headers = {"Retry-After": "1"} if isinstance(error, Unavailable | Overloaded) else getattr(error, "headers", None)
    body = anthropic_error_body(error) if path.startswith("/v1/messages") else error_body(error)
    return JSONResponse(body, _status(error), headers)


def _reason(error: Exception) -> str:
    """For logs and traces. Only the router's own errors have messages that never quote a request."""
    if isinstance(error, Unavailable | Overloaded | GenerationFailed):
        return str(error)
    if isinstance(error, InvalidRequest):
        field = re.split(r"[^a-z_]", error.param or "")[0]  # what follows may be the client's own key
        return (error.code or "invalid_request") + f" in {field}" * bool(field)
    if isinstance(error, HTTPException):
        return HTTPStatus(error.status_code).phrase
    return "The client hung up." if isinstance(error, ClientDisconnect) else type(error).__name__


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, InvalidRequest):
        return _STATUS_BY_CODE.get(error.code or "", 400)
    return _STATUS_BY_KIND.get(type(error), 500)
