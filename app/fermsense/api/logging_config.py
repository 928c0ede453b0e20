"""Structured logging: one JSON object per line, or `key=value` text on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any, override

from fermsense.api.settings import ServiceSettings

_BUILTIN_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class StructuredFormatter(logging.Formatter):
    """Formats a record together with the fields that were passed as `extra`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        message = record.getMessage()
        extra_fields = {
            name: value for name, value in vars(record).items() if name not in _BUILTIN_ATTRIBUTES and value is not None
        }
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self.as_json:
            entry = {"time": timestamp.isoformat(), "level": record.levelname.lower(), "message": message}
            entry |= extra_fields
            if traceback:
                entry["traceback"] = traceback
            return json.dumps(entry, default=str)
        extra_text = " ".join(f"{name}={value!r}" for name, value in extra_fields.items())
        return f"{timestamp.astimezone():%X} {record.levelname:<7} {message}  {extra_text}\n{traceback}".rstrip()


def build_log_config(settings: ServiceSettings) -> dict[str, Any]:
    """Return the configuration for `logging.config.dictConfig`."""
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and not sys.stderr.isatty())
    level = settings.log_level.upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"structured": {"()": f"{__name__}.StructuredFormatter", "as_json": as_json}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "structured"}},
        # Below WARNING, other libraries log URLs and parameters, which may contain secrets.
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"fermsense": {"level": level}, "uvicorn.error": {"level": level}},
    }
