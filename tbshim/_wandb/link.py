"""The follower's link to one run, through the wandb SDK."""

import contextlib
import math
import os
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb

from tbshim._base import stores
from tbshim._base.config import LABELS
from tbshim._base.guard import Reporter
from tbshim._base.pace import paced
from tbshim._base.records import Media
from tbshim._base.worker import Flag
from tbshim._replica.identity import Identity, new_run_id
from tbshim._replica.link import Cancelled, GaveUp, Unreachable, Unreadable
from tbshim._replica.registry import Claim
from tbshim._replica.routes import STEP_AXIS
from tbshim._replica.rows import Row
from tbshim._wandb import offline, sdk
from tbshim._wandb.axes import Axes
from tbshim._wandb.batches import batched
from tbshim._wandb.media import built
from tbshim._wandb.server import Server

_MEDIA_IN_DOUBT = 500
_ROWS_AT_ONCE = 100


class WandbLink:
    """See `Link`. With `joined`, it feeds that run of the program's, and never ends it."""

    claim: Claim
    _uploads: sdk.UploadWatch

    def __init__(
        self,
        options: dict[str, Any],
        reporter: Reporter,
        joined: wandb.Run | None = None,
        server: Server | None = None,
        scratch: Path | None = None,  # for wandb's files while online, in place of the log folder
    ) -> None:
        self._shared_server, self._scratch = server, scratch
        self.run, self.last_run, self.is_joined = joined, joined, joined is not None
        self.on_start: Callable[[wandb.Run], None] = lambda run: None
        self._options, self._reporter = dict(options), reporter
        self._has_connected = self._is_cancelled = False
        self._changing = threading.RLock()  # the run is being started, dropped or handed over
        self._failed = Flag()
        # What the program has defined so far cannot be read, but it wins over any glob.
        self._as_globs = bool(
            joined and not joined.disabled and joined._telemetry_obj.feature.metric
        )

    @property
    def url(self) -> str | None:
        return self.last_run.url if self.last_run and not self.last_run.offline else None

    def is_disabled(self) -> bool:
        return sdk.mode_of(self._options) == "disabled"

    def target(self) -> dict[str, Any]:
        """Which run this is, as far as that is known."""
        target = {"base_url": wandb.setup().settings.base_url} | self._options
        if run := hasattr(self, "claim") and self.claim.identity:
            target |= {"run_id": run.wandb_id, "project": run.project, "entity": run.entity}
        return target

    def is_as_it_was_left(self, run: Identity) -> bool:
        """Whether the run still has the rows that it had when it was last finished."""
        if sdk.mode_of(self._options) == "offline" or sdk.lacks_key(self._options):
            return True
        with contextlib.suppress(Unreadable):
            step = None if run.has_unseen_part else self._server().next_step(run)
            return step is not None and step >= run.on_server
        return False

    def give_up_ownership(self, seconds: float) -> wandb.Run | None:
        """Wait for a run that works, and never end it. None if there is none."""
        deadline = time.monotonic() + seconds
        while True:
            with self._changing:
                if self.run and self._has_connected and not self._uploads.failure():
                    self.is_joined = True
                    return self.run
            if self._failed.wait(0.02) or self.is_disabled() or time.monotonic() > deadline:
                return None

    def cancel(self) -> wandb.Run | None:
        """Start no run from now on. Returns the one that has been started."""
        with self._changing:
            self._is_cancelled = self.last_run is None
            return self.last_run

    def connect(self, settings: Mapping[str, Any], config: Mapping[str, Any]) -> int:
        labels = {name: settings[name] for name in LABELS if name in settings}
        claim, identity = self.claim, self.claim.identity
        name, branch, heirs = settings.get("branch", ("", {}, []))
        run = self._run = self.run or self._start(settings, labels, branch, config)
        if branch:  # W&B has cut the run there, and what the earlier writers logged is to stay cut
            claim.retire_all_but(heirs, branched=[*identity.branched, name])
        is_first_sight = self.is_joined and not self._has_connected  # the program may have logged
        next_step = sdk.starting_step(run) if is_first_sight else sdk.next_step(run)
        self._is_shared = run.settings.mode == "shared"
        # A shared run has no step to ask for. Of one last fed online, only W&B knows better.
        if self._is_shared or (run.offline and identity.offline_file is None):
            next_step = max(next_step, identity.safe_step, claim.ledger.read(math.inf).next_step)
        elif run.offline and identity.offline_file:
            path = Path(os.path.normpath(claim.folder / identity.offline_file))
            next_step = max(next_step, identity.safe_step, offline.next_step(path))
        changes: dict[str, Any]
        changes = {"project": run.project, "entity": run.entity or None, "name": run.name}
        if run.offline:
            file = os.path.relpath(run.settings.sync_file, claim.folder)
            changes |= {"offline_file": file, "was_offline": True}
        else:
            self._upload_lost_media(run)
            files = os.path.relpath(run.dir, claim.folder)
            changes |= {"offline_file": None, "unconfirmed_files": files}
            changes |= {"url": run.url, "labels": labels}
        claim.update(**changes, safe_step=next_step, is_shared=self._is_shared, fingerprint=None)
        self._axes = Axes(run, self._as_globs, self._reporter)
        self._uploads = sdk.UploadWatch(run)
        self._has_connected = True
        return next_step

    def next_step(self) -> int:
        return sdk.next_step(self._run) if self.is_joined else 0  # a child process may log too

    def rows(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        if self._is_shared:
            raise Unreadable("a shared run has no steps to read it by")
        if self._run.offline:
            return offline.rows(Path(self._run.settings.sync_file), start, stop)
        return self._server().rows(self.claim.identity, start, stop)

    def define(self, axes: Mapping[str, str], programs: Mapping[str, Any]) -> None:
        with self._costing_itself("a definition"):
            self._axes.repeat_programs(programs)
            self._axes.define(axes)

    def log(self, rows: list[Row], refuse: Callable[[Row, str, Exception], None]) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            with batched(self._run):
                logged = [(r, self._log(r)) for r in paced(rows[start : start + _ROWS_AT_ONCE])]
            for row, failures in logged:  # only now: if the run is at fault, the batch has raised
                for name, error in failures.items():
                    refuse(row, name, error)

    def _log(self, row: Row) -> dict[str, Exception]:
        position, failures = {STEP_AXIS: row.step, "_timestamp": row.walltime}, {}
        step = None if self._is_shared else row.number
        try:
            values = row.values
            if Media in map(type, values.values()):
                values = {name: built(value) for name, value in values.items()}
            self._run.log(values | position, step=step, commit=True)
        except Exception:
            # One bad value fails a whole row.
            for name, value in row.values.items():
                try:
                    self._run.log({name: built(value)}, step=step, commit=False)
                except Exception as error:
                    failures[name] = error
            self._run.log(position, step=step, commit=True)
        return failures

    def update(self, part: str, values: Mapping[str, Any], overwrite: bool) -> None:
        with self._costing_itself(f"a change of the {part}"):
            if part == "config":
                held = dict(self._run.config)
                new = {
                    k: v for k, v in values.items() if k not in held or (overwrite and held[k] != v)
                }
                if new:
                    self._run.config.update(new, allow_val_change=True)
            elif values:
                kept = () if overwrite else self._run.summary.keys()
                self._run.summary.update({k: v for k, v in values.items() if k not in kept})

    def alert(self, title: str, text: str, level: str) -> None:
        self._run.alert(title, text, level)

    def check(self) -> None:
        if not sdk.is_alive(self._run):
            raise ConnectionError("wandb's core process is gone")
        if not self.is_joined and (failure := self._uploads.failure()):
            raise ConnectionError(failure)

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        if was_preempted:
            self._run.mark_preempting()
        if not self.is_joined:
            self.run = None
            sdk.finish(self._run, exit_code)
        if failure := self._uploads.failure():
            # Starting the program's run again would break the program's calls on it.
            raise GaveUp(failure) if self.is_joined else ConnectionError(failure)
        if not self.is_joined:
            self._run._is_finished = True

    def has_ended_whole(self) -> bool:
        return self._run._is_finished and not (
            self._uploads.failure() or self._run._finish_timed_out
        )

    def drop(self, exit_code: int) -> None:
        with self._changing:
            if (run := self.run) is None or (self.is_joined and sdk.is_alive(run)):
                return
            self.run = None
        with contextlib.suppress(Exception):
            sdk.finish(run, exit_code)

    def _server(self) -> Server:
        return self._shared_server or Server(self._options)  # anew: the core may be another

    def _upload_lost_media(self, run: wandb.Run) -> None:
        """A row can arrive before its image, and a kill come in between."""
        media = self.claim.identity.unconfirmed_media(self.claim.folder)
        lacking = list(media)[:_MEDIA_IN_DOUBT]
        with contextlib.suppress(Unreadable):
            lacking = self._server().lacking_files(self.claim.identity, list(media))
        for name in lacking:
            (path := Path(run.dir, name)).parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                shutil.copyfile(media[name], path)
            run._publish_file(name)

    @contextlib.contextmanager
    def _costing_itself(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not sdk.is_alive(self._run):
                raise
            self._reporter.failure(f"{what} is left out of W&B", error)

    def _start(
        self, settings: Mapping[str, Any], labels: Any, branch: dict[str, Any], config: Any
    ) -> wandb.Run:
        claim, identity, options = self.claim, self.claim.identity, self._options
        is_keyless = sdk.mode_of(options) != "offline" and sdk.lacks_key(options)
        if is_keyless:
            options["mode"] = "offline"
        elif options["mode"] != "offline":
            options["mode"] = "shared" if identity.is_shared else options["mode"]
        if not identity.url:
            name, group = identity.name or settings["default_name"], settings.get("default_group")
            labels = {"name": name, "group": group} | labels
        elif not settings["live"]:  # someone may have changed them in W&B since
            labels = {k: v for k, v in labels.items() if identity.labels.get(k) != v}
        given = {f"run_{name}": value for name, value in labels.items()}
        given |= {"project": identity.project, "entity": identity.entity, "resume": "allow"}
        is_named = settings["live"] and ("run_id" in settings or settings.get("resume") == "must")
        is_named = is_named and not identity.copied_from
        if is_named and settings.get("resume") in ("must", "never") and not self._has_connected:
            given["resume"] = settings["resume"]
        root = self._scratch if self._scratch and options["mode"] != "offline" else claim.folder
        root.mkdir(parents=True, exist_ok=True)
        given = {"root_dir": str(root)} | options | given
        given |= {"resume": None} | branch if branch else {}
        try:
            if self._is_cancelled:
                raise Cancelled
            if options["mode"] != "offline":
                sdk.probe(options)
            run = self._init(given | {"run_id": identity.wandb_id}, config)
        except sdk.Gone as gone:
            if is_named:
                self._failed.set()
                raise
            run = self._init(given | {"run_id": new_run_id()}, config)
            self._reporter.say(f"{gone}; {run.id} takes the place of {identity.id}")
            heirs = settings["live"] or identity.owners
            claim.retire_all_but(heirs, id=run.id, safe_step=0, unconfirmed_files=None, alerted={})
        except (GaveUp, Unreachable):
            self._failed.set()
            raise
        self._failed = Flag()
        if is_keyless:
            upload = ["tbshim", "sync", stores.shown(claim.log_dir)]
            if not settings["has_files"]:
                parts = Path(run.dir).parents[1].glob(f"offline-run-*-{run.id}*")
                upload = ["wandb", "sync", *sorted(map(str, parts))]
            hint = f"Upload: wandb login && {shlex.join(upload)}"
            self._reporter.once("key", f"no W&B API key, so the run is offline. {hint}")
        return run

    def _init(self, options: dict[str, Any], config: Any) -> wandb.Run:
        with self._changing:
            if self._is_cancelled:
                raise Cancelled
            run = sdk.start(options, config)
            self._uploads, self.is_joined = sdk.UploadWatch(run), False
            self.run = self.last_run = run
            self.on_start(run)
        return run
