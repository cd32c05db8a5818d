"""Defines the commands and their flags. It imports nothing heavy, so that `--help` is quick."""

import argparse
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from tbshim._base.version import VERSION
from tbshim._settings import variables
from tbshim._settings.config import MODES, WandBConfig
from tbshim._settings.defaults import check_for_wandb

_COMMANDS = {
    "run": "run any command, and log its TensorBoard calls to W&B too",
    "sync": "upload the points that W&B does not have yet",
    "status": "show how each run is doing, and whether all its points have reached W&B",
    "rebuild": "make a new W&B run, without the points that a restart has replaced",
    "export": "write the scalars of log folders as a table",
    "check": "test that tbshim works with your W&B server",
}
_STATES = ("live", "finished", "failed", "killed", "never sent")


def parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line."""
    top = argparse.ArgumentParser(
        prog="tbshim", description="Upload TensorBoard logs to Weights & Biases (W&B)."
    )
    top.add_argument("--version", action="version", version=f"tbshim {VERSION}")
    subparsers = top.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = subparsers.add_parser(name, help=summary, description=description)
        command.allow_abbrev = name != "run"  # a script's flags are no abbreviations of ours

    def add_to(*commands: str) -> Callable[..., None]:
        """Return a function that adds a flag to each of these commands."""

        def add(names: str, help: str, **options: Any) -> None:
            for name in commands:
                subparsers.choices[name].add_argument(*names.split(), help=help, **options)

        return add

    # The kinds of value.
    switch = {"action": "store_true"}
    on_or_off = {"action": argparse.BooleanOptionalAction}
    count = _value(variables.count, "N")
    duration = _value(variables.duration, "TIME")
    date = _value(variables.timestamp, "DATE|AGE")
    axes = _list(variables.axes, "megatron|GLOB=AXIS")
    states = _list(_states, "STATE")
    tag_globs = _list(variables.globs, "GLOB")
    folder_globs = _list(variables.globs, "PATH|GLOB")

    add = add_to("sync", "status", "export")
    text = "a folder with one or more runs, an event file, or a URL such as s3://bucket/runs"
    add("logdirs", text, nargs="+", metavar="logdir")
    add("--id", "treat all the folders as one W&B run, with this id", **_value(_run_id, "ID"))
    add("--include", "use only these run folders", **folder_globs)
    add("--exclude-runs", "leave out these run folders", **folder_globs)
    add("--since", "use only runs written to since a date (2026-01-31) or an age (7d)", **date)

    add = add_to("run", "sync", "rebuild")
    add("--project", "the W&B project")
    add("--entity", "the W&B team or user")
    add("--mode", "wandb's mode; by default, the one in WANDB_MODE", metavar="|".join(MODES))
    add("--axes", 'upload series such as "loss vs samples", each on its own x-axis', **axes)
    add("--megatron-axes", "the same as --axes megatron", **switch)
    add("--exclude", "tags to leave out of W&B", **tag_globs)
    add("--rename", "give tags other names in W&B", **_list(variables.pairs, "OLD=NEW"))
    add("--every", "send W&B about one point of each series in N steps; 1 sends all", **count)
    add("--close-timeout", "how long to wait for W&B at the end, such as 90s or 2m", **duration)

    add = add_to("run", "sync")
    add("--group", "the W&B group")
    add("--tags", "W&B tags for the run", **_list(variables.items, "TAG"))

    add = add_to("run")
    add("--name", "the name of the W&B run")
    text = "add a value, or the values in a YAML or JSON file, to the run's config; later ones win"
    add("--config", text, action="append", default=[], metavar="KEY=VALUE|FILE")
    add("--rank", "which rank logs; all gives each its own run", metavar="first|last|all|N")
    add("--role", "only a trainer sets the run's name and status", metavar="trainer|evaluator")
    text = "thread: the script always has a wandb.run; process: it never shares the writer's run"
    add("--uploader", text, metavar="thread|process")
    add("--standby", "let the upload finish after a crash of the job (on by default)", **on_or_off)
    add("--alerts", "send a W&B alert if the job stalls or diverges (on by default)", **on_or_off)
    add("--max-idle", "count the job as stalled after this long without logging", **duration)
    add("-m", "run a module, as python -m does", dest="is_module", **switch)
    add("job", "a command or a script, with its arguments", nargs=argparse.REMAINDER)

    add = add_to("sync")
    add("--follow", "keep uploading new points until Ctrl-C", **switch)
    add("--dry-run", "only list the runs, their tags and their points", **switch)
    add("--verify", "download each run, and upload any row that it lacks", **switch)

    add = add_to("status")
    add("--verify", "download each run and check every row; otherwise W&B is not asked", **switch)
    text = "also exit with 1 if a live run has logged nothing for this long, such as 15m"
    add("--max-idle", f"{text}, or if a run has diverged, has failed or was killed", **duration)
    add("--state", f"show only runs in these states: {', '.join(_STATES)}", **states)
    add("--max-lag", "count a live job's points as missing after this long (5m)", **duration)
    add("--json", "print JSON", **switch)

    add = add_to("rebuild")
    add("logdirs", "the log folder of one run", nargs=1, metavar="logdir")
    add("--name", "the name of the new run; by default, that of the old run")
    add("--dry-run", "only count the points to keep and to drop", **switch)

    add = add_to("rebuild", "export")
    add("--all-branches", "also keep the points that a restart has replaced", **switch)

    add = add_to("export")
    add("-o --output", "a .csv or .parquet file; by default, CSV is printed", metavar="FILE")
    add("--only", "write only these tags", **tag_globs)

    add = add_to("check")
    add("--project", "where to make the test run (tbshim-check)", default="tbshim-check")
    add("--entity", "the W&B team or user")
    add("--folder", "also test the file system of this folder, such as your log folder")
    add("--json", "print JSON, for a bug report", **switch)
    return top


def config_from(options: argparse.Namespace) -> WandBConfig:
    """Return the settings that the flags give. Raises ValueError, which names the wrong flag."""
    # `--config` holds the values of the run's config, and is read by `export_config_options`.
    names = {setting.name for setting in dataclasses.fields(WandBConfig)} - {"config"}
    flags = {name: value for name, value in vars(options).items() if name in names}
    flags["rename"] = dict(flags.get("rename") or ())
    flags["axes"] = dict(flags.get("axes") or ())
    if getattr(options, "megatron_axes", False):
        flags["axes"].update(variables.MEGATRON_AXES)
    flags = {name: value for name, value in flags.items() if value not in (None, [], {})}
    for name, value in flags.items():
        try:
            WandBConfig(**{name: value})
        except ValueError as error:
            raise ValueError(f"argument --{name.replace('_', '-')}: {error}") from None
    return WandBConfig(**flags, _from_command_line=True)


def _run_id(text: str) -> str:
    run_id = variables.unquote(text)
    if not run_id:
        raise ValueError("it is empty")
    check_for_wandb(WandBConfig(run_id=run_id))
    return run_id


def _states(text: str) -> list[str]:
    """Parse a list of run states. `never sent` may be typed with a hyphen or an underscore."""
    text = re.sub(r"never[-_ ]*sent", "never-sent", text.lower())
    states = [state.replace("-", " ") for state in re.findall(r"[\w-]+", text)]
    if not states or not set(states) <= set(_STATES):
        raise ValueError(f"{text!r} is no state; use {', '.join(_STATES)}")
    return states


def _list(parse: Callable[[str], Any], item: str) -> dict[str, Any]:
    """Return argparse's options for a flag that takes a list with commas, and may be repeated."""

    def parse_items(text: str) -> list[Any]:
        values = parse(text)
        return list(values.items() if isinstance(values, dict) else values)

    return _value(parse_items, f"{item},...") | {"action": "extend"}


def _value(parse: Callable[[str], Any], metavar: str) -> dict[str, Any]:
    """Return argparse's options for a flag whose value `parse` reads."""

    def parse_or_explain(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:  # argparse would hide its message
            raise argparse.ArgumentTypeError(str(error)) from None

    return {"type": parse_or_explain, "metavar": metavar}
