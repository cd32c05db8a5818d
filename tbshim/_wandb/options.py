"""The settings with which wandb reaches W&B, with secrets kept out of its metadata."""

import base64
import os
from pathlib import Path
from typing import Any

import wandb

from tbshim._base import redact
from tbshim._base.environment import git
from tbshim._base.reporter import Reporter
from tbshim._runs.protocols import UploadStopped
from tbshim._settings.config import LABELS, START_POINT_SETTINGS, WandBConfig
from tbshim._wandb import compat

# Client options: the wandb settings that say how to reach W&B, whichever the run.

ClientOptions = dict[str, Any]  # by the names of `wandb.Settings`

# Nothing of the process that starts the run is to describe it.
NO_METADATA: ClientOptions = {
    "program": "",
    "host": "",
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "disable_job_creation": True,
    "save_code": False,
    "silent": True,
}
# A third of wandb's own. We retry anyway, and the script's `wandb.init` may be waiting.
_INIT_SECONDS = 30
# wandb takes a timeout of 0 for none at all.
_MIN_FINISH_SECONDS = 1
_ROUTE_TO_SERVER = ("base_url", "http_proxy", "https_proxy", "x_proxies", "x_extra_http_headers")


def options_for(
    config: WandBConfig, reporter: Reporter, session_settings: ClientOptions | None = None
) -> ClientOptions:
    """Return our defaults, overridden by wandb's settings files, its variables, what the script
    has given to `wandb.setup`, and `config`, in that order.


    Raises ValueError if wandb refuses a value, and MissingInternal.
    """
    compat.check_modules(to_share=False)
    # These reach the run through the journal. They are passed here only to be checked.
    of_run = {f"run_{name}": getattr(config, name) for name in LABELS}
    of_run |= {"run_id": config.run_id, "resume": config.resume}
    given = {
        "entity": config.entity,
        "project": config.project,
        "save_code": config.save_code,
        "api_key": config.api_key,
        "mode": config.mode,
        "base_url": config.base_url,
    }
    if config.wandb_dir:
        given["root_dir"] = os.path.abspath(config.wandb_dir)
    try:
        settings = wandb.Settings(
            quiet=True,
            init_timeout=_INIT_SECONDS,
            finish_timeout=max(config.close_timeout, _MIN_FINISH_SECONDS),
            finish_timeout_raises=True,
            stop_fn=lambda: reporter.warn("W&B asked the run to stop; training goes on"),
        )
        compat.apply_files(settings)
        compat.apply_variables(settings)
        compat.apply_values(settings, session_settings or {})
        compat.apply_values(settings, given | of_run)
    except (ValueError, wandb.Error) as error:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {error}")) from None
    redact.learn_from_process()  # in a command, no writer has done so
    for key in (config.api_key, *compat.keys_in_use()):
        redact.remember(key)
    names = settings.model_fields_set - {*of_run, *START_POINT_SETTINGS}
    options = {name: getattr(settings, name) for name in names}
    options["console"] = "off"  # the trainer's output comes through the journal, redacted
    if options.get("identity_token_file"):  # `wandb.init` would not log in with it
        login = options.keys() & {"identity_token_file", "credentials_file", *_ROUTE_TO_SERVER}
        wandb.setup(wandb.Settings(**{name: options[name] for name in login}))
    return options


def options_of(run: wandb.Run) -> ClientOptions:
    """Return how a run of the script's reaches W&B."""
    redact.remember(run.settings.api_key)
    names = ("mode", "api_key", "identity_token_file", "credentials_file", *_ROUTE_TO_SERVER)
    options = {name: value for name in names if (value := getattr(run.settings, name))}
    return options | ({"mode": "offline"} if run.offline else {})


def base_url_of(options: ClientOptions) -> str:
    return str(options.get("base_url") or compat.default_base_url())


def authorization(options: ClientOptions) -> str:
    """Return the value of the HTTP header of that name. Raises UploadStopped without a key."""
    if key := _key_of(options):
        return f"Basic {base64.b64encode(f'api:{key}'.encode()).decode()}"
    if options.get("identity_token_file"):
        return f"Bearer {compat.access_token(base_url_of(options))}"
    raise UploadStopped("there is no W&B API key; run wandb login")


def mode_of(options: ClientOptions) -> str:
    """Return the mode. If it is unset, that is what `wandb offline` or `wandb disabled` stored."""
    if "mode" not in options:
        options["mode"] = compat.default_mode()
    return str(options["mode"])


def is_offline_without_key(options: ClientOptions) -> bool:
    return mode_of(options) != "offline" and lacks_key(options)


def lacks_key(options: ClientOptions) -> bool:
    """Return whether `wandb.init` would have to ask for a key."""
    return not (options.get("identity_token_file") or _key_of(options))


def _key_of(options: ClientOptions) -> str | None:
    if options.get("api_key") or options.get("identity_token_file"):
        return options.get("api_key")
    return compat.stored_key(base_url_of(options))


# Keeps secrets out of what wandb collects by itself, for a run that tbshim starts.

# The settings that wandb sends as they are, to describe the run.
_DESCRIBING = ("docker", "git_remote_url", "host", "program", "username", "x_label")


def safe_settings(settings: ClientOptions) -> ClientOptions:
    """Return the changes to a run's settings that keep secrets back."""
    changes: ClientOptions = {n: redact.scrub(settings[n]) for n in _DESCRIBING if settings.get(n)}
    changes["save_code"] = False  # `save_code` below does it
    if not (settings.get("disable_git") or settings.get("git_remote_url")):
        root = settings.get("git_root") or settings["root_dir"]
        url = git(root, "remote", "get-url", settings.get("git_remote", "origin")).strip()
        if redact.scrub(url) != url:  # wandb removes a password, but not a token in a user's place
            scheme, _, rest = url.partition("://")
            changes["git_remote_url"] = redact.scrub(f"{scheme}://{rest.rpartition('@')[2]}")
    return changes


def git_root() -> str | None:
    """Return the repository that the working folder is in."""
    return git(".", "rev-parse", "--show-toplevel").strip() or None


def wants_code(settings: ClientOptions) -> bool:
    """Return whether the settings, or else the user's W&B account, ask for the source code."""
    if settings.get("disable_code") or settings.get("save_code") is False:
        return False
    return bool(settings.get("save_code")) or compat.account_saves_code()


def save_code(run: wandb.Run) -> None:
    """Save what wandb's own `save_code` would, redacted: the script, the diff, and `code_dir`."""
    settings = run.settings
    files = {}
    if settings.program_relpath and settings.program_abspath:
        files[f"code/{settings.program_relpath}"] = _read(Path(settings.program_abspath))
    if not settings.disable_git:
        files["diff.patch"] = git(
            settings.git_root or settings.root_dir, "diff", "--submodule=diff", "HEAD"
        )
    for path in Path(settings.code_dir).rglob("*.py") if settings.code_dir else ():
        relative = path.relative_to(settings.code_dir or "")
        if not any(part.startswith(".") or part == "wandb" for part in relative.parts):
            files[f"code/{relative}"] = _read(path)
    for name, text in files.items():
        if text:
            path = Path(run.dir, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact.scrub(text))
            compat.upload_file(run, name)


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
