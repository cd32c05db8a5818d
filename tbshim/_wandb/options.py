"""Works out the wandb settings for reaching W&B, and keeps secrets out of what wandb collects."""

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
from tbshim._wandb.compat import Internal

# The settings that do not depend on the run, by their names in `wandb.Settings`.
ClientOptions = dict[str, Any]

# With these, wandb records nothing about the process that starts the run.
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
# A third of wandb's default. We retry anyway, and the script's `wandb.init` may be waiting.
_INIT_SECONDS = 30
_MIN_FINISH_SECONDS = 1  # to wandb, a timeout of 0 means none
_FROM_CONFIG = ("entity", "project", "save_code", "api_key", "mode", "base_url")
_FOR_LOGIN = (
    *("identity_token_file", "credentials_file"),
    *("base_url", "http_proxy", "https_proxy", "x_proxies", "x_extra_http_headers"),
)
# wandb uploads these settings as the run's metadata.
_METADATA = ("docker", "git_remote_url", "host", "program", "username", "x_label")


def options_for(
    config: WandBConfig, reporter: Reporter, session_settings: ClientOptions | None = None
) -> ClientOptions:
    """Return the options for a config. Raises MissingInternal, or ValueError for a wrong value.

    Each of these overrides the ones before it: our defaults, wandb's settings files, its variables,
    what the script has passed to `wandb.setup`, and `config`.
    """
    compat.check_parts(to_share=False)
    # These reach the run through the journal. They are passed here only to be validated.
    per_run = {f"run_{name}": getattr(config, name) for name in LABELS}
    per_run |= {"run_id": config.run_id, "resume": config.resume}
    from_config = {name: getattr(config, name) for name in _FROM_CONFIG}
    if config.wandb_dir:
        from_config["root_dir"] = os.path.abspath(config.wandb_dir)
    try:
        settings = wandb.Settings(
            quiet=True,
            init_timeout=_INIT_SECONDS,
            finish_timeout=max(config.close_timeout, _MIN_FINISH_SECONDS),
            finish_timeout_raises=True,
            stop_fn=lambda: reporter.warn("W&B asked the run to stop; training goes on"),
        )
        apply_values = compat.find(Internal.SETTINGS_FROM_DICT)  # it skips values that are None
        apply_values(settings, compat.settings_in_files())
        compat.apply_variables(settings)
        apply_values(settings, session_settings or {})
        apply_values(settings, from_config | per_run)
    except (ValueError, wandb.Error) as error:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {error}")) from None
    redact.learn_from_process()  # in a command, no writer has done so
    for key in (config.api_key, *compat.keys_in_use()):
        redact.remember(key)
    names = settings.model_fields_set - {*per_run, *START_POINT_SETTINGS}
    options = {name: getattr(settings, name) for name in names}
    options["console"] = "off"  # the trainer's output comes through the journal, redacted
    if options.get("identity_token_file"):  # `wandb.init` would not log in with it
        wandb.setup(wandb.Settings(**{n: options[n] for n in _FOR_LOGIN if n in options}))
    return options


def options_of(run: wandb.Run) -> ClientOptions:
    """Return the options with which the script's own run reaches W&B."""
    redact.remember(run.settings.api_key)
    names = ("mode", "api_key", *_FOR_LOGIN)
    options = {name: value for name in names if (value := getattr(run.settings, name))}
    return options | ({"mode": "offline"} if run.offline else {})


def base_url_of(options: ClientOptions) -> str:
    """Return the server's URL. If it is unset, wandb's own settings decide."""
    return str(options.get("base_url") or compat.current_session().settings.base_url)


def mode_of(options: ClientOptions) -> str:
    """Return the mode. If it is unset, set it to what `wandb offline` or the like has stored."""
    if "mode" not in options:
        options["mode"] = compat.default_mode()
    return str(options["mode"])


def is_offline_without_key(options: ClientOptions) -> bool:
    """Return whether the mode needs the server, but `wandb.init` would have to ask for a key."""
    if mode_of(options) == "offline" or options.get("identity_token_file"):
        return False
    return not (options.get("api_key") or compat.stored_key(base_url_of(options)))


def authorization(options: ClientOptions) -> str:
    """Return the value of the Authorization header. Raises UploadStopped if there is no key."""
    if options.get("identity_token_file") and not options.get("api_key"):
        return f"Bearer {compat.access_token(base_url_of(options))}"
    if key := options.get("api_key") or compat.stored_key(base_url_of(options)):
        return f"Basic {base64.b64encode(f'api:{key}'.encode()).decode()}"
    raise UploadStopped("there is no W&B API key; run wandb login")


def redacted_settings(settings: ClientOptions) -> ClientOptions:
    """Return the changes to a run's settings that keep secrets out of its metadata."""
    changes: ClientOptions = {n: redact.scrub(settings[n]) for n in _METADATA if settings.get(n)}
    changes["save_code"] = False  # `save_code` below does that, with redaction
    if not (settings.get("disable_git") or settings.get("git_remote_url")):
        root = settings.get("git_root") or settings["root_dir"]
        url = git(root, "remote", "get-url", settings.get("git_remote", "origin")).strip()
        if redact.scrub(url) != url:  # wandb removes a password, but not a token as the user name
            scheme, _, rest = url.partition("://")
            changes["git_remote_url"] = redact.scrub(f"{scheme}://{rest.rpartition('@')[2]}")
    return changes


def save_code(run: wandb.Run, options: ClientOptions) -> None:
    """Upload the script, the diff and `code_dir`, redacted, if the options or the account ask."""
    if options.get("disable_code") or options.get("save_code") is False:
        return
    read_account = compat.find_or(dict, Internal.ACCOUNT_SETTINGS, compat.current_session())
    if not (options.get("save_code") or (read_account() or {}).get("save_code")):
        return
    settings = run.settings
    sources = {}
    if settings.program_relpath and settings.program_abspath:
        sources[f"code/{settings.program_relpath}"] = Path(settings.program_abspath)
    if settings.code_dir:
        for path in Path(settings.code_dir).rglob("*.py"):
            relative = path.relative_to(settings.code_dir)
            if not any(part.startswith(".") or part == "wandb" for part in relative.parts):
                sources[f"code/{relative}"] = path
    texts = {n: path.read_text(errors="replace") for n, path in sources.items() if path.is_file()}
    if not settings.disable_git:
        root = settings.git_root or settings.root_dir
        texts["diff.patch"] = git(root, "diff", "--submodule=diff", "HEAD")
    for name, text in texts.items():
        if text:
            path = Path(run.dir, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(redact.scrub(text))
            compat.upload_file(run, name)
