"""Log lines for people, or as JSON. No line ever holds a prompt or an answer."""

import json
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

_PACKAGES = ("baton", "baton_bench", "baton_cli", "baton_kvstore", "baton_planner", "baton_router")
_PLAIN_VALUE = re.compile(r"[\w.,:/@+-]+", re.ASCII)
_requests = logging.getLogger("baton.requests")
access_log = logging.getLogger("baton.access")
"""For the one line that ends a request."""
notices = logging.getLogger("baton.notices")
"""For what requests can cause again and again. Each message is logged once, so none may quote a request."""
_noticed: set[str] = set()


def _is_first(record: logging.LogRecord) -> bool:
    is_first = record.getMessage() not in _noticed
    _noticed.add(record.getMessage())
    return is_first


notices.addFilter(_is_first)


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    log_format: Literal["text", "json"] = "text"
    """With json each line is an object, and each leg of a request is logged too, under its id."""
    disable_uvicorn_access_log: bool = False
    """Leave out the router's line at the end of each request."""


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (
            f"{name}={value if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)}"
            for name, value in getattr(record, "fields", {}).items()
        )
        return " ".join([super().formatMessage(record), *fields])


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "service": self._service, "message": record.getMessage()}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}) | trace)


def set_up_logging(config: LogConfig, service: str, *, with_time: bool = True) -> None:
    handler, as_json = logging.StreamHandler(), config.log_format == "json"
    as_text = _TextFormatter("%(asctime)s %(message)s" if with_time else "%(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter(service) if as_json else as_text)
    logging.basicConfig(handlers=[handler], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    _requests.disabled, access_log.disabled = not as_json, config.disable_uvicorn_access_log


def log_request(request_id: str, message: str, **fields: object) -> None:
    _requests.info(message, extra={"fields": {"request_id": request_id, **fields}})
