"""The client for one run, through the wandb SDK."""

import contextlib
import shlex
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._upload.client import (
    RunCancelled,
    RunInfo,
    RunRequest,
    Server,
    ServerUnreachable,
    UploadStopped,
)
from tbshim._wandb import compat, sdk
from tbshim._wandb.connection import WandbConnection
from tbshim._wandb.options import ClientOptions, lacks_key, mode_of
from tbshim._wandb.runs import JoinedRun, OwnedRun
from tbshim._wandb.server import WandbServer

# A small part of the half second that it takes to start a run.
_HAND_OVER_POLL_SECONDS = 0.02

# The folders whose rows each Run object has been given, by any client of this process.
_folders_uploaded: weakref.WeakKeyDictionary[wandb.Run, set[Path]] = weakref.WeakKeyDictionary()


class WandbClient:
    """See `Client`. The uploader's thread calls those methods; any thread may call the others.

    It starts a run of its own, unless it is given the program's as `joined`. In a training
    process, `on_start` is told of each run that it starts, in order to share it with the program.
    Commands pass a `server` that several clients share, and a `scratch` folder to use for wandb's
    files while online.
    """

    def __init__(
        self,
        options: ClientOptions,
        reporter: Reporter,
        *,
        joined: wandb.Run | None = None,
        on_start: Callable[[wandb.Run], None] | None = None,
        server: Server | None = None,
        scratch: Path | None = None,
    ) -> None:
        self.options = dict(options)
        self._reporter = reporter
        self._on_start = on_start
        self._shared_server = server
        self._server: Server | None = None  # once it has answered
        self._scratch = scratch
        self._lock = threading.RLock()  # held while the run is started, dropped or handed over
        self._latest: OwnedRun | JoinedRun | None = None
        self._is_open = False  # whether the latest run can be written to
        self._has_connected = False
        self._is_cancelled = False
        self._is_unreachable = False
        self._define_as_globs = False
        if joined:
            self._latest = JoinedRun(joined)
            self._is_open = True
            self._define_as_globs = not joined.disabled and compat.may_have_defined_metrics(joined)

    @property
    def run(self) -> wandb.Run | None:
        """The latest Run object, which may have ended."""
        if self._latest is None:
            return None
        return self._latest.run

    @property
    def url(self) -> str | None:
        if self.run is None or self.run.offline:
            return None
        return self.run.url

    @property
    def is_joined(self) -> bool:
        return isinstance(self._latest, JoinedRun)

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def address(self) -> str:
        return str(self.options.get("base_url") or compat.default_base_url())

    def hand_over(
        self, seconds: float, is_uploader_active: Callable[[], bool], is_ours_to_keep: Flag
    ) -> wandb.Run | None:
        """Wait for a run that works, and make it the program's. Return None if none comes."""
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                latest = self._latest
                is_usable = self._is_open and self._has_connected and is_ours_to_keep.is_set
                if (
                    is_usable
                    and isinstance(latest, OwnedRun)
                    and not latest.has_stopped_uploading()
                ):
                    self._latest = JoinedRun(latest.run)
                    return latest.run
            time.sleep(_HAND_OVER_POLL_SECONDS)
            if self._is_unreachable or not is_uploader_active() or time.monotonic() > deadline:
                return None

    def cancel_if_not_started(self) -> wandb.Run | None:
        """Return the run if one has been started. If not, none will be."""
        with self._lock:
            self._is_cancelled = self._latest is None
            return self.run

    def is_disabled(self) -> bool:
        return mode_of(self.options) == "disabled"

    def mode(self) -> str:
        mode = mode_of(self.options)
        is_keyless = mode != "offline" and not self._is_open and lacks_key(self.options)
        return "offline" if is_keyless else mode

    def server(self) -> Server:
        """A server object is bound to one core process, and the next run's may be a new one."""
        if self._server is None:
            if not (self._is_open or self._is_cancelled):
                with self._noting_outage():
                    sdk.probe(self.options)
            self._server = self._shared_server or WandbServer(self.options)
        return self._server

    def connect(self, request: RunRequest) -> WandbConnection:
        failed_folder = None
        if not self._is_open:
            failed_folder = self._folder_of_failed_run()
            self._start(request)
        run = self._held().run
        info = self._describe(request, run)
        connection = WandbConnection(run, info, self._define_as_globs, self._reporter)
        if not run.offline:
            connection.upload_lost_media(request.unconfirmed_media, self.server())
            if failed_folder and request.log_folder:  # else it holds points that nothing else does
                self._remove_folder_of_restart(failed_folder)
        _folders_uploaded.setdefault(run, set()).add(request.files_folder)
        self._has_connected = True
        return connection

    def lowest_free_step(self) -> int:
        return self._held().lowest_free_step()

    def check(self) -> None:
        self._held().check()

    def flush(self, exit_code: int) -> None:
        with self._lock:
            held = self._held()
            if not isinstance(held, OwnedRun):  # the program has just taken it over
                raise UploadStopped("W&B refuses a row, and the program's run cannot be restarted")
            self._is_open = False
        held.flush(exit_code)

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        with self._lock:
            held = self._held()
            if was_preempted:
                held.run.mark_preempting()
            self._is_open = isinstance(held, JoinedRun)
        held.finish(exit_code)

    def has_ended_whole(self) -> bool:
        return self._held().has_ended_whole()

    def disconnect(self, exit_code: int) -> None:
        self._server = None
        with self._lock:
            if not self._is_open or self._held().survives_fault():
                return
            self._is_open = False
        with contextlib.suppress(Exception):
            sdk.finish(self._held().run, exit_code)

    def _held(self) -> OwnedRun | JoinedRun:
        if self._latest is None:
            raise ConnectionError("the run has not been started")
        return self._latest

    def _folder_of_failed_run(self) -> Path | None:
        if isinstance(self._latest, OwnedRun):
            return Path(self._latest.run.dir).parent
        return None

    def _remove_folder_of_restart(self, folder: Path) -> None:
        """wandb makes a folder at each start. Only the latest is kept."""
        if folder != Path(self._held().run.dir).parent:
            shutil.rmtree(folder, ignore_errors=True)

    def _describe(self, request: RunRequest, run: wandb.Run) -> RunInfo:
        is_continued = request.files_folder in _folders_uploaded.get(run, ())
        if self.is_joined and not is_continued:
            next_step = compat.starting_step(run)  # any later rows are the program's
        else:
            next_step = sdk.next_step(run)
        return RunInfo(
            project=run.project,
            entity=run.entity or None,
            name=run.name,
            url=None if run.offline else run.url,
            next_step=next_step,
            is_resumed=run.resumed,
            is_continued=is_continued,
            is_shared=run.settings.mode == "shared",
            is_offline=run.offline,
            media_folder=None if run.offline else Path(run.dir),
        )

    @contextlib.contextmanager
    def _noting_outage(self) -> Iterator[None]:
        """The program's `wandb.init` waits for our run only while the server answers."""
        try:
            yield
        except ServerUnreachable:
            self._is_unreachable = True
            raise
        self._is_unreachable = False

    def _start(self, request: RunRequest) -> None:
        """With no API key, the run is offline."""
        is_keyless = mode_of(self.options) != "offline" and lacks_key(self.options)
        if is_keyless:
            self.options["mode"] = "offline"
        elif request.is_shared and self.options["mode"] != "offline":
            self.options["mode"] = "shared"
        with self._noting_outage():
            run = self._init(request)
        if is_keyless:
            command = shlex.join(_upload_command(request, run))
            hint = f"Upload: wandb login && {command}"
            self._reporter.once("key", f"no W&B API key, so the run is offline. {hint}")

    def _init(self, request: RunRequest) -> wandb.Run:
        if self.options["mode"] != "offline":
            self.server()  # it raises sooner and more quietly than wandb's own start
        with self._lock:
            if self._is_cancelled:
                raise RunCancelled
            to_share = self._on_start is not None
            run = sdk.start(self._settings_for(request), request.config, to_share)
            if request.name_if_new and not (run.resumed or run.offline):
                run.name = request.name_if_new
            self._latest = OwnedRun(run)
            self._is_open = True
            if self._on_start:
                self._on_start(run)
        return run

    def _settings_for(self, request: RunRequest) -> dict[str, Any]:
        root = request.files_folder
        if self._scratch and self.options["mode"] != "offline":
            root = self._scratch
        root.mkdir(parents=True, exist_ok=True)
        settings: dict[str, Any] = {"root_dir": str(root)} | self.options
        if self.options["mode"] == "offline":
            settings["run_name"] = request.name_if_new
        settings |= {f"run_{name}": value for name, value in request.labels.items()}
        settings |= {"run_id": request.run_id, "project": request.project, "entity": request.entity}
        return settings | (request.branch or {"resume": request.resume})


def _upload_command(request: RunRequest, run: wandb.Run) -> list[str]:
    """Return the command that uploads an offline run."""
    if request.log_folder:
        return ["tbshim", "sync", request.log_folder]
    parts = Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*")
    return ["wandb", "sync", *sorted(map(str, parts))]
