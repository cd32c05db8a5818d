"""The standby has no standard streams, so it keeps its lines in a file in the log folder."""

import functools
import logging
import logging.handlers
import os

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._folder.formats import STANDBY_LOG
from tbshim._upload.standby_messages import WriterInfo

# Some thousand lines, which is many restarts. One older file is kept besides.
_MAX_BYTES = 256 * 1024


class StandbyReporter(Reporter):
    """Writes debug lines and warnings to the file, and keeps the warnings for the trainer."""

    def __init__(self, writer: WriterInfo) -> None:
        redact.remember(writer.config.api_key)
        redact.remember(writer.environment.get("WANDB_API_KEY"))
        redact.remember(writer.client_options.get("api_key"))
        names_flags = writer.config._from_command_line
        super().__init__(names_flags=names_flags, debug_logger=_logger_for(writer.folder))
        self.warnings: list[str] = []

    def say(self, message: str) -> None:
        self.warnings.append(message)
        self.debug(f"warning: {message}")


@functools.cache
def _logger_for(folder: str) -> logging.Logger:
    path = os.path.join(folder, STANDBY_LOG)
    # The file is opened at its first line, and logging swallows any error of the disk.
    handler = _LogFile(path, maxBytes=_MAX_BYTES, backupCount=1, delay=True, errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s pid %(process)d %(message)s"))
    logger = logging.Logger("tbshim", logging.DEBUG)
    logger.addHandler(handler)
    return logger


class _LogFile(logging.handlers.RotatingFileHandler):
    """Makes its folder, which a writer without event files may not have done yet."""

    def emit(self, record: logging.LogRecord) -> None:
        if self.stream is None:
            os.makedirs(os.path.dirname(self.baseFilename), exist_ok=True)
        super().emit(record)
