"""Client options: the wandb settings that say how to reach W&B, whichever the run."""

import base64
import os
from typing import Any

import wandb

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._settings.config import LABELS, START_POINT_SETTINGS, WandBConfig
from tbshim._upload.protocols import UploadStopped
from tbshim._wandb import compat

ClientOptions = dict[str, Any]  # by the names of `wandb.Settings`

# Nothing of the process that starts the run is to describe it.
NOT_THE_TRAINER: ClientOptions = {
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
# A third of wandb's own. We retry anyway, and the program's `wandb.init` may be waiting.
_INIT_SECONDS = 30
# wandb takes a timeout of 0 for none at all.
_MIN_FINISH_SECONDS = 1
_ROUTE_TO_SERVER = ("base_url", "http_proxy", "https_proxy", "x_proxies", "x_extra_http_headers")


def options_for(
    config: WandBConfig, reporter: Reporter, of_session: ClientOptions | None = None
) -> ClientOptions:
    """Return our defaults, overridden by wandb's settings files, its variables, what the program
    has given to `wandb.setup`, and `config`, in that order.


    Raises ValueError if wandb refuses a value, and MissingPart.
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
            stop_fn=lambda: reporter.say("W&B asked the run to stop; training goes on"),
        )
        compat.apply_files(settings)
        compat.apply_variables(settings)
        compat.apply_values(settings, of_session or {})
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
    """Return how a run of the program's reaches W&B."""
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


def is_offline_for_want_of_key(options: ClientOptions) -> bool:
    return mode_of(options) != "offline" and lacks_key(options)


def lacks_key(options: ClientOptions) -> bool:
    """Return whether `wandb.init` would have to ask for a key."""
    return not (options.get("identity_token_file") or _key_of(options))


def _key_of(options: ClientOptions) -> str | None:
    if options.get("api_key") or options.get("identity_token_file"):
        return options.get("api_key")
    return compat.stored_key(base_url_of(options))
