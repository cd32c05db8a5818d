"""Every use of a part of wandb that is not public. No other module touches one.

Each part is named in `Internal`, and has a test in tests/sharing/test_compat.py. If a new release
of wandb lacks one, a function here does the same in a public way or does without. Where it cannot,
it raises MissingInternal, and the writer goes on with event files.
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
from typing import Any, NamedTuple

import psutil
import wandb

from tbshim._base.version import VERSION
from tbshim._runs.protocols import TrainerProcess, WandbUnusable
from tbshim._settings.defaults import user_settings_file


class Internal(enum.Enum):
    """A private part. One with a colon is in a module; any other is an attribute of an object."""

    INIT = "wandb.sdk:init"
    SESSION = "wandb.sdk.wandb_setup:singleton"
    SET_GLOBAL_RUN = "wandb.sdk.wandb_init:_set_global_run"
    UNSET_GLOBAL_RUN = "wandb.sdk.lib.module:unset_globals"
    PARSE_CONFIG = "wandb.sdk.wandb_helper:parse_config"
    CONFIG_CLASS = "wandb:Config"
    SESSION_CREDENTIALS = "wandb.sdk.lib.wbauth:session_credentials"
    NETRC_CREDENTIALS = "wandb.sdk.lib.wbauth:read_netrc_auth"
    SETTINGS_FROM_FILES = "wandb:Settings.update_from_system_settings"
    SETTINGS_FROM_VARIABLES = "wandb:Settings.update_from_env_vars"
    SETTINGS_FROM_DICT = "wandb:Settings.update_from_dict"
    MEDIA = "wandb.sdk.data_types.base_types.media:Media"
    VALUES_TO_JSON = "wandb.sdk.data_types.utils:history_dict_to_json"
    ENCODE_JSON = "wandb.util:json_dumps_safer_history"
    SUMMARY_WRITER = "wandb:Run._summary_update_callback"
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
    LOG = "_log"
    LOCAL_STEP = "_local_step"
    CHARTS_TO_TABLES = "_serialize_custom_charts"
    SEND_TELEMETRY = "_telemetry_flush"
    FINISH = "_finish"
    DEFINE_METRIC = "_define_metric"
    CONFIG_CALLBACK = "config._callback"
    CONFIG_CHECK = "config._sanitize"
    CONFIG_ITEMS = "config._items"
    SUMMARY_CALLBACK = "summary._update_callback"
    SUMMARY_READER = "summary._get_current_summary_callback"
    SESSION_OF_RUN = "_wl"
    INTERFACE = "_interface"
    SETTINGS = "_settings"
    IS_FINISHED = "_is_finished"
    FINISH_TIMED_OUT = "_finish_timed_out"
    IS_ATTACHED = "_is_attached"
    HAS_DEFINED_METRICS = "_telemetry_obj.feature.metric"
    PUBLISH_FILE = "_publish_file"
    PUBLISH_ENVIRONMENT = "_interface.publish_environment"
    # Of a run's interface, its connection to the core process:
    PUBLISH = "_publish"
    ASSIGN = "_assign"
    EVENT_LOOP = "_asyncer.run"
    SOCKET = "_client._writer"
    # Of an Api:
    ACCESS_TOKEN = "_service_api.access_token"
    ACCESS_TOKEN_IN_0_27 = "_auth.fetch_access_token"


WANDB_RELEASE = tuple(map(int, re.findall(r"\d+", wandb.__version__)[:2]))

# The parts that have no public substitute: to upload at all, and to share a run with the script.
_MODULE_PARTS_TO_UPLOAD = (
    Internal.SESSION_CREDENTIALS,
    Internal.NETRC_CREDENTIALS,
    Internal.SETTINGS_FROM_VARIABLES,
    Internal.SETTINGS_FROM_DICT,
)
_MODULE_PARTS_TO_SHARE = (
    Internal.SET_GLOBAL_RUN,
    Internal.UNSET_GLOBAL_RUN,
    Internal.VALUES_TO_JSON,
    Internal.ENCODE_JSON,
    Internal.SUMMARY_WRITER,
)
_RUN_PARTS_TO_UPLOAD = (Internal.INTERFACE, Internal.IS_FINISHED, Internal.SETTINGS)
_RUN_PARTS_TO_SHARE = (
    Internal.LOG,
    Internal.LOCAL_STEP,
    Internal.CHARTS_TO_TABLES,
    Internal.FINISH,
    Internal.DEFINE_METRIC,
    Internal.CONFIG_CALLBACK,
    Internal.SUMMARY_CALLBACK,
    Internal.SUMMARY_READER,
)
# A file name may have 255 bytes, and wandb adds a step, a hash and an extension.
_MAX_KEY_BYTES = 128
_CORE_PROCESS_NAME = "wandb-core"
_FATAL_UPLOAD = re.compile(rb"filestream: fatal error: (?P<reason>[^\n]{0,400})")
_HTTP_STATUS = re.compile(r'"status":(\d+)')


class MissingInternal(WandbUnusable):
    """This release of wandb lacks a part that tbshim cannot do without."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"wandb {wandb.__version__} has no {name}, which tbshim {VERSION} uses;"
            " upgrade tbshim, or install an earlier wandb"
        )


