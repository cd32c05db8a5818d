"""Finds and wraps the parts of wandb that are not public.

Each part is listed in `Internal`, is reached only through `find` or `find_or`, and has a test in
tests/sharing/test_compat.py. If a new release of wandb lacks a part, the caller uses a public
substitute or does without. If it cannot, MissingInternal is raised, and only event files are
written.
"""

import contextlib
import copy
import enum
import functools
import json
import operator
import os
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.version import VERSION
from tbshim._runs.protocols import TrainerProcess, WandbUnusable
from tbshim._settings.defaults import user_settings_file


class Internal(enum.Enum):
    """A private part of wandb: `module:name`, or the path of an attribute of some object.

    A part that has no substitute also says what needs it: any upload, or sharing a run.
    """

    def __init__(self, path: str, needed_for: str | None = None) -> None:
        self.path = path
        self.needed_for = needed_for

    INIT = "wandb.sdk:init"
    SESSION = "wandb.sdk.wandb_setup:singleton"
    SET_GLOBAL_RUN = "wandb.sdk.wandb_init:_set_global_run", "sharing"
    UNSET_GLOBAL_RUN = "wandb.sdk.lib.module:unset_globals", "sharing"
    PARSE_CONFIG = "wandb.sdk.wandb_helper:parse_config"
    CONFIG_CLASS = "wandb:Config"
    SESSION_CREDENTIALS = "wandb.sdk.lib.wbauth:session_credentials", "upload"
    NETRC_CREDENTIALS = "wandb.sdk.lib.wbauth:read_netrc_auth", "upload"
    SETTINGS_FROM_FILES = "wandb:Settings.update_from_system_settings"
    SETTINGS_FROM_VARIABLES = "wandb:Settings.update_from_env_vars", "upload"
    SETTINGS_FROM_DICT = "wandb:Settings.update_from_dict", "upload"
    MEDIA = "wandb.sdk.data_types.base_types.media:Media"
    VALUES_TO_JSON = "wandb.sdk.data_types.utils:history_dict_to_json", "sharing"
    ENCODE_JSON = "wandb.util:json_dumps_safer_history", "sharing"
    SUMMARY_WRITER = "wandb:Run._summary_update_callback", "sharing"
    REQUEST = "wandb.proto.wandb_server_pb2:ServerRequest"
    ENVIRONMENT_RECORD = "wandb.proto.wandb_internal_pb2:EnvironmentRecord"
    TENSORBOARD_CALLBACK = "wandb:Run._tensorboard_callback"
    # Of the session, which `wandb.setup` returns:
    REMOVE_ACTIVE_RUN = "remove_active_run"
    LAST_ACTIVE_RUN = "most_recent_active_run"
    ENVIRONMENT_CHANGED = "did_environment_change"
    LOADED_SETTINGS = "settings_if_loaded"
    LOADED_VARIABLES = "_settings_environ"
    ACCOUNT_SETTINGS = "_load_user_settings"
    SERVICE = "assert_service"
    # Of a Run:
    LOG = "_log", "sharing"
    LOCAL_STEP = "_local_step", "sharing"  # the step that this process's `log` calls have reached
    CHARTS_TO_TABLES = "_serialize_custom_charts", "sharing"
    SEND_TELEMETRY = "_telemetry_flush"
    FINISH = "_finish", "sharing"
    DEFINE_METRIC = "_define_metric", "sharing"
    CONFIG_CALLBACK = "config._callback", "sharing"
    CONFIG_CHECK = "config._sanitize"
    CONFIG_ITEMS = "config._items"
    SUMMARY_CALLBACK = "summary._update_callback", "sharing"
    SUMMARY_READER = "summary._get_current_summary_callback", "sharing"
    SESSION_OF_RUN = "_wl"
    INTERFACE = "_interface", "upload"
    SETTINGS = "_settings", "upload"
    IS_FINISHED = "_is_finished", "upload"
    FINISH_TIMED_OUT = "_finish_timed_out"
    IS_ATTACHED = "_is_attached"  # another process has started the run
    HAS_DEFINED_METRICS = "_telemetry_obj.feature.metric"
    PUBLISH_FILE = "_publish_file"
    PUBLISH_ENVIRONMENT = "_interface.publish_environment"
    # Of a run's interface, which is its connection to wandb-core:
    PUBLISH = "_publish"
    ASSIGN = "_assign"
    EVENT_LOOP = "_asyncer.run"
    SOCKET = "_client._writer"
    # Of an Api:
    ACCESS_TOKEN = "_service_api.access_token"
    ACCESS_TOKEN_IN_0_27 = "_auth.fetch_access_token"


