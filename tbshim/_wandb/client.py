"""Uploads to W&B through the wandb SDK: one run at a time, or offline files with `wandb sync`."""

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

from tbshim._base.environment import git
from tbshim._base.reporter import Reporter
from tbshim._folder.machine import THIS_MACHINE
from tbshim._runs import protocols
from tbshim._runs.protocols import RunHandle, RunPath, RunRequest, UploadStopped
from tbshim._settings.config import WandBConfig
from tbshim._wandb import cache, compat, options, sdk
from tbshim._wandb.cache import MediaCopies
from tbshim._wandb.connection import WandbConnection
from tbshim._wandb.options import ClientOptions, base_url_of, is_offline_without_key, mode_of
from tbshim._wandb.server import Wait, WandbServer, sleep

# Time for a few retries, and a third of what `wandb.init` takes to give up.
_QUERY_SECONDS = 10
_REQUESTS_PER_RUN = 6  # what wandb-core needs to start a run and to end it
# If the server cannot say which files it lacks, this many of the newest are sent again. That is a
# few minutes of a job that logs many images.
_MAX_MEDIA_TO_RESEND = 500
# `wandb sync` exits with 0 even after an error, so its output has to be read.
_SYNC_ERROR = re.compile(r"^wandb: ERROR (.*)", re.MULTILINE)
_UNREADABLE = re.compile(r"Failed to (read|sync all data)|\.wandb file is (empty|incomplete)")


