"""Keeps tokamax's warnings out of the output."""

import logging
from pathlib import PurePath


def silence_tokamax_warnings() -> None:
    """Drops tokamax's warning for each shape outside its autotuning cache, but not its errors."""
    for logger_name in ("absl", "root"):
        logging.getLogger(logger_name).addFilter(_should_log)


def _should_log(record: logging.LogRecord) -> bool:
    """Filters by source file, because tokamax has no dedicated logger and rewords its messages."""
    return record.levelno >= logging.ERROR or "tokamax" not in PurePath(record.pathname).parts
