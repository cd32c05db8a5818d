"""Says how the W&B run of a record is to be started."""

import hashlib
from typing import Any

from tbshim._settings.defaults import withheld
from tbshim._upload.protocols import RunRequest, TrainerProcess
from tbshim._upload.read import run_description
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.state.run_lease import RunLease

_MAX_LABEL_CHARACTERS = {"name": 128, "group": 128, "job_type": 64}  # W&B's limits


def request_for(
    lease: RunLease, streams: RunStreams, default_labels: dict[str, Any] | None, is_first: bool
) -> RunRequest:
    """Return the request. `default_labels` are for a new run; None if the server has this one."""
    labels = run_description.labels(streams)
    labels_to_send = within_limits(_labels_to_send(streams, labels, default_labels))
    config = run_description.config(streams)
    name_if_new = None
    if "name" not in labels and run_description.latest_settings(streams).run_id:
        name_if_new = labels_to_send.pop("name", None)  # another folder may have begun the run
    return RunRequest(
        run_id=lease.record.wandb_id,
        project=lease.record.address.project,
        entity=lease.record.address.entity,
        labels=labels_to_send,
        name_if_new=name_if_new,
        config={name: config.values[name] for name in config.values if name in config.overwriting},
        resume=_resume_policy(streams, is_first),
        start_point={},
        is_shared=lease.record.address.is_shared,
        offline_folder=lease.registry.folder.path,
        last_media_folder=lease.record.media_path(lease.registry.folder.path),
        unconfirmed_media=lease.record.unconfirmed_media(lease.registry.folder.path),
        has_unknown_definitions=lease.record.address.url is not None
        and any(stream.spec.settings.is_in_programs_run for stream in streams.all()),
        log_folder=_folder_to_sync(streams),
        trainer=_trainer_to_describe(streams, is_new_run=default_labels is not None),
    )


def _labels_to_send(
    streams: RunStreams, labels: dict[str, Any], default_labels: dict[str, Any] | None
) -> dict[str, Any]:
    record = streams.record
    if record.address.url is None and default_labels is not None:
        if writers_default := run_description.latest_settings(streams).default_name:
            default_labels = {"name": writers_default}
        if record.address.name:
            default_labels = default_labels | {"name": record.address.name}
        return default_labels | labels
    changed = run_description.changed_labels(streams, record.last_start.labels)
    # A sync or an evaluator leaves alone what someone may have changed in W&B since.
    return labels | changed if run_description.works_for_trainer(streams) else changed


def within_limits(labels: dict[str, Any]) -> dict[str, Any]:
    """Of a path that is too long, the end says most. A hash keeps it apart from others."""
    shortened = dict(labels)
    for name, limit in _MAX_LABEL_CHARACTERS.items():
        text = labels.get(name) or ""
        if len(text) > limit:
            start = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8] + "..."
            shortened[name] = start + text[len(start) - limit :]
    return shortened


def is_named_by_user(streams: RunStreams) -> bool:
    """Return whether a live writer has asked for this very run."""
    settings = run_description.latest_settings(streams)
    names_run = settings.run_id is not None or settings.resume == "must"
    return names_run and bool(streams.own()) and not streams.record.copied_from


def _resume_policy(streams: RunStreams, is_first_connection: bool) -> str:
    """The user's `must` or `never` holds for the first start, not for one after a fault."""
    policy = run_description.latest_settings(streams).resume
    if policy in ("must", "never") and is_first_connection and is_named_by_user(streams):
        return str(policy)
    return "allow"


def _folder_to_sync(streams: RunStreams) -> str | None:
    if not any(live.stream.is_private for live in streams.own().values()):
        return str(streams.folder)
    return None


def _trainer_to_describe(streams: RunStreams, is_new_run: bool) -> TrainerProcess | None:
    """Return what the journal says of the trainer's last attempt, unless W&B has that."""
    of_trainer = streams.of_trainer()
    attempts = [s.spec.settings for s in streams.journals().values() if s in of_trainer]
    if streams.own() or not attempts:
        return None
    last = attempts[-1]
    was_never_online = last.mode in ("disabled", "offline") and not last.is_in_programs_run
    if not (is_new_run or was_never_online):
        return None
    hidden = {*last.withheld, *withheld({})}
    trainer = TrainerProcess(
        command=[] if "command" in hidden else last.command,
        host=None if "host" in hidden else last.host,
        git_commit=None if "git_commit" in hidden else last.git_commit,
    )
    return trainer if any(trainer) else None