class HookPoint(NamedTuple):
    """An attribute through which wandb passes one kind of the script's calls."""

    owner: object
    name: str


def path_of(part: Internal) -> str:
    """Return where a part is. The tests replace this function, to play a wandb that moved one."""
    return part.value


def find(part: Internal, owner: object = None) -> Any:
    """Return a part of a module, or of `owner`. Raises MissingInternal."""
    path = path_of(part)
    try:
        if ":" in path:
            return pkgutil.resolve_name(path)
        return operator.attrgetter(path)(owner)
    except (ImportError, AttributeError, KeyError):  # a summary takes any name for a key
        raise MissingInternal(path.replace(":", ".")) from None


def _find_or(default: Any, part: Internal, owner: object = None) -> Any:
    try:
        return find(part, owner)
    except MissingInternal:
        return default


def check_modules(to_share: bool) -> None:
    """Raise MissingInternal unless wandb has what it takes to upload, and perhaps to share a
    run."""
    for part in _MODULE_PARTS_TO_UPLOAD:
        find(part)
    for part in _MODULE_PARTS_TO_SHARE:
        if to_share:
            find(part)


def check_run(run: wandb.Run, to_share: bool) -> None:
    """The same, for the parts that only a started run has."""
    if run.disabled:  # nothing is uploaded to it, and only these of its parts are hooked
        find(Internal.CONFIG_CALLBACK, run)
        find(Internal.FINISH, run)
        return
    find(Internal.REMOVE_ACTIVE_RUN, _session())
    for part in _RUN_PARTS_TO_UPLOAD:
        find(part, run)
    if to_share:
        for part in _RUN_PARTS_TO_SHARE:
            find(part, run)


# Settings and credentials


def apply_files(settings: wandb.Settings) -> None:
    """Change settings as wandb's two settings files say."""
    from_files = wandb.Settings(silent=True)
    from_files.root_dir = os.environ.get("WANDB_DIR") or from_files.root_dir
    from_files.settings_system = str(user_settings_file())
    _find_or(lambda settings: None, Internal.SETTINGS_FROM_FILES)(from_files)
    names = from_files.model_fields_set - {"silent", "root_dir", "settings_system"}
    apply_values(settings, {name: getattr(from_files, name) for name in names})


def apply_variables(settings: wandb.Settings, variables: Mapping[str, str] = os.environ) -> None:
    """Change settings as the WANDB_* variables say."""
    find(Internal.SETTINGS_FROM_VARIABLES)(settings, dict(variables))


def apply_values(settings: wandb.Settings, values: dict[str, Any]) -> None:
    """Change settings to these values, except where they are None."""
    find(Internal.SETTINGS_FROM_DICT)(settings, values)


def reread_variables() -> None:
    """Make the next `wandb.init` see variables that were set after our own run started wandb."""
    session = wandb.setup()
    has_changed = _find_or(lambda: True, Internal.ENVIRONMENT_CHANGED, session)
    if has_changed():
        apply_variables(session.settings)


def default_base_url() -> str:
    """Return the server that wandb's own settings name."""
    return str(_session().settings.base_url)


def default_mode() -> str:
    """Return the mode that wandb's own settings name."""
    return str(_session().settings.mode)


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
    """Return the token that W&B has given for the identity token. wandb keeps and renews it."""
    api = wandb.Api({"base_url": base_url})
    fetch = _find_or(None, Internal.ACCESS_TOKEN, api) or find(Internal.ACCESS_TOKEN_IN_0_27, api)
    return str(fetch())


