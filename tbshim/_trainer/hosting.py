"""Where a writer's uploader runs: in a thread, in the standby process, or nowhere."""

import dataclasses
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from tbshim._base.config import WandBConfig
from tbshim._base.reporter import Reporter, describe
from tbshim._base.worker import Flag
from tbshim._folder.locations import open_folder
from tbshim._trainer import children, process, standby_run
from tbshim._trainer.standby import environment_for_standby, standby
from tbshim._upload.client import UploadStopped
from tbshim._upload.standby_messages import WriterInfo

if TYPE_CHECKING:
    from tbshim._wandb.thread_run import ThreadRun, Writer

LiveRun: TypeAlias = "ThreadRun | standby_run.StandbyRun"

# Starting the standby takes some ten milliseconds. A flush does not wait longer for a stuck one.
_STANDBY_SECONDS = 1


class Hosting:
    """Finds live runs for one writer, and has the standby watch over them.

    The constructor raises ValueError if wandb refuses a setting. If wandb cannot be used at all,
    one line says so, and the writer goes on as with `mode="disabled"`.
    """

    def __init__(
        self, config: WandBConfig, folder: Path, writer_id: str, reporter: Reporter
    ) -> None:
        self.uses_wandb = config.mode != "disabled"
        self.is_in_standby = self.uses_wandb and config.uploader == "process"
        self.client_options: dict[str, Any] = {"mode": "disabled"}
        self._config = _picklable(config)
        self._writer_id = writer_id
        self._reporter = reporter
        self._standby_was_told: Flag | None = None
        self._ownership: ModuleType | None = None  # once it has been imported
        if self.uses_wandb and not self.is_in_standby:
            self.uses_wandb = self._load_wandb()
        if self.uses_wandb and self._ownership and self._is_synced_by_wandb(folder):
            self.uses_wandb = False
            self._ownership = None
        if self.uses_wandb and self._ownership:
            from tbshim._wandb.options import options_for

            self.client_options = options_for(self._config, reporter)

    def watch_program(self, writer: "Writer") -> None:
        if self._ownership:
            self._ownership.watch_program(writer)

    def stop_watching_program(self, writer: "Writer") -> None:
        if self._ownership:
            self._ownership.forget(writer)

    def run_for(self, writer: "Writer") -> "LiveRun | None":
        """Return the run that a writer is to feed from now on, or None if there is none."""
        if self.uses_wandb:
            children.hide_helpers_from_wait()
        if self.is_in_standby:
            info = self._info(writer, {})
            self._tell_standby(info)
            return standby_run.run_for(writer, info)
        # Without W&B, a disabled run of the program's still says what a later sync is to make.
        programs_run = getattr(sys.modules.get("wandb"), "run", None)
        has_disabled_run = getattr(programs_run, "disabled", False)
        if not (self.uses_wandb or (has_disabled_run and self._load_wandb())):
            return None
        from tbshim._wandb import ownership

        try:
            run = ownership.run_for(writer)
        except UploadStopped as error:
            self._say_wandb_is_unusable(error)
            self.uses_wandb = False
            return None
        needs_standby = self.uses_wandb and self._config.standby and run.needs_standby
        if needs_standby and not process.exiting.is_set:
            self._tell_standby(self._info(writer, run.programs_options))
        return run

    def wait_for_standby(self) -> None:
        """Afterwards, what has been flushed reaches W&B whatever happens to this process."""
        was_told = self._standby_was_told
        self._standby_was_told = None
        if was_told:
            was_told.wait(_STANDBY_SECONDS)

    def dismiss_standby(self) -> None:
        standby.forget(self._writer_id)

    def _load_wandb(self) -> bool:
        """Import wandb, and return whether it can be used.

        That is done in the caller: not on other ranks, and not in a thread, where it would fail
        at exit and could deadlock a forked child.
        """
        try:
            from tbshim._wandb import compat, ownership

            compat.check_modules(to_share=True)
        except Exception as error:
            self._say_wandb_is_unusable(error)
            return False
        self._ownership = ownership
        return True

    def _is_synced_by_wandb(self, folder: Path) -> bool:
        from tbshim._wandb import tensorboard_sync

        if not tensorboard_sync.is_reading(folder):
            return False
        self._reporter.say(
            f"wandb.init(sync_tensorboard=True) is already uploading {folder}, so this writer only"
            " writes event files. Remove that argument to let tbshim upload"
        )
        return True

    def _say_wandb_is_unusable(self, error: Exception) -> None:
        later = "only event files are written, and tbshim sync can upload them later"
        self._reporter.once("wandb", f"{later}: {describe(error)}")

    def _info(self, writer: "Writer", client_options: dict[str, Any]) -> WriterInfo:
        folder = str(writer.folder.path)
        environment = environment_for_standby()
        return WriterInfo(folder, self._config, client_options, environment, list(sys.argv))

    def _tell_standby(self, info: WriterInfo) -> None:
        self._standby_was_told = standby.watch(self._writer_id, info, self._reporter)


def _picklable(config: WandBConfig) -> WandBConfig:
    """Return a copy without any class of the program's, which the standby could not unpickle."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(WandBConfig)}
    values["config"] = None
    values["local_dir"] = None
    if config.wandb_dir:
        values["wandb_dir"] = os.fspath(open_folder(config.wandb_dir).path)
    return WandBConfig(**values)
