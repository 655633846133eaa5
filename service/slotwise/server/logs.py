"""The log format of the sidecar's processes."""

import logging
import sys
import threading
from typing import Any, Literal

from pythonjsonlogger.json import JsonFormatter

LogFormat = Literal["text", "json"]


def configure_logging(log_format: LogFormat) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.captureWarnings(True)
    if log_format == "json":
        formatter = JsonFormatter("%(levelname)s %(message)s", rename_fields={"levelname": "level"}, timestamp="time")
        logging.root.handlers[0].setFormatter(formatter)
        sys.excepthook = _log_uncaught
        threading.excepthook = lambda raised: _log_uncaught(raised.exc_type, raised.exc_value, raised.exc_traceback)


def _log_uncaught(*exc_info: Any) -> None:
    logging.getLogger(__name__).critical("uncaught exception", exc_info=exc_info)