def account_saves_code() -> bool:
    """Return whether the W&B account that has started a run has code saving turned on."""
    return bool((_find_or(dict, Internal.ACCOUNT_SETTINGS, _session())() or {}).get("save_code"))


def session_options() -> dict[str, Any]:
    """Return what the script has given to `wandb.setup` or `wandb.login`, as plain data."""
    settings = _find_or(None, Internal.LOADED_SETTINGS, _session())
    if settings is None:
        return {}
    # What came from a variable is read again later, since the script may have changed that.
    from_variables = wandb.Settings()
    apply_variables(from_variables, _find_or(None, Internal.LOADED_VARIABLES, _session()) or {})
    options = {}
    for name in settings.model_fields_set:
        value = getattr(settings, name)
        is_of_variable = name in from_variables.model_fields_set and value == getattr(
            from_variables, name
        )
        if isinstance(value, str | int | float | Sequence | dict) and not is_of_variable:
            options[name] = value
    if key := next(filter(None, keys_in_use()), None):
        options["api_key"] = key
    return options


def keys_in_use() -> list[str | None]:
    """Return the API keys that the script may have given to `wandb.login` or `wandb.setup`."""
    # Loading wandb's settings now would keep it from seeing variables that are set later.
    settings = _find_or(None, Internal.LOADED_SETTINGS, _session())
    if settings is None:
        return []
    credentials = find(Internal.SESSION_CREDENTIALS)(host=settings.base_url)
    return [settings.api_key, getattr(credentials, "api_key", None)]


def default_config() -> dict[str, Any]:
    """Return the values that every run's config starts with, from `config-defaults.yaml`."""
    return dict(_find_or(dict, Internal.CONFIG_CLASS)())


def config_values(config: Any, include: Any, exclude: Any) -> dict[str, Any]:
    """Return the values that `wandb.init` would take from its `config` argument."""
    if parse_config := _find_or(None, Internal.PARSE_CONFIG):
        return dict(parse_config(config, include=include, exclude=exclude))
    values = dict(getattr(config, "__dict__", config))
    return {
        k: v for k, v in values.items() if k in (include or values) and k not in (exclude or ())
    }


# The process's runs, and its core process


def init(**arguments: Any) -> wandb.Run:
    """Call `wandb.init`, around any patch that the script or a library has put on it."""
    run: wandb.Run = _find_or(wandb.init, Internal.INIT)(**arguments)
    return run


def hide_from_script(run: wandb.Run) -> None:
    """Keep the script's own `wandb.init` from returning or finishing this run."""
    find(Internal.REMOVE_ACTIVE_RUN, _session())(run)


def may_script_have_a_run() -> bool:
    return _find_or(True, Internal.LAST_ACTIVE_RUN, _session()) is not None


def set_global_run(run: wandb.Run) -> None:
    """Point `wandb.run`, `wandb.log` and the like to a run."""
    find(Internal.SET_GLOBAL_RUN)(run)


def unset_global_run() -> None:
    find(Internal.UNSET_GLOBAL_RUN)()


def session_of(run: wandb.Run) -> Any:
    """Return what `wandb.setup` returned when a run was started."""
    return _find_or(_session(), Internal.SESSION_OF_RUN, run)


def is_torn_down(session: Any) -> bool:
    """Return whether `wandb.teardown` has ended a session, or has begun to."""
    return session is not _session()


def release_run_id(run_id: str, session: Any) -> None:
    """Let a session's core process take a run id again. Raises if that process is dead."""
    if service := _find_or(None, Internal.SERVICE, session):
        service().inform_finish(run_id)


def core_processes() -> list[psutil.Process]:
    """Return the core processes that this process has started."""
    cores = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == _CORE_PROCESS_NAME:
                cores.append(child)
    return cores


def _session() -> Any:
    """Unlike the public `wandb.setup`, the private way starts no core process."""
    return _find_or(wandb.setup, Internal.SESSION)()


# One run


def hook_point(run: wandb.Run, part: Internal) -> HookPoint:
    """Return where to patch one of a run's parts. Raises MissingInternal."""
    find(part, run)
    owner_name, _, name = path_of(part).rpartition(".")
    if owner_name:
        return HookPoint(getattr(run, owner_name), name)
    return HookPoint(run, name)