class WandbClient:
    """The `Client` that uses the wandb SDK. The methods are documented there.

    It starts a run, unless it gets the `handle` of an open one; the constructor raises RunBroken if
    that handle no longer works. A run that `is_for_script` is never started a second time, because
    the script holds its Run object. Several clients may share one `server`.
    """

    # Both are set when a run is started or attached.
    _run: wandb.Run
    _debug_log: compat.DebugLog

    def __init__(
        self,
        options: ClientOptions,
        reporter: Reporter,
        *,
        handle: RunHandle | None = None,
        is_for_script: bool = False,
        server: WandbServer | None = None,
    ) -> None:
        self.is_joined = handle is not None and handle.is_script_run
        self.is_open = False
        self.run_handle: RunHandle | None = None
        self._options = dict(options)
        self._reporter = reporter
        self._attached_handle = handle
        self._is_for_script = is_for_script or handle is not None
        self._server = server or WandbServer(self._options, _QUERY_SECONDS)
        self._has_finished = False
        self._run_folder: Path | None = None
        self._media_copies: MediaCopies | None = None
        if handle:
            self._use(sdk.attach(handle))

    @property
    def has_lost_run_object(self) -> bool:
        return bool(self._attached_handle or self.run_handle) and not self.is_open

    @property
    def address(self) -> str:
        return base_url_of(self._options)

    def is_disabled(self) -> bool:
        return mode_of(self._options) == "disabled"

    def mode(self) -> str:
        is_keyless = not self.is_open and is_offline_without_key(self._options)
        return "offline" if is_keyless else mode_of(self._options)

    def server(self) -> WandbServer:
        return self._server

    def connect(self, request: RunRequest) -> WandbConnection:
        if self.has_lost_run_object:
            raise protocols.RunBroken("the run has been ended")
        definitions = {}
        if not self.is_open:
            # A resume removes every metric definition that it does not repeat.
            if request.has_unknown_definitions and self.mode() == "online":
                with contextlib.suppress(protocols.RunUnreadable):
                    path = RunPath(request.entity, request.project, request.run_id)
                    definitions = self._server.read_definitions(path)
            self._start(request)
        run, handle = self._run, self._attached_handle
        as_globs = handle is not None and handle.may_have_definitions
        connection = WandbConnection(run, self._run_info(), as_globs, self._reporter)
        connection.define_metrics(definitions)
        if not run.offline:
            self._recover_media(request, connection)
        if self._is_for_script and not (handle or self.run_handle):
            self.run_handle = sdk.handle_of(run, is_script_run=False)
        return connection

    def lowest_free_step(self) -> int:
        return sdk.next_step(self._run) if self.is_joined else 0

    def check(self) -> None:
        if not sdk.is_alive(self._run):
            raise ConnectionError("wandb-core is gone")
        sdk.raise_upload_error(self._debug_log)
        if self._media_copies:
            self._media_copies.remove_uploaded_if_due()

    def flush(self, exit_code: int) -> None:
        if self.is_joined:
            raise protocols.RunBroken("W&B refuses a row, and the script's run cannot be restarted")
        self.is_open = False
        sdk.finish(self._run, exit_code)
        sdk.raise_upload_error(self._debug_log)
        self._has_finished = True

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        if was_preempted:
            self._run.mark_preempting()
        if self.is_joined:
            sdk.raise_upload_error(self._debug_log)
            return
        self.flush(exit_code)
        if not self._run.offline:
            cache.remove_cache_folder(self._run_folder)
        if self._media_copies:
            self._media_copies.remove_uploaded()

    def mark_finished_by_script(self) -> None:
        self._has_finished = True

    def has_ended_complete(self) -> bool:
        return self._has_finished and not self._debug_log.fatal_upload_error()

    def disconnect(self, exit_code: int) -> None:
        if self.is_open and self.is_joined:  # only the script may end its run
            self.is_open = sdk.is_alive(self._run) and not self._debug_log.fatal_upload_error()
        elif self.is_open:
            self.is_open = False
            with contextlib.suppress(Exception):
                sdk.finish(self._run, exit_code)

    def _use(self, run: wandb.Run) -> None:
        self._run = run
        self._debug_log = compat.DebugLog(run.settings.log_internal)
        self._has_finished = False
        self.is_open = True

    def _start(self, request: RunRequest) -> None:
        """Start or resume the run. With no API key, the run is offline."""
        is_keyless = is_offline_without_key(self._options)
        if is_keyless:
            self._options["mode"] = "offline"
        if self._options["mode"] != "offline":
            if request.is_shared:
                self._options["mode"] = "shared"
            self._server.rate_limit.acquire(_REQUESTS_PER_RUN)
        settings = self._settings_for(request)
        try:
            run = sdk.start(settings | options.redacted_settings(settings), request.config)
        except Exception:
            cache.remove_cache_folder(Path(settings["root_dir"]))
            raise
        if run.offline:  # wandb-core makes this link whatever the settings say
            Path(run.settings.log_dir, "debug-core.log").unlink(missing_ok=True)
        if request.trainer and request.trainer.command:
            compat.describe_process(run, request.trainer)
        options.save_code(run, settings)
        if request.name_if_new and not (run.resumed or run.offline):
            run.name = request.name_if_new
        self._use(run)
        if is_keyless:
            parts = Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*")
            command = ["wandb", "sync", *sorted(map(str, parts))]
            if request.log_folder:
                command = ["tbshim", "sync", request.log_folder]
            hint = f"Upload: wandb login && {shlex.join(command)}"
            self._reporter.warn_once("key", f"no W&B API key, so the run is offline. {hint}")

    def _settings_for(self, request: RunRequest) -> dict[str, Any]:
        """Return the wandb settings with which to start the run."""
        settings = self._folder_settings(request) | self._options
        if self._options["mode"] == "offline":
            settings["run_name"] = request.name_if_new
        settings |= {f"run_{name}": value for name, value in request.labels.items()}
        settings |= {"run_id": request.run_id, "project": request.project, "entity": request.entity}
        if trainer := request.trainer:
            settings |= {"program": next(iter(trainer.command), ""), "host": trainer.host or ""}
            settings |= {"git_commit": trainer.git_commit, "x_disable_machine_info": False}
        return settings | (request.start_point or {"resume": request.resume})

    def _folder_settings(self, request: RunRequest) -> dict[str, Any]:
        """Return the settings for where wandb keeps its files, unless the user has chosen that."""
        if "root_dir" in self._options:
            return {}
        git_root = git(".", "rev-parse", "--show-toplevel").strip() or None
        settings: dict[str, Any] = {"symlink": False, "git_root": git_root}
        is_offline = self._options["mode"] == "offline"
        root = request.offline_folder
        if not (is_offline and root.exists()):
            root = cache.new_cache_folder(request.run_id)
            # The log folder has every row, but not all that the script does with a Run object.
            # wandb refuses this setting in offline mode, even if we are about to override the mode.
            was_offline = is_offline or compat.default_mode() in ("offline", "dryrun")
            settings["x_skip_transaction_log"] = not (self._is_for_script or was_offline)
        elif (root / "wandb").exists() and not os.access(root / "wandb", os.W_OK):
            root = root / f"wandb-{os.getuid()}"  # another account owns `wandb`
            root.mkdir(exist_ok=True)
        return settings | {"root_dir": str(root)}

    def _run_info(self) -> protocols.RunInfo:
        run = self._run
        return protocols.RunInfo(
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

    def _recover_media(self, request: RunRequest, connection: WandbConnection) -> None:
        """Upload the media that earlier starts of the run left behind, and remove their folders."""
        files, server = Path(self._run.dir), self._server
        path = RunPath(self._run.entity, self._run.project, self._run.id)
        try:  # a row can arrive without its image
            missing = server.missing_files(path, list(request.unconfirmed_media))
        except protocols.RunUnreadable:
            missing = list(request.unconfirmed_media)[:_MAX_MEDIA_TO_RESEND]
        for name in missing:
            connection.upload_file(name, request.unconfirmed_media[name].read_bytes())
        if request.last_media_folder != files:
            cache.remove_cache_folder(request.last_media_folder)
        if self._run_folder and self._run_folder != files.parent:
            shutil.rmtree(self._run_folder, ignore_errors=True)
        self._run_folder = files.parent
        if not self._is_for_script:  # the script's media objects refer to those files
            self._media_copies = MediaCopies(files, path, server, self._reporter, THIS_MACHINE)


class WandbSync:
    """Uploads the parts of offline runs with `wandb sync`. Any thread may call it.

    A part is the folder that wandb wrote for one start of a run.
    """

    def __init__(self, options: ClientOptions) -> None:
        self.can_resume = compat.WANDB_RELEASE >= (0, 31)
        self._running: set[subprocess.Popen[str]] = set()
        self._environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"} | {
            "WANDB_MODE": "online",
            "WANDB_SILENT": "false",
            "WANDB_BASE_URL": base_url_of(options),
        }

    def has_sent(self, part: Path, run: RunPath) -> bool:
        """Return whether a part has wandb's marker file for a finished upload."""
        return (part / f"run-{run.run_id}.wandb.synced").exists()

    def send(self, part: Path, run: RunPath) -> bool:
        """Upload a part, and return False if it is damaged. Raises UploadStopped on a refusal."""
        files = list(part.glob("*.wandb"))
        if not files:
            return False
        # wandb marks a part as sent even after an error, or after sending it to another run.
        # With a folder of links, each attempt starts clean, and the part may be read-only.
        with tempfile.TemporaryDirectory(prefix="tbshim-sync-") as scratch:
            links = Path(scratch, part.name)
            links.mkdir()
            for path in (*files, part / "files"):
                (links / path.name).symlink_to(path)
            errors = self._run_sync(links, run)
        if refusals := [error for error in errors if not _UNREADABLE.search(error)]:
            raise UploadStopped(
                f"wandb sync has failed on {part}: {refusals[0].rstrip('.')}."
                " Sync again; or to continue without that part, move it away first"
            )
        if not errors and part / f"run-{run.run_id}.wandb" in files:
            with contextlib.suppress(OSError):  # so that the user's own `wandb sync` skips it
                (part / f"run-{run.run_id}.wandb.synced").touch()
        return not errors

    def abort(self) -> None:
        """Kill every `wandb sync` that is running."""
        for process in list(self._running):
            process.kill()

    def _run_sync(self, part: Path, run: RunPath) -> list[str]:
        """Run `wandb sync` on a part, and return its error messages."""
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
            start_new_session=True,  # Ctrl-C must not reach it: half a part cannot be completed
        )
        self._running.add(process)
        output = process.communicate()[0]
        self._running.discard(process)
        crashes = [f"exit code {process.returncode}"] if process.returncode else []
        return _SYNC_ERROR.findall(output) or crashes


class WandbAccess:
    """The `CommandAccess` that uses the wandb SDK.

    The constructor starts wandb-core. It raises MissingInternal, or ValueError if wandb refuses a
    setting. `wait` is called when the rate limit requires a pause.
    """

    def __init__(self, config: WandBConfig, reporter: Reporter, wait: Wait = sleep) -> None:
        self._options = options.options_for(config, reporter) | options.NO_METADATA
        # Otherwise, threads that start runs at the same time would start one wandb-core each.
        wandb.setup(wandb.Settings(silent=True))
        self.project: str | None = self._options.get("project")
        self.entity: str | None = self._options.get("entity")
        self._server = WandbServer(self._options, wait=wait)
        self.server: protocols.Server = self._server

    def is_offline(self) -> bool:
        return mode_of(self._options) == "offline" or self.lacks_key()

    def lacks_key(self) -> bool:
        """Return whether the runs should be online, but there is no API key."""
        return is_offline_without_key(self._options)

    def part_sender(self) -> WandbSync | None:
        """Return the uploader of offline parts, or None in offline mode."""
        return None if self.is_offline() else WandbSync(self._options)

    def client(self, reporter: Reporter) -> WandbClient:
        return WandbClient(self._options, reporter, server=self._server)
