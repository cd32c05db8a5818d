"""Logs tbshim's warnings, once for each cause, and its debug messages."""

import functools
import logging
import sys
import traceback
from collections.abc import Callable, Sequence

from tbshim._base import environment
from tbshim._base.redact import scrub
from tbshim._base.threads import Flag, Worker, on_tbshim_thread

# A script that makes up a bad tag at every step must not fill its log, or our memory.
_MAX_CAUSES = 1000
# Long enough to print a message. A logging handler that is stuck delays the caller no longer.
_WRITE_SECONDS = 1

# Gets a message about damaged or unreadable data, which is then skipped.
OnProblem = Callable[[str], None]

_logger = logging.getLogger("tbshim")
# The script may wait for one of our threads while it holds a logging handler's lock. So those
# threads do not log themselves, but pass their messages to this one.
_message_writer = Worker("messages", lambda what, error: traceback.print_exception(error))
_last_written: Flag | None = None  # set once the last of those has been written
_process_reporter: "Reporter | None" = None


class Reporter:
    """Logs the messages of one writer or command, with known secrets removed.

    If it is not `guarded`, it keeps each error of a background thread for the caller to raise.
    With `hints_use_flags`, hints name command-line flags in place of Python arguments.
    """

    def __init__(self, guarded: bool = True, hints_use_flags: bool | None = None) -> None:
        self.guarded = guarded
        self.hints_use_flags = hints_use_flags
        self._causes: set[object] = set()
        self._unraised: list[Exception] = []
        self._debug_logger = _logger
        if environment.is_enabled("TBSHIM_DEBUG"):  # a logger without the script's handlers
            self._debug_logger = logging.Logger("tbshim", logging.DEBUG)
            self._debug_logger.addHandler(logging.StreamHandler())

    def warn(self, message: str) -> None:
        """Log a warning."""
        self._write(functools.partial(_logger.warning, "tbshim: %s", scrub(message)))

    def print(self, line: str) -> None:
        """Print a line of information on standard error."""
        # In one write, or output of the uploader process could come before the newline.
        self._write(lambda: print(f"{scrub(line)}\n", end="", file=sys.stderr, flush=True))

    @property
    def wants_debug(self) -> bool:
        return self._debug_logger.isEnabledFor(logging.DEBUG)

    def debug(self, message: str) -> None:
        """Log a decision at debug level; with TBSHIM_DEBUG=1, on standard error."""
        if self.wants_debug:
            text = scrub(message)
            self._write(functools.partial(self._debug_logger.debug, "tbshim debug: %s", text))

    def warn_once(self, cause: object, message: str) -> None:
        """Log a warning, unless there has been one for this cause."""
        if cause in self._causes or len(self._causes) >= _MAX_CAUSES:
            return
        self._causes.add(cause)
        self.warn(message)
        if len(self._causes) == _MAX_CAUSES:
            self.warn(f"after {_MAX_CAUSES} warnings, no more are shown; stats() counts any losses")

    def failure(self, what: str, error: Exception) -> None:
        """Log `what` and its error, once for each type of error."""
        cause = (what, type(error))
        if cause not in self._causes:
            self.defer_error(error)
        self.warn_once(cause, f"{what}: {describe_error(error)}")

    def defer_error(self, error: Exception) -> None:
        """If the reporter is not guarded, have the script's next call raise this."""
        if not self.guarded:
            self._unraised.append(error)

    def raise_background_error(self) -> None:
        """If the reporter is not guarded, raise the oldest error that has not been raised."""
        if self._unraised:
            raise self._unraised.pop(0)

    def wait_for_messages(self) -> None:
        """Wait briefly until the messages of background threads have been written."""
        global _last_written
        written, _last_written = _last_written, None
        if written:
            written.wait(_WRITE_SECONDS)

    def _write(self, log: Callable[[], None]) -> None:
        global _last_written
        if on_tbshim_thread():
            _last_written = _message_writer.put(log)
        else:
            self.wait_for_messages()
            log()


class SilentReporter(Reporter):
    """Drops warnings. It is for code that only inspects a folder, and neither logs nor syncs."""

    def warn(self, message: str) -> None:
        pass


def process_reporter() -> Reporter:
    """Return the reporter for messages that belong to no single writer or upload."""
    global _process_reporter
    _process_reporter = _process_reporter or Reporter()
    return _process_reporter


def set_process_reporter(reporter: Reporter) -> None:
    global _process_reporter
    _process_reporter = reporter


def report_background_error(what: str, error: Exception) -> None:
    """Log an error in work that will be retried. An OSError is only a debug message."""
    if isinstance(error, OSError):
        process_reporter().debug(f"{what}: {describe_error(error)}")
    else:
        process_reporter().failure(what, error)


def join_limited(names: Sequence[str], most: int) -> str:
    """Return at most `most` names and a count of the rest, as in `a, b and 3 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def describe_error(error: BaseException) -> str:
    """Return an error's message, with the name of its type unless that is one of tbshim's."""
    if type(error).__module__.startswith("tbshim"):
        return str(error)
    return f"{type(error).__name__}: {error}"
