"""The client for one run, through the wandb SDK, and a command's access to many runs."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.reporter import Reporter
from tbshim._folder.record_kinds import Definition
from tbshim._runs.protocols import (
    RunBroken,
    RunHandle,
    RunInfo,
    RunPath,
    RunRequest,
    RunUnreadable,
    Server,
    UploadStopped,
)
from tbshim._settings.config import WandBConfig
from tbshim._wandb import cache, compat, options, sdk
from tbshim._wandb.cache import MediaCopies
from tbshim._wandb.connection import WandbConnection
from tbshim._wandb.options import (
    NO_METADATA,
    ClientOptions,
    base_url_of,
    is_offline_without_key,
    lacks_key,
    mode_of,
    options_for,
)
from tbshim._wandb.sdk import JoinedRun, OwnedRun
from tbshim._wandb.server import Wait, WandbServer, sleep

# The client for one run, through the wandb SDK.

# Time for a few retries, and a third of what `wandb.init` takes to give up.
_QUESTION_SECONDS = 10


class WandbClient:
    """See `Client`. It starts a run of its own, unless it is given the `handle` of an open one.

    A run that `is_for_script` is started just once, since the script gets its Run object.
    Commands pass a `server` that several clients share. The constructor raises RunBroken if the
    handle no longer works.
    """

    def __init__(
        self,
        options: ClientOptions,
        reporter: Reporter,
        *,
        handle: RunHandle | None = None,
        is_for_script: bool = False,
        server: WandbServer | None = None,
    ) -> None:
        self.options = dict(options)
        self._reporter = reporter
        self._is_for_script = is_for_script or handle is not None
        self._server = server or WandbServer(self.options, _QUESTION_SECONDS)
        self._latest: OwnedRun | JoinedRun | None = None
        self._is_open = False  # whether the latest run can be written to
        self._has_connected = False
        self._define_as_globs = False
        self._media_copies: MediaCopies | None = None
        self.run_handle: RunHandle | None = None
        if handle:
            run = sdk.attach(handle)
            self._latest = JoinedRun(run) if handle.is_script_run else OwnedRun(run)
            self._is_open = self._has_connected = True
            self._define_as_globs = handle.may_have_definitions

    @property
    def is_joined(self) -> bool:
        return isinstance(self._latest, JoinedRun)

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def has_lost_run_object(self) -> bool:
        return self._is_for_script and self._has_connected and not self._is_open

    @property
    def address(self) -> str:
        return base_url_of(self.options)

    def is_disabled(self) -> bool:
        return mode_of(self.options) == "disabled"

    def mode(self) -> str:
        is_keyless = not self._is_open and is_offline_without_key(self.options)
        return "offline" if is_keyless else mode_of(self.options)

    def server(self) -> WandbServer:
        return self._server

    def connect(self, request: RunRequest) -> WandbConnection:
        if self.has_lost_run_object:
            raise RunBroken("the run has been ended")
        failed_folder = None
        definitions = {}
        if not self._is_open:
            failed_folder = self._folder_of_failed_run()
            definitions = self._definitions_in_run(request)
            self._start(request)
        run = self._held().run
        info = self._describe(run)
        connection = WandbConnection(run, info, self._define_as_globs, self._reporter)
        connection.define_metrics(definitions)
        if not run.offline:
            connection.upload_lost_media(request.unconfirmed_media, self.server())
            if request.last_media_folder not in (None, Path(run.dir)):
                cache.remove_cache_folder(request.last_media_folder)
            if not self._is_for_script:
                path = RunPath(run.entity, run.project, run.id)
                self._media_copies = MediaCopies(Path(run.dir), path, self.server(), self._reporter)
            if failed_folder:
                self._remove_folder_of_restart(failed_folder)
        if self._is_for_script and not self._has_connected:
            self.run_handle = sdk.handle_of(run, is_script_run=False)
        self._has_connected = True
        return connection

    def lowest_free_step(self) -> int:
        return self._held().lowest_free_step()

    def check(self) -> None:
        self._held().check()
        if self._media_copies:
            self._media_copies.remove_uploaded_if_due()

    def flush(self, exit_code: int) -> None:
        held = self._held()
        if not isinstance(held, OwnedRun):
            raise RunBroken("W&B refuses a row, and the program's run cannot be restarted")
        self._is_open = False
        held.finish(exit_code)

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        held = self._held()
        if was_preempted:
            held.run.mark_preempting()
        self._is_open = self.is_joined
        held.finish(exit_code)
        if held.has_ended_complete() and not held.run.offline:
            cache.remove_cache_folder(Path(held.run.dir))
        if self._media_copies:
            self._media_copies.remove_uploaded()

    def mark_finished_by_script(self) -> None:
        self._held().has_finished = True

    def has_ended_complete(self) -> bool:
        return self._held().has_ended_complete()

    def disconnect(self, exit_code: int) -> None:
        if not self._is_open or self._held().is_usable():
            return
        self._is_open = False
        if not self.is_joined:  # the script ends its own
            with contextlib.suppress(Exception):
                sdk.finish(self._held().run, exit_code)

    def _held(self) -> OwnedRun | JoinedRun:
        if self._latest is None:
            raise ConnectionError("the run has not been started")
        return self._latest

    def _definitions_in_run(self, request: RunRequest) -> dict[str, Definition]:
        """A resume removes every definition that it does not repeat."""
        if request.has_unknown_definitions and self.mode() == "online":
            with contextlib.suppress(RunUnreadable):
                path = RunPath(request.entity, request.project, request.run_id)
                return self._server.read_definitions(path)
        return {}

    def _folder_of_failed_run(self) -> Path | None:
        if isinstance(self._latest, OwnedRun):
            return Path(self._latest.run.dir).parent
        return None

    def _remove_folder_of_restart(self, folder: Path) -> None:
        """wandb makes a folder at each start. Only the latest is kept."""
        if folder != Path(self._held().run.dir).parent:
            shutil.rmtree(folder, ignore_errors=True)

    def _describe(self, run: wandb.Run) -> RunInfo:
        return RunInfo(
            project=run.project,
            entity=run.entity or None,
            name=run.name,
            url=None if run.offline else run.url,
            next_step=sdk.next_step(run),
            is_resumed=run.resumed,
            start_id=f"{run.id} {run.settings.x_start_time}" if self._is_for_script else None,
            is_shared=run.settings.mode == "shared",
            is_offline=run.offline,
            media_folder=None if run.offline else Path(run.dir),
            script_part=Path(run.dir).parent if run.offline and self._is_for_script else None,
        )

    def _start(self, request: RunRequest) -> None:
        """With no API key, the run is offline."""
        is_keyless = is_offline_without_key(self.options)
        if is_keyless:
            self.options["mode"] = "offline"
        elif request.is_shared and self.options["mode"] != "offline":
            self.options["mode"] = "shared"
        run = self._init(request)
        if is_keyless:
            command = shlex.join(_upload_command(request, run))
            hint = f"Upload: wandb login && {command}"
            self._reporter.warn_once("key", f"no W&B API key, so the run is offline. {hint}")

    def _init(self, request: RunRequest) -> wandb.Run:
        if self.options["mode"] != "offline":
            self._server.wait_for_rate_limit()
        settings = self._settings_for(request)
        try:
            run = sdk.start(settings | options.safe_settings(settings), request.config)
        except Exception:
            cache.remove_cache_folder(Path(settings["root_dir"]))
            raise
        if run.offline:  # wandb-core makes this link whatever the settings say
            Path(run.settings.log_dir, "debug-core.log").unlink(missing_ok=True)
        if request.trainer and request.trainer.command:
            compat.describe_process(run, request.trainer)
        if options.wants_code(settings):
            options.save_code(run)
        if request.name_if_new and not (run.resumed or run.offline):
            run.name = request.name_if_new
        self._latest = OwnedRun(run)
        self._is_open = True
        return run

    def _settings_for(self, request: RunRequest) -> dict[str, Any]:
        settings = self._file_settings(request) | self.options
        if self.options["mode"] == "offline":
            settings["run_name"] = request.name_if_new
        settings |= {f"run_{name}": value for name, value in request.labels.items()}
        settings |= {"run_id": request.run_id, "project": request.project, "entity": request.entity}
        if trainer := request.trainer:
            settings |= {"program": next(iter(trainer.command), ""), "host": trainer.host or ""}
            settings |= {"git_commit": trainer.git_commit, "x_disable_machine_info": False}
        return settings | (request.start_point or {"resume": request.resume})

    def _file_settings(self, request: RunRequest) -> dict[str, Any]:
        """Return where wandb is to keep its files, unless the user has chosen a place."""
        if "root_dir" in self.options:
            return {}
        settings: dict[str, Any] = {"symlink": False, "git_root": options.git_root()}
        root = request.offline_folder
        if self.options["mode"] != "offline" or not root.exists():
            root = cache.new_cache_folder(request.run_id)
            # The log folder has every row. But not what the script does with a Run of its own.
            is_needed = self._is_for_script or self.options["mode"] == "offline"
            settings["x_skip_transaction_log"] = not is_needed
        elif (root / "wandb").exists() and not os.access(root / "wandb", os.W_OK):
            root = root / f"wandb-{os.getuid()}"  # another account has made that one
            root.mkdir(exist_ok=True)
        return settings | {"root_dir": str(root)}


def _upload_command(request: RunRequest, run: wandb.Run) -> list[str]:
    """Return the command that uploads an offline run."""
    if request.log_folder:
        return ["tbshim", "sync", request.log_folder]
    parts = Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*")
    return ["wandb", "sync", *sorted(map(str, parts))]


# Has `wandb sync` send one offline part.

# `wandb sync` exits with 0 whatever has happened, so its lines have to be read.
_ERROR = re.compile(r"^wandb: ERROR (.*)", re.MULTILINE)
_UNREADABLE = re.compile(r"Failed to (read|sync all data)|\.wandb file is (empty|incomplete)")
_FIRST_TO_RESUME = (0, 31)


class WandbSync:
    """See `PartSender`. Any thread may call it."""

    def __init__(self, options: ClientOptions) -> None:
        self.can_resume = compat.WANDB_RELEASE >= _FIRST_TO_RESUME
        self._running: set[subprocess.Popen[str]] = set()
        self._environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | {
            "WANDB_MODE": "online",
            "WANDB_SILENT": "false",
            "WANDB_BASE_URL": base_url_of(options),
        }

    def has_sent(self, part: Path, run: RunPath) -> bool:
        return _mark(part, run).exists()

    def send(self, part: Path, run: RunPath) -> bool:
        # wandb notes in the part that it is sent, also after an error or to another run, and from
        # which step. Through links each try starts afresh, and the part may be read-only.
        with tempfile.TemporaryDirectory(prefix="tbshim-sync-") as scratch:
            links = Path(scratch, part.name)
            links.mkdir()
            files = list(part.glob("*.wandb"))
            for path in (*files, part / "files"):
                (links / path.name).symlink_to(path)
            errors = self._errors_of_sync(links, run) if files else []
        if refusals := [error for error in errors if not _UNREADABLE.search(error)]:
            raise UploadStopped(
                f"wandb sync has failed on {part}: {refusals[0].rstrip('.')}."
                " Sync again; or to go on without that part, move it away first"
            )
        if errors or not files:
            return False
        if _mark(part, run).with_suffix("").exists():
            with contextlib.suppress(OSError):  # it keeps the user's own `wandb sync` away
                _mark(part, run).touch()
        return True

    def abort(self) -> None:
        for process in list(self._running):
            process.kill()

    def _errors_of_sync(self, part: Path, run: RunPath) -> list[str]:
        flags = {"id": run.run_id, "project": run.project, "entity": run.entity}
        command = [sys.executable, "-m", "wandb", "sync", str(part)]
        command += [f"--{name}={value}" for name, value in flags.items() if value]
        process = subprocess.Popen(
            command,
            env=self._environment | {"WANDB_DIR": str(part.parent)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # out of Ctrl-C's reach: half a part cannot be completed
        )
        self._running.add(process)
        printed = process.communicate()[0]
        self._running.discard(process)
        crashes = [f"exit code {process.returncode}"] if process.returncode else []
        return _ERROR.findall(printed) or crashes


def _mark(part: Path, run: RunPath) -> Path:
    return part / f"run-{run.run_id}.wandb.synced"


# How a command reaches W&B, for all the runs that it works on.


class WandbAccess:
    """See `CommandAccess`. The constructor starts wandb's core process.

    `wait` waits out a rate limit. It raises ValueError if wandb refuses a setting, and
    MissingInternal.
    """

    def __init__(self, config: WandBConfig, reporter: Reporter, wait: Wait = sleep) -> None:
        self._options = options_for(config, reporter) | NO_METADATA
        sdk.start_core()
        self.project: str | None = self._options.get("project")
        self.entity: str | None = self._options.get("entity")
        self._server = WandbServer(self._options, wait=wait)
        self.server: Server = self._server

    def is_offline(self) -> bool:
        return mode_of(self._options) == "offline" or lacks_key(self._options)

    def lacks_key(self) -> bool:
        """Return whether the runs are to be online, but there is no API key."""
        return is_offline_without_key(self._options)

    def part_sender(self) -> WandbSync | None:
        """Return None if nothing is to reach the server."""
        return None if self.is_offline() else WandbSync(self._options)

    def client(self, reporter: Reporter) -> WandbClient:
        return WandbClient(self._options, reporter, server=self._server)