WANDB_RELEASE = tuple(map(int, re.findall(r"\d+", wandb.__version__)[:2]))
# A file name may have 255 bytes, and wandb adds a step, a hash and an extension to the key.
_MAX_KEY_BYTES = 128
_FATAL_UPLOAD = re.compile(r"filestream: fatal error: (?P<reason>[^\n]{0,400})")
_HTTP_STATUS = re.compile(r'"status":(\d+)')


class MissingInternal(WandbUnusable):
    """This release of wandb lacks a part that tbshim needs."""


def find(part: Internal, owner: object = None) -> Any:
    """Return a part of a module, or of `owner`. Raises MissingInternal."""
    path = part.path
    try:
        return pkgutil.resolve_name(path) if ":" in path else operator.attrgetter(path)(owner)
    except (ImportError, AttributeError, KeyError):  # a summary treats any name as a key
        raise MissingInternal(
            f"wandb {wandb.__version__} has no {path.replace(':', '.')}, which tbshim {VERSION}"
            " uses; upgrade tbshim, or install an earlier wandb"
        ) from None


def find_or(default: Any, part: Internal, owner: object = None) -> Any:
    """Return a part as `find` does, or `default` if wandb lacks it."""
    try:
        return find(part, owner)
    except MissingInternal:
        return default


def hook_point(run: wandb.Run, part: Internal) -> tuple[object, str]:
    """Return the object and the attribute name at which to patch a part of a run."""
    find(part, run)
    owner_name, _, name = part.path.rpartition(".")
    return getattr(run, owner_name) if owner_name else run, name


def check_parts(to_share: bool, run: wandb.Run | None = None) -> None:
    """Raise MissingInternal if wandb's modules, or a started run, lack a part that is needed."""
    if run and run.disabled:  # nothing is uploaded to it, and only these parts are hooked
        find(Internal.CONFIG_CALLBACK, run)
        find(Internal.FINISH, run)
        return
    if run:
        find(Internal.REMOVE_ACTIVE_RUN, current_session())
    uses = ("upload", "sharing") if to_share else ("upload",)
    for part in Internal:
        if part.needed_for in uses and (run or ":" in part.path):
            find(part, run)


def current_session() -> Any:
    """Return what `wandb.setup` does, but without starting wandb-core."""
    return find_or(wandb.setup, Internal.SESSION)()


def session_of(run: wandb.Run) -> Any:
    """Return the session in which a run was started."""
    return find_or(current_session(), Internal.SESSION_OF_RUN, run)


def default_mode() -> str:
    """Return the mode in wandb's own settings."""
    return str(current_session().settings.mode)


def settings_in_files() -> dict[str, Any]:
    """Return the values in wandb's two settings files."""
    settings = wandb.Settings(silent=True)
    settings.root_dir = os.environ.get("WANDB_DIR") or settings.root_dir
    settings.settings_system = str(user_settings_file())
    if read_files := find_or(None, Internal.SETTINGS_FROM_FILES):
        read_files(settings)
    names = settings.model_fields_set - {"silent", "root_dir", "settings_system"}
    return {name: getattr(settings, name) for name in names}


def apply_variables(settings: wandb.Settings, variables: Mapping[str, str] = os.environ) -> None:
    """Update settings from the WANDB_* variables."""
    find(Internal.SETTINGS_FROM_VARIABLES)(settings, dict(variables))


def reread_variables() -> None:
    """Make the next `wandb.init` see variables that were set after our own run started wandb."""
    session = wandb.setup()
    if find_or(lambda: True, Internal.ENVIRONMENT_CHANGED, session)():
        apply_variables(session.settings)