def attach(run: wandb.Run, settings: dict[str, Any]) -> None:
    """Attach an unpickled Run, with its original's settings and none of wandb's side effects.

    Those are: it becomes `wandb.run`, a resumed run's summary goes back to what it was at the
    start, and the file of `resume="auto"` is removed.
    """
    write_summary = find(Internal.SUMMARY_WRITER)
    is_attached = False
    vars(run)[write_summary.__name__] = lambda change: is_attached and write_summary(run, change)
    session = _session()
    global_run, resume = wandb.run, session.settings.resume
    vars(session.settings)["resume"] = "allow"
    try:
        run.id  # noqa: B018  its first use attaches it
    finally:
        vars(session.settings)["resume"] = resume
    is_attached = True
    vars(find(Internal.SETTINGS, run)).update(settings)
    hide_from_script(run)
    if global_run is None:
        unset_global_run()
    else:
        set_global_run(global_run)


def detach(run: wandb.Run) -> None:
    """Make a Run ignore later calls. The script may hold it, and a finished one would raise."""
    setattr(run, path_of(Internal.INTERFACE), None)


def detach_for_finish(run: wandb.Run) -> wandb.Run:
    """Return a copy of a run, without our hooks, to finish; and `detach` the original."""
    ending = object.__new__(type(run))
    for name, value in vars(run).items():
        is_hook = callable(vars(wandb.Run).get(name))
        if not is_hook:
            vars(ending)[name] = value
    detach(run)
    return ending


def own_step(run: wandb.Run) -> int:
    """Return the step that this process's calls of `log` have reached, without asking the core."""
    return int(find(Internal.LOCAL_STEP, run))


def as_json(run: wandb.Run | None, key: str, value: Any, step: int) -> dict[str, Any]:
    """Return a logged value as plain data, as wandb would send it. A chart changes its key.

    The files of media go to the run. Raises whatever wandb raises for the value.
    """
    values = {key: with_short_file_names(value, key)}
    if run:
        values = find(Internal.CHARTS_TO_TABLES, run)(values)
    values = find(Internal.VALUES_TO_JSON)(run, values, step=step, ignore_copy_err=True)
    return dict(json.loads(find(Internal.ENCODE_JSON)(values)))


def is_detached(run: wandb.Run) -> bool:
    return find(Internal.INTERFACE, run) is None


def has_begun_to_finish(run: wandb.Run) -> bool:
    return bool(find(Internal.IS_FINISHED, run))


def has_finished_in_time(run: wandb.Run) -> bool:
    """Return whether a run has been finished without a timeout; False if wandb does not say."""
    return has_begun_to_finish(run) and not _find_or(True, Internal.FINISH_TIMED_OUT, run)


def is_attached(run: wandb.Run) -> bool:
    """Return whether another process has started the run, and passed it to this one."""
    return bool(_find_or(False, Internal.IS_ATTACHED, run))


def may_have_defined_metrics(run: wandb.Run) -> bool:
    """Return whether `define_metric` may have been called. What it was given cannot be read."""
    return bool(_find_or(True, Internal.HAS_DEFINED_METRICS, run))


def set_labels(run: wandb.Run, labels: Mapping[str, Any]) -> None:
    """Change a run's name, group, tags, notes or job type. Only three have a public setter."""
    for name, value in labels.items():
        setattr(
            find(Internal.SETTINGS, run), f"run_{name}", tuple(value) if name == "tags" else value
        )
    run.name = run.name or ""  # this setter sends all of them


def describe_process(run: wandb.Run, trainer: TrainerProcess) -> None:
    """Give a run the metadata of another process. wandb would take `sys.argv` of this one."""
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


def allow_config_changes(run: wandb.Run) -> None:
    """A resumed run has its old config, and wandb raises if the script then sets other values."""
    if check := _find_or(None, Internal.CONFIG_CHECK, run):
        _, name = hook_point(run, Internal.CONFIG_CHECK)
        vars(run.config)[name] = lambda key, value, allow_val_change=None: check(key, value, True)


def set_config_locally(run: wandb.Run, values: Mapping[str, Any]) -> None:
    """Let the script read these values in `run.config`, without sending them to W&B."""
    items = _find_or(None, Internal.CONFIG_ITEMS, run)
    if items is None:  # what the script reads matters more
        run.config.update(dict(values), allow_val_change=True)
    else:
        items.update(values)


def upload_file(run: wandb.Run, name: str) -> None:
    """Upload a file that lies in a run's folder, as wandb does its media."""
    if publish_file := _find_or(None, Internal.PUBLISH_FILE, run):
        publish_file(name)
    else:
        run.save(os.path.join(run.dir, name), base_path=run.dir, policy="now")


