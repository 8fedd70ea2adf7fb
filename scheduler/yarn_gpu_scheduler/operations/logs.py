"""The scheduler's own log, on stderr: one line for each entry, for people or as JSON."""

import json
import logging
from datetime import UTC, datetime

from yarn_gpu.base.output import printable

# Whatever else a record has came from its `extra`.
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if log_format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_hang_up)


def _is_not_a_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error whenever a client hangs up just as its stream ends."""
    return not record.getMessage().startswith("ExecuteBatchError raised in core")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escape line breaks, so that a user's text cannot look like a separate entry."""
        return printable(super().formatMessage(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        extra = {k: v for k, v in vars(record).items() if k not in _STANDARD and k not in entry}
        return json.dumps(entry | extra, default=str)