def session_options() -> dict[str, Any]:
    """Return what the script has passed to `wandb.setup` or `wandb.login`, as plain data."""
    session = current_session()
    settings = find_or(None, Internal.LOADED_SETTINGS, session)
    if settings is None:
        return {}
    options = {name: getattr(settings, name) for name in settings.model_fields_set}
    # Values from variables are left out and read again later, since the script may change them.
    from_variables = wandb.Settings()
    apply_variables(from_variables, find_or(None, Internal.LOADED_VARIABLES, session) or {})
    for name in from_variables.model_fields_set & options.keys():
        if options[name] == getattr(from_variables, name):
            del options[name]
    if key := next(filter(None, keys_in_use()), None):
        options["api_key"] = key
    return plain_settings(options)


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that can be pickled for another process."""
    return {n: v for n, v in settings.items() if isinstance(v, int | float | Sequence | dict)}


def keys_in_use() -> list[str | None]:
    """Return the API keys that the script may have passed to `wandb.login` or `wandb.setup`."""
    # Loading wandb's settings now would keep it from seeing variables that are set later.
    settings = find_or(None, Internal.LOADED_SETTINGS, current_session())
    if settings is None:
        return []
    credentials = find(Internal.SESSION_CREDENTIALS)(host=settings.base_url)
    return [settings.api_key, getattr(credentials, "api_key", None)]


def stored_key(host: str) -> str | None:
    """Return the key that the environment or `wandb login` has for a server, if there is one."""
    for source in (Internal.SESSION_CREDENTIALS, Internal.NETRC_CREDENTIALS):
        credentials = find(source)(host=host)
        if key := getattr(credentials, "api_key", credentials):
            return key if isinstance(key, str) else None
        if key := os.environ.get("WANDB_API_KEY"):
            return key
    return None


def access_token(base_url: str) -> str:
    """Return the token that W&B has issued for the identity token. wandb stores and renews it."""
    api = wandb.Api({"base_url": base_url})
    fetch = find_or(None, Internal.ACCESS_TOKEN, api) or find(Internal.ACCESS_TOKEN_IN_0_27, api)
    return str(fetch())


def hide_from_script(run: wandb.Run) -> None:
    """Keep the script's own `wandb.init` from returning or finishing this run."""
    find(Internal.REMOVE_ACTIVE_RUN, current_session())(run)


def set_global_run(run: wandb.Run | None) -> None:
    """Point `wandb.run`, `wandb.log` and the like to a run, or to none."""
    if run is None:
        find(Internal.UNSET_GLOBAL_RUN)()
    else:
        find(Internal.SET_GLOBAL_RUN)(run)


def attach(run: wandb.Run, settings: dict[str, Any]) -> None:
    """Attach an unpickled Run, with its original's settings and none of wandb's side effects.

    Those are: it becomes `wandb.run`, a resumed run's summary goes back to what it was at the
    start, and the file of `resume="auto"` is removed.
    """
    write_summary = find(Internal.SUMMARY_WRITER)
    is_attached = False
    vars(run)[write_summary.__name__] = lambda change: is_attached and write_summary(run, change)
    session = current_session()
    global_run, resume = wandb.run, session.settings.resume
    vars(session.settings)["resume"] = "allow"
    try:
        run.id  # noqa: B018  its first use attaches it
    finally:
        vars(session.settings)["resume"] = resume
    is_attached = True
    vars(find(Internal.SETTINGS, run)).update(settings)
    hide_from_script(run)
    set_global_run(global_run)


def detach(run: wandb.Run) -> None:
    """Make a Run ignore later calls. The script may hold it, and a finished Run would raise."""
    setattr(run, Internal.INTERFACE.path, None)


def is_detached(run: wandb.Run) -> bool:
    return find(Internal.INTERFACE, run) is None


def detach_for_finish(run: wandb.Run) -> wandb.Run:
    """Detach a run, and return a copy of it, without our hooks, on which to call `finish`."""
    duplicate = object.__new__(type(run))
    methods = {name for name, value in vars(wandb.Run).items() if callable(value)}
    vars(duplicate).update({k: v for k, v in vars(run).items() if k not in methods})
    detach(run)
    return duplicate