def with_short_file_names(value: Any, key: str) -> Any:
    """Return the value. If it is media under a long key, its files will get shorter names.

    wandb names a file after its key, and fails if the file system refuses that name.
    """
    if _short_key(key) == key:
        return value
    items = value
    if not isinstance(value, list):
        items = [getattr(value, "table", value)]  # a chart has its file in its table
    for item in items:
        if isinstance(item, _find_or((), Internal.MEDIA)):
            item.bind_to_run = functools.partial(_bind_with_short_key, item.bind_to_run)
    return value


def _bind_with_short_key(
    bind: Callable[..., None], run: Any, key: str, *args: Any, **kwargs: Any
) -> None:
    bind(run, _short_key(key), *args, **kwargs)


def _short_key(key: str) -> str:
    """The file's name also has a hash of its content, so cutting the key does no harm."""
    return key.encode(errors="replace")[:_MAX_KEY_BYTES].decode(errors="ignore")


class _Collector(list[bytes]):
    """Takes the place of the socket, since each write to the real one gives the GIL away."""

    write = list.append

    async def drain(self) -> None:
        """There is always room."""


@contextlib.contextmanager
def rows_sent_together(run: wandb.Run) -> Iterator[None]:
    """Hold this thread's rows back until the block ends, or until it sends anything else.

    `run.log` waits for wandb's own thread after every row, which is a third of its cost. If a part
    is missing, the rows go one by one.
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
    held: list[Any] = []

    async def write_held() -> None:
        collecting = copy.copy(interface._client)
        collecting._writer = _Collector()
        for request in held[:-1]:
            await collecting.publish(request)
        socket.write(b"".join(collecting._writer))
        await interface._client.publish(held[-1])  # it waits for room, or raises if the core died

    def send_held() -> None:
        if held:
            run_in_event_loop(write_held)
            held.clear()

    def hold_or_publish(record: Any, **options: Any) -> None:
        if threading.get_ident() == thread:
            if record.request.HasField("partial_history"):
                assign_to_run(record)
                held.append(make_request(record_publish=record))
                return
            send_held()
        publish(record, **options)

    interface._publish = hold_or_publish
    try:
        yield
        send_held()
    finally:
        del interface._publish


# What wandb writes only in its own files


class DebugLog:
    """The core's log of one run, which alone says that uploads have stopped, and why.

    The public `stop_on_fatal_error` cannot replace it. That is polled every 15 s, and not at all
    in a sweep agent or at the finish. It gives no reason, and looks just like the Stop button.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)
        self._bytes_read = 0

    def fatal_upload_error(self) -> str | None:
        """Return why wandb has stopped uploading for good, as it does after one 401; else None."""
        with contextlib.suppress(OSError), self._path.open("rb") as log:
            log.seek(self._bytes_read)
            for line in log:
                if fatal := _FATAL_UPLOAD.search(line):
                    return f"wandb stopped uploading: {fatal['reason'].decode(errors='ignore')}"
                if line.endswith(b"\n"):
                    self._bytes_read += len(line)
        return None

    def take_error(self) -> str | None:
        """Return the latest error with the server since the last call, retried or not."""
        error = None
        with contextlib.suppress(OSError), self._path.open("rb") as log:
            log.seek(self._bytes_read)
            for line in log:
                if line.endswith(b"\n"):
                    self._bytes_read += len(line)
                    error = _error_in(line) or error
        return error

    def last_http_status(self) -> int | None:
        """Return the status of the last request that failed. wandb's exceptions leave it out."""
        with contextlib.suppress(OSError, IndexError):
            return int(_HTTP_STATUS.findall(self._path.read_text(errors="replace"))[-1])
        return None


def _error_in(line: bytes) -> str | None:
    if b"api: retrying" not in line and b"filestream: fatal error" not in line:
        return None
    with contextlib.suppress(ValueError, KeyError):
        entry = json.loads(line)
        if "status" in entry:
            return f"HTTP {entry['status']}: {entry.get('body', '')}"
        return str(entry.get("error") or entry["msg"])
    return None


def latest_debug_log(root_dir: str, run_id: str) -> DebugLog | None:
    """Return the log of the last attempt to start a run, for when there is no Run to ask."""
    folders = [path for path in Path(root_dir).glob("*wandb/run-*") if f"-{run_id}" in path.name]
    if not folders:
        return None
    return DebugLog(max(folders) / "logs" / "debug-internal.log")
