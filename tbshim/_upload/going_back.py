"""Notices that a live trainer has gone back to an earlier step."""

from collections import Counter

from tbshim._base.config import BRANCH_SETTINGS
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.run_streams import RunStreams


class GoingBack:
    """Watches a run's live streams, whichever processes write them.

    Only the trainer counts, since an evaluator may take checkpoints in any order. A job is known by
    its first tag, and the trainer is the job that has logged the most.
    """

    def __init__(self, streams: RunStreams) -> None:
        self._streams = streams
        self._compared: set[str] = set()  # the streams whose first step has been looked at
        self._gone_back: set[str] = set()  # those whose own going back has been

    def new_step(self) -> int | None:
        """Return the step that the trainer has gone back to, if it has since the last call."""
        journals = list(self._streams.journals().values())
        for stream in journals:
            is_private = stream.own is not None and stream.own.stream.is_private
            if is_private or not (stream.has_writer or stream.own):
                continue
            step = self._step_of_restart(stream, journals)
            if step is None:
                step = self._step_within_job(stream)
            if step is not None and stream.first_tag == _trainers_first_tag(journals):
                return step
        return None

    def _step_of_restart(self, stream: JournalStream, journals: list[JournalStream]) -> int | None:
        settings = stream.spec.settings
        if "first_step" not in settings or stream.name in self._compared:
            return None
        self._compared.add(stream.name)
        if any(name in settings for name in BRANCH_SETTINGS):  # W&B itself drops the old branch
            return None
        first_step: int = settings["first_step"]
        last_step = _last_step_of_attempt_before(stream, journals)
        if last_step is None or last_step <= first_step:
            return None
        return first_step

    def _step_within_job(self, stream: JournalStream) -> int | None:
        step: int | None = stream.spec.settings.get("went_back_to")
        if step is None or stream.name in self._gone_back:
            return None
        self._gone_back.add(stream.name)
        return step


def _trainers_first_tag(journals: list[JournalStream]) -> str | None:
    calls: Counter[str | None] = Counter()
    for stream in journals:
        if stream.first_tag:
            calls[stream.first_tag] += stream.end
    return max(calls, key=calls.__getitem__, default=None)


def _last_step_of_attempt_before(live: JournalStream, journals: list[JournalStream]) -> int | None:
    for stream in reversed(journals):
        if stream.first_tag == live.first_tag and stream.alive_until < live.started:
            return stream.index.last_step
    return None