def has_begun_to_finish(run: wandb.Run) -> bool:
    return bool(find(Internal.IS_FINISHED, run))


def has_finished_in_time(run: wandb.Run) -> bool:
    """Return whether a run has been finished without a timeout; False if wandb does not say."""
    return has_begun_to_finish(run) and not find_or(True, Internal.FINISH_TIMED_OUT, run)


def set_labels(run: wandb.Run, labels: Mapping[str, Any]) -> None:
    """Change a run's name, group, tags, notes or job type. Only three have a public setter."""
    settings = find(Internal.SETTINGS, run)
    for name, value in labels.items():
        setattr(settings, f"run_{name}", tuple(value) if name == "tags" else value)
    run.name = run.name or ""  # this setter sends all five labels, changed or not


def describe_process(run: wandb.Run, trainer: TrainerProcess) -> None:
    """Give a run the trainer's metadata. wandb would take `sys.argv` of this process."""
    program, *arguments = trainer.command
    with contextlib.suppress(MissingInternal):
        record = find(Internal.ENVIRONMENT_RECORD)(
            program=program,
            args=arguments,
            host=trainer.host,
            git=trainer.git_commit and {"commit": trainer.git_commit},
            writer_id="tbshim",
        )
        find(Internal.PUBLISH_ENVIRONMENT, run)(record)


def config_values(config: Any, include: Any, exclude: Any) -> dict[str, Any]:
    """Return the values that `wandb.init` would take from its `config` argument."""
    if parse_config := find_or(None, Internal.PARSE_CONFIG):
        return dict(parse_config(config, include=include, exclude=exclude))
    values = dict(getattr(config, "__dict__", config))
    names = set(include or values).difference(exclude or ())
    return {name: value for name, value in values.items() if name in names}


def allow_config_changes(run: wandb.Run) -> None:
    """Let the script change config values. A resumed run has old ones, and wandb would raise."""
    if check := find_or(None, Internal.CONFIG_CHECK, run):
        _, name = hook_point(run, Internal.CONFIG_CHECK)
        vars(run.config)[name] = lambda key, value, allow_val_change=None: check(key, value, True)


def set_config_locally(run: wandb.Run, values: Mapping[str, Any]) -> None:
    """Let the script read these values in `run.config`, without sending them to W&B."""
    items = find_or(None, Internal.CONFIG_ITEMS, run)
    if items is None:  # then they are sent, because what the script reads matters more
        run.config.update(dict(values), allow_val_change=True)
    else:
        items.update(values)


def upload_file(run: wandb.Run, name: str) -> None:
    """Upload a file in a run's folder, the way wandb uploads media."""
    if publish_file := find_or(None, Internal.PUBLISH_FILE, run):
        publish_file(name)
    else:
        run.save(os.path.join(run.dir, name), base_path=run.dir, policy="now")


def as_json(run: wandb.Run | None, key: str, value: Any, step: int) -> dict[str, Any]:
    """Return a logged value as plain data, as wandb would send it. A chart changes its key.

    The files of media go to the run. Raises whatever wandb raises for the value.
    """
    values = {key: with_short_file_names(value, key)}
    if run:
        values = find(Internal.CHARTS_TO_TABLES, run)(values)
    values = find(Internal.VALUES_TO_JSON)(run, values, step=step, ignore_copy_err=True)
    return dict(json.loads(find(Internal.ENCODE_JSON)(values)))


def with_short_file_names(value: Any, key: str) -> Any:
    """Return the value. If it is media under a long key, patch it to use shorter file names.

    wandb names a file after its key and a hash, and fails if the file system refuses that name.
    """
    short_key = key.encode(errors="replace")[:_MAX_KEY_BYTES].decode(errors="ignore")
    if short_key == key:
        return value

    def bind(original: Callable[..., None], run: Any, key: str, *args: Any, **kwargs: Any) -> None:
        original(run, short_key, *args, **kwargs)

    # A chart has its file in its table.
    for item in value if isinstance(value, list) else [getattr(value, "table", value)]:
        if isinstance(item, find_or((), Internal.MEDIA)):
            item.bind_to_run = functools.partial(bind, item.bind_to_run)
    return value


