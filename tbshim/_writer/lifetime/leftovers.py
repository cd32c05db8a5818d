"""Sees to the points that a closing writer has outside its log folder."""

from pathlib import Path
from typing import Any

from tbshim._base.threads.worker import do_nothing
from tbshim._folder.appender import Appender
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._hosting.hosted_upload import HostedUpload
from tbshim._sharing.live_runs import LiveRun
from tbshim._writer.lifetime import spill
from tbshim._writer.lifetime.run_binding import RunBinding
from tbshim._writer.lifetime.shutdown import Shutdown
from tbshim._writer.queue.event_files import EventFiles
from tbshim._writer.queue.recorder import Recorder

# The temporary directory is local, and takes milliseconds.
_WRITE_SECONDS = 2


class Leftovers:
    """They are in a private folder, or still in memory because the disk is stuck."""

    def __init__(
        self, binding: RunBinding, recorder: Recorder, shutdown: Shutdown, files: EventFiles
    ) -> None:
        self.upload: HostedUpload | None = None  # of what was saved from memory
        self._saved_in: Path | None = None
        self._binding = binding
        self._recorder = recorder
        self._shutdown = shutdown
        self._files = files
        self._appender = files.appender

    def folder_to_sync(self) -> str:
        return str(self._saved_in or (self._appender or self._binding).folder)

    def forget(self) -> None:
        """The writer is open again."""
        self.upload = self._saved_in = None

    def save_if_disk_is_stuck(self) -> None:
        """Wait for the files of a close. If they are stuck, write and upload a temporary folder."""
        binding, appender = self._binding, self._appender
        if appender is None or binding.is_bound or self._shutdown.wait_unless_stuck(appender):
            return
        run = binding.run
        is_alone = run is not None and not run.writers
        if run and is_alone:
            run.upload.stop()
            if not run.upload.has_ended.wait(self._shutdown.patience):
                run.upload.kill()
        saved = self._save(appender, run.upload.status.run_names if run else {})
        if saved is None:
            return
        self._saved_in = saved.folder
        self._shutdown.also_wait_for(saved.written)
        binding.reporter.say(
            f"{appender.folder} cannot be written, so the rest is in {saved.folder}"
        )
        if run and is_alone and not run.upload.status.is_guest:
            self._upload(saved, run)

    def settle_private_folder(self, stats: dict[str, Any]) -> None:
        """Remove it if W&B has all that it holds. Else make it name its run, for a sync."""
        appender, run = self._appender, self._binding.run
        if appender is None:
            return
        if not stats["pending"] and stats["state"] != "failed":
            if not (run and run.upload.status.awaits_confirmation):  # else the side process does
                self._files.after_writes(appender.remove_private_folder).wait(_WRITE_SECONDS)
        elif run and appender.is_private:
            names, folder = run.upload.status.run_names, self._binding.folder
            naming = [spill.naming(s, names, folder) for s in list(self._recorder.streams)[-1:]]
            self._files.on_dispatcher(lambda: appender.put(naming))
            self._files.after_writes(do_nothing).wait(_WRITE_SECONDS)

    def _save(self, appender: Appender, names: dict[str, Any]) -> spill.Spill | None:
        reporter = self._binding.reporter
        saved: list[spill.Spill] = []

        def save() -> None:
            try:
                saved.append(spill.spill(appender, self._recorder, names, reporter))
            except OSError as error:
                reporter.failure("what the log folder has not taken cannot be saved", error)

        self._files.on_dispatcher(save).wait(_WRITE_SECONDS)
        return saved[0] if saved else None

    def _upload(self, saved: spill.Spill, run: LiveRun) -> None:
        setup = run.upload.setup if run.is_programs else run.upload.setup.with_own_core()
        self.upload = upload = HostedUpload(setup, self._binding.reporter)
        for stream in saved.streams:
            upload.add(stream, saved.written, self._recorder.counts)
        began = THIS_MACHINE.uptime() + self._shutdown.seconds_left() - self._shutdown.timeout
        upload.end(saved.written, began)
        self._shutdown.also_wait_for(upload.has_ended)
