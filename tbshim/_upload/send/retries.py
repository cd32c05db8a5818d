"""Says whether an uploader tries again after a fault, and how long it pauses first."""

from tbshim._base.reporter import Reporter, describe
from tbshim._folder.storage.machine import Machine
from tbshim._upload.policy import StopSignals
from tbshim._upload.protocols import ServerUnreachable, UploadRefused

# The pause between attempts starts below the time that a restart of wandb takes. It doubles up to
# 10 s, so we reconnect within that time once an outage is over.
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 10

# Few, because the caller is waiting; but enough for a stray error or a dead core process.
_ATTEMPTS_AT_SHUTDOWN = 4

# A refusal may last, so the pause after each one in a row is longer. The first may be a stray one.
_PAUSES_AFTER_REFUSALS = (0.25, 5, 60, 300, 600)


class Retries:
    """For one uploader. A row is `settled` once it has arrived or has been given up."""

    def __init__(
        self, waits_out_outages: bool, signals: StopSignals, machine: Machine, reporter: Reporter
    ) -> None:
        self._waits_out_outages = waits_out_outages
        self._signals = signals
        self._machine = machine
        self._reporter = reporter
        self._refusals_in_a_row = 0
        self._settled_at_refusal: int | None = None

    def note_refusal(self, settled: int) -> bool:
        """Return whether rows have been settled since the last one, which ends a series of them.

        Nothing else does, since starting the run works each time.
        """
        has_progressed = settled != self._settled_at_refusal
        if has_progressed:
            self._settled_at_refusal = settled
            self._refusals_in_a_row = 0
        return has_progressed

    def is_allowed(self, error: Exception, attempts: int) -> bool:
        """Retry for ever while training runs. During shutdown, retry an outage until the
        deadline, and any other error a few times.
        """
        if self._signals.deadline_passed.is_set:
            return False
        if not self._signals.shutdown.is_set:
            return True
        if isinstance(error, ServerUnreachable):
            return self._waits_out_outages
        return attempts < _ATTEMPTS_AT_SHUTDOWN

    def pause_after(self, error: Exception, attempts: int) -> None:
        """Report the error, and wait. The shutdown ends the wait, unless it is for an outage."""
        if isinstance(error, UploadRefused):
            pause = _PAUSES_AFTER_REFUSALS[: self._refusals_in_a_row + 1][-1]
            self._refusals_in_a_row += 1
            self._reporter.failure("W&B has refused an upload; retrying in the background", error)
        else:
            doublings = min(attempts - 1, 32)
            pause = min(_FIRST_PAUSE_SECONDS * 2**doublings, _MAX_PAUSE_SECONDS)
            self._reporter.failure("cannot upload to W&B; retrying in the background", error)
        self._reporter.debug(f"attempt {attempts} failed, retrying in {pause} s: {describe(error)}")
        is_outage = isinstance(error, ServerUnreachable)
        signals = self._signals
        self._machine.wait(signals.deadline_passed if is_outage else signals.shutdown, pause)

    def wait_out_outage(self) -> bool:
        """Pause, and return True; or return False if there is no time for that."""
        if not self._waits_out_outages:
            return False
        return not self._machine.wait(self._signals.deadline_passed, _MAX_PAUSE_SECONDS)