class _WriteBuffer(list[bytes]):
    """Collects writes in place of the socket, since each real write releases the GIL."""

    write = list.append

    async def drain(self) -> None:
        """Return at once, since there is always room."""


@contextlib.contextmanager
def rows_sent_together(run: wandb.Run) -> Iterator[None]:
    """Buffer this thread's rows until the block ends, or until the thread sends anything else.

    `run.log` waits for wandb's own thread after every row, which is a third of its cost. If a part
    is missing, the rows are sent one by one.
    """
    try:
        interface = find(Internal.INTERFACE, run)
        make_request = find(Internal.REQUEST)
        publish = find(Internal.PUBLISH, interface)
        assign_to_run = find(Internal.ASSIGN, interface)
        run_in_event_loop = find(Internal.EVENT_LOOP, interface)
        socket = find(Internal.SOCKET, interface)
    except MissingInternal:
        yield
        return
    thread = threading.get_ident()
    requests: list[Any] = []

    async def write_requests() -> None:
        buffered_client = copy.copy(interface._client)
        buffered_client._writer = _WriteBuffer()
        for request in requests[:-1]:
            await buffered_client.publish(request)
        socket.write(b"".join(buffered_client._writer))
        await interface._client.publish(requests[-1])  # waits for room; raises if wandb-core died

    def flush() -> None:
        if requests:
            run_in_event_loop(write_requests)
            requests.clear()

    def buffer_or_publish(record: Any, **options: Any) -> None:
        if threading.get_ident() == thread:
            if record.request.HasField("partial_history"):
                assign_to_run(record)
                requests.append(make_request(record_publish=record))
                return
            flush()
        publish(record, **options)

    interface._publish = buffer_or_publish
    try:
        yield
        flush()
    finally:
        del interface._publish


class DebugLog:
    """Reads wandb-core's log of one run, the only place that says why uploads fail.

    The public `stop_on_fatal_error` cannot replace it. That is polled every 15 s, and not at all
    in a sweep agent or at the finish. It gives no reason, and looks just like the Stop button.
    """

    def __init__(self, path: str | Path) -> None:
        self.last_http_status = 0  # of a failed request; wandb's exceptions leave it out
        self._path = Path(path)
        self._bytes_read = 0
        self._fatal_error: str | None = None

    def fatal_upload_error(self) -> str | None:
        """Return why wandb has stopped uploading for good, as it does after one 401; else None."""
        self.pop_error()
        return self._fatal_error

    def pop_error(self) -> str | None:
        """Read the new lines, and return the latest server error in them, retried or not."""
        error = None
        with contextlib.suppress(OSError), self._path.open("rb") as log:
            log.seek(self._bytes_read)
            for line in log:
                if line.endswith(b"\n"):
                    self._bytes_read += len(line)
                    error = self._parse(line.decode(errors="ignore")) or error
        return error

    def _parse(self, line: str) -> str | None:
        """Store a line's status or fatal error, and return its error message if it has one."""
        if status := _HTTP_STATUS.search(line):
            self.last_http_status = int(status[1])
        if fatal := _FATAL_UPLOAD.search(line):
            self._fatal_error = self._fatal_error or f"wandb stopped uploading: {fatal['reason']}"
        if fatal or "api: retrying" in line:
            with contextlib.suppress(ValueError, KeyError):
                entry = json.loads(line)
                if "status" in entry:
                    return f"HTTP {entry['status']}: {entry.get('body', '')}"
                return str(entry.get("error") or entry["msg"])
        return None


def latest_debug_log(root_dir: str, run_id: str) -> DebugLog | None:
    """Return the log of the last attempt to start a run, for when there is no Run to ask."""
    folders = [path for path in Path(root_dir).glob("*wandb/run-*") if f"-{run_id}" in path.name]
    return DebugLog(max(folders) / "logs" / "debug-internal.log") if folders else None
