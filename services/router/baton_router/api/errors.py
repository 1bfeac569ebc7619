"""Every failure, as OpenAI's error body or Anthropic's."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from baton.config.logs import log_request
from baton.core.errors import InvalidRequest
from baton_router import metrics
from baton_router.errors import GenerationFailed, Overloaded, Unavailable

EXPECTED = (InvalidRequest, Unavailable, Overloaded, GenerationFailed, HTTPException)
_STATUS_BY_CODE = {"invalid_api_key": 401, "model_not_found": 404, "request_too_large": 413}
_STATUS_BY_KIND = {Overloaded: 429, ClientDisconnect: 499, Unavailable: 503}
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "overloaded_error"}


def record_failure(request_id: str, error: Exception, model_name: str = "") -> None:
    # Not its message, which may quote the request.
    metrics.FAILED.labels(model_name, _status(error)).inc()
    log_request(request_id, "failed", status=_status(error), error=type(error).__name__)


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


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(error, InvalidRequest):
        return _STATUS_BY_CODE.get(error.code or "", 400)
    return _STATUS_BY_KIND.get(type(error), 500)
