"""Starts or resumes the W&B run of a record, and notes in the record what was started."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._upload import run_description
from tbshim._upload.client import Client, Connection, RunDeleted, RunInfo, RunRequest
from tbshim._upload.run_description import Branch
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import Confirmed, new_run_id
from tbshim._upload.run_streams import RunStreams

_MAX_LABEL_CHARACTERS = {"name": 128, "group": 128, "job_type": 64}  # W&B's limits


def connect(
    client: Client,
    lease: RunLease,
    streams: RunStreams,
    default_labels: dict[str, Any],
    is_first_connection: bool,
    reporter: Reporter,
) -> Connection:
    """Connect to the run. If it was deleted, and the user did not name it, start a new one.

    `default_labels` are for a new run whose streams do not name it. Raises what the client raises.
    """
    branch = run_description.new_branch(streams)
    labels = run_description.labels(streams)
    labels_to_send = _within_limits(_labels_to_send(streams, labels, default_labels))
    name_if_new = None
    if "name" not in labels and "run_id" in run_description.latest_settings(streams):
        name_if_new = labels_to_send.pop("name", None)  # another folder may have begun the run
    request = RunRequest(
        run_id=lease.record.wandb_id,
        project=lease.record.address.project,
        entity=lease.record.address.entity,
        labels=labels_to_send,
        name_if_new=name_if_new,
        config=run_description.config(streams).values,
        resume=_resume_policy(streams, is_first_connection),
        branch=_settings_of(branch),
        is_shared=lease.record.address.is_shared,
        files_folder=lease.registry.folder.path,
        offline_file=_offline_file(lease),
        unconfirmed_media=lease.record.unconfirmed_media(lease.registry.folder.path),
        log_folder=_folder_to_sync(streams),
    )
    try:
        connection = client.connect(request)
    except RunDeleted as error:
        if _is_named_by_user(streams):
            raise
        new_id = new_run_id()
        request = dataclasses.replace(request, run_id=new_id, unconfirmed_media={})
        connection = client.connect(request)
        reporter.say(f"{error}; {new_id} takes the place of {lease.record.id}")
        _replace_deleted_run(lease, streams, new_id)
    if branch:  # W&B has cut the run there, and what the earlier writers logged is to stay cut
        reporter.debug(f"run {lease.record.id} was rewound or forked: {branch.settings}")
        lease.record.streams.retire_all_but(branch.kept_streams)
        lease.record.streams.branches_made.append(branch.name)
    _note_started(lease, connection.info, labels)
    return connection


def _labels_to_send(
    streams: RunStreams, labels: dict[str, Any], default_labels: dict[str, Any]
) -> dict[str, Any]:
    record = streams.record
    if record.address.url is None:  # the server has yet to hear of the run
        if writers_default := run_description.latest_settings(streams).get("default_name"):
            default_labels = {"name": writers_default}
        if record.address.name:
            default_labels = default_labels | {"name": record.address.name}
        return default_labels | labels
    if streams.caches() and not run_description.is_only_a_guest(streams):
        return dict(labels)
    # A sync or a guest leaves alone what someone may have changed in W&B since.
    return {k: v for k, v in labels.items() if record.upload.labels.get(k) != v}


def _within_limits(labels: dict[str, Any]) -> dict[str, Any]:
    """Of a path that is too long, the end says most. A hash keeps it apart from others."""
    shortened = dict(labels)
    for name, limit in _MAX_LABEL_CHARACTERS.items():
        text = labels.get(name) or ""
        if len(text) > limit:
            start = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8] + "..."
            shortened[name] = start + text[len(start) - limit :]
    return shortened


def _is_named_by_user(streams: RunStreams) -> bool:
    """Return whether a live writer has asked for this very run."""
    settings = run_description.latest_settings(streams)
    names_run = "run_id" in settings or settings.get("resume") == "must"
    return names_run and bool(streams.caches()) and not streams.record.copied_from


def _resume_policy(streams: RunStreams, is_first_connection: bool) -> str:
    """The user's `must` or `never` holds for the first start, not for one after a fault."""
    policy = run_description.latest_settings(streams).get("resume")
    if policy in ("must", "never") and is_first_connection and _is_named_by_user(streams):
        return str(policy)
    return "allow"


def _settings_of(branch: Branch | None) -> dict[str, str]:
    if branch is None:
        return {}
    return branch.settings


def _offline_file(lease: RunLease) -> Path | None:
    if file := lease.record.upload.offline_file:
        return Path(os.path.normpath(lease.registry.folder.path / file))
    return None


def _folder_to_sync(streams: RunStreams) -> str | None:
    if all(cache.has_files for cache in streams.caches().values()):
        return str(streams.folder)
    return None


def _replace_deleted_run(lease: RunLease, streams: RunStreams, new_id: str) -> None:
    """A live writer starts afresh. A sync, whose job it is to send the folder, sends it all."""
    record = lease.record
    if live := [name for name, stream in streams.journals().items() if stream.cache]:
        record.streams.retire_all_but(live)
    record.address.part_of = None
    record.upload.steps_in_run = 0
    record.upload.confirmed = Confirmed()
    record.upload.alerted = {}
    lease.change_id(new_id)


def _note_started(lease: RunLease, info: RunInfo, labels: dict[str, Any]) -> None:
    address = lease.record.address
    upload = lease.record.upload
    address.project = info.project
    address.entity = info.entity
    address.name = info.name
    address.is_shared = info.is_shared
    upload.fingerprint = None
    if info.offline_file:
        upload.offline_file = os.path.relpath(info.offline_file, lease.registry.folder.path)
        upload.was_offline = True
    else:
        address.url = info.url
        upload.offline_file = None
        upload.labels = labels
    if info.media_folder:
        upload.media_folder = os.path.relpath(info.media_folder, lease.registry.folder.path)
