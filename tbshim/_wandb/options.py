"""Client options: the wandb settings that say how to reach W&B, whichever the run."""

import os
import sys
from typing import Any

import wandb

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._settings.config import LABELS, START_POINT_SETTINGS, WandBConfig
from tbshim._wandb import compat

ClientOptions = dict[str, Any]  # by the names of `wandb.Settings`

# Nothing of the process that starts the run is to describe it.
NOT_THE_TRAINER: ClientOptions = {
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


def options_for(config: WandBConfig, reporter: Reporter) -> ClientOptions:
    """Return our defaults, overridden by wandb's variables and then by `config`.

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
            console="off",  # Megatron prints its arguments, the API key among them
            quiet=True,
            init_timeout=_INIT_SECONDS,
            finish_timeout=max(config.close_timeout, _MIN_FINISH_SECONDS),
            finish_timeout_raises=True,
            stop_fn=lambda: reporter.say("W&B asked the run to stop; training goes on"),
        )
        compat.apply_variables(settings)
        compat.apply_values(settings, given | of_run)
    except (ValueError, wandb.Error) as error:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {error}")) from None
    redact.learn_from_process()  # in a command, no writer has done so
    for key in (config.api_key, *compat.keys_in_use()):
        redact.remember(key)
    if redact.learn_from_command_line(sys.argv):
        settings.x_disable_meta = True  # the metadata holds the command line
    names = settings.model_fields_set - {*of_run, *START_POINT_SETTINGS}
    return {name: getattr(settings, name) for name in names}


def options_of(run: wandb.Run) -> ClientOptions:
    """Return how a run of the program's reaches W&B."""
    options = {"mode": run.settings.mode, "base_url": run.settings.base_url}
    if run.offline:
        options["mode"] = "offline"
    if run.settings.api_key:
        options["api_key"] = run.settings.api_key
        redact.remember(run.settings.api_key)
    return options


def mode_of(options: ClientOptions) -> str:
    """Return the mode. If it is unset, that is what `wandb offline` or `wandb disabled` stored."""
    if "mode" not in options:
        options["mode"] = compat.default_mode()
    return str(options["mode"])


def is_offline_for_want_of_key(options: ClientOptions) -> bool:
    return mode_of(options) != "offline" and lacks_key(options)


def lacks_key(options: ClientOptions) -> bool:
    """Return whether `wandb.init` would have to ask for a key."""
    if options.get("api_key") or options.get("identity_token_file"):
        return False
    server = wandb.Settings(base_url=options["base_url"]) if "base_url" in options else None
    session = wandb.setup(server).settings
    return not (session.api_key or compat.has_stored_key(options.get("base_url", session.base_url)))
