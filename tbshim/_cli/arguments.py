"""The command line's grammar. It imports nothing heavy, so that help is quick."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from tbshim._base.version import VERSION
from tbshim._settings import variables
from tbshim._settings.config import MODES, WandBConfig
from tbshim._settings.defaults import check_for_wandb

STATES = ("live", "finished", "failed", "killed", "never sent")
_SETTINGS = (
    "project",
    "entity",
    "name",
    "mode",
    "group",
    "tags",
    "axes",
    "exclude",
    "rename",
    "rank",
    "close_timeout",
    "uploader",
    "standby",
    "role",
    "alerts",
    "max_idle",
    "every",
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="tbshim", description="Upload TensorBoard logs to Weights & Biases (W&B)."
    )
    top.add_argument("--version", action="version", version=f"tbshim {VERSION}")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, what: str) -> argparse.ArgumentParser:
        description = f"{what[0].upper()}{what[1:]}."
        # A training script's own flags must not be taken for short forms of ours.
        return commands.add_parser(
            name, help=what, description=description, allow_abbrev=name != "run"
        )

    _add_run(command("run", "run any command, and log its TensorBoard calls to W&B too"))
    _add_sync(command("sync", "upload the points that W&B does not have yet"))
    _add_status(
        command("status", "show how each run is doing, and whether all its points have reached W&B")
    )
    _add_rebuild(command("rebuild", "make a new W&B run, less what training went back on"))
    _add_export(command("export", "write the scalars of log folders as a table"))
    _add_check(command("check", "test that tbshim works with your W&B server"))
    return top


def config_from(options: argparse.Namespace) -> WandBConfig:
    """Return the settings that the flags give. Raises ValueError, which names the flag."""
    given: dict[str, Any] = {name: getattr(options, name, None) for name in _SETTINGS}
    given["axes"] = dict(given["axes"] or ())
    if getattr(options, "megatron_axes", False):
        given["axes"].update(variables.MEGATRON_AXES)
    given["rename"] = dict(given["rename"] or ())
    given = {name: value for name, value in given.items() if value not in (None, [], {})}
    for name, value in given.items():
        try:
            WandBConfig(**{name: value})
        except ValueError as error:
            raise ValueError(f"argument --{name.replace('_', '-')}: {error}") from None
    return WandBConfig(**given, _from_command_line=True)


def _add_run(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_settings(command)
    _add_group_and_tags(command)
    add("--name", help="the name of the W&B run")
    add(
        "--config",
        action="append",
        default=[],
        metavar="KEY=VALUE|FILE",
        help="add a value, or those of a YAML or JSON file, to the run's config; later ones win",
    )
    add("--rank", metavar="first|last|all|N", help="which rank logs; all gives each its own run")
    add(
        "--role",
        metavar="trainer|evaluator",
        help="whether the run takes this job's name and status",
    )
    add("--uploader", metavar="thread|process", help="always have wandb.run, or never share a run")
    add(
        "--standby",
        action=argparse.BooleanOptionalAction,
        help="upload from a side process, which outlives a crash of the job (on by default)",
    )
    add(
        "--alerts",
        action=argparse.BooleanOptionalAction,
        help="send a W&B alert if the job stalls or diverges (on by default)",
    )
    add(
        "--max-idle",
        type=_checked(variables.duration),
        metavar="TIME",
        help="take the job for stalled once it has logged nothing for this long, such as 15m",
    )
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="a command or a script, with its arguments")


def _add_sync(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_folders(command)
    _add_settings(command)
    _add_group_and_tags(command)
    add("--follow", action="store_true", help="keep uploading new points until Ctrl-C")
    add("--dry-run", action="store_true", help="only list the runs, their tags and their points")
    add("--verify", action="store_true", help="download each run, and upload any row that it lacks")


def _add_status(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_folders(command)
    add(
        "--verify",
        action="store_true",
        help="download each run, and check every row; without this, W&B is not contacted",
    )
    add(
        "--max-idle",
        type=_checked(variables.duration),
        metavar="TIME",
        help="also exit with 1 if a live run has logged nothing for this long, such as 15m,"
        " or if a run has diverged, has failed or was killed",
    )
    add(
        "--state",
        **_list(_states, "STATE"),
        help=f"show only the runs in these states: {', '.join(STATES)}",
    )
    add(
        "--max-lag",
        type=_checked(variables.duration),
        metavar="AGE",
        help="count the points of a live job as missing once they have waited this long (5m)",
    )
    add("--json", action="store_true", help="print JSON")


def _add_rebuild(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("logdir", help="the log folder of one run")
    _add_settings(command)
    command.set_defaults(exclude=None)  # an empty list is to mean that nothing is left out
    add("--name", help="the name of the new run; by default, that of the old one")
    add("--all-branches", action="store_true", help="also keep the points that later ones replaced")
    add("--dry-run", action="store_true", help="only count the points to keep and to drop")


def _add_export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    _add_folders(command)
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv or .parquet file; by default, CSV goes to standard output",
    )
    add("--only", **_list(variables.globs, "GLOB"), help="take only these tags")
    add("--all-branches", action="store_true", help="also keep the points that later ones replaced")


def _add_check(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--project", default="tbshim-check", help="where to make the test run (tbshim-check)")
    add("--entity", help="the W&B team or user")
    add("--folder", help="also test the file system of this folder, such as that of your logs")
    add("--json", action="store_true", help="print JSON, for a bug report")


def _add_settings(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--project", help="the W&B project")
    add("--entity", help="the W&B team or user")
    add("--mode", metavar="|".join(MODES), help="wandb's mode; by default, that of WANDB_MODE")
    add(
        "--axes",
        **_list(variables.axes, "megatron|GLOB=AXIS"),
        help='upload series such as "loss vs samples", each on its own x-axis',
    )
    add("--megatron-axes", action="store_true", help="the same as --axes megatron")
    add("--exclude", **_list(variables.globs, "GLOB"), help="tags to leave out of W&B")
    add("--rename", **_list(variables.pairs, "OLD=NEW"), help="give tags other names in W&B")
    add(
        "--every",
        type=_checked(variables.count),
        metavar="N",
        help="send W&B about one point of each series in N steps; 1 sends all",
    )
    add(
        "--close-timeout",
        type=_checked(variables.duration),
        metavar="TIME",
        help="how long to wait for W&B at the end, such as 90s or 2m",
    )


def _add_group_and_tags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--group", help="the W&B group")
    command.add_argument("--tags", **_list(variables.items), help="W&B tags for the run")


def _add_folders(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "logdirs",
        nargs="+",
        metavar="logdir",
        help="a folder with one or more runs, an event file, or a URL such as s3://bucket/runs",
    )
    add("--id", type=_checked(_run_id), help="take all the folders as one W&B run, with this id")
    add("--include", **_list(variables.globs, "PATH|GLOB"), help="take only these run folders")
    add("--exclude-runs", **_list(variables.globs, "PATH|GLOB"), help="leave out these run folders")
    add(
        "--since",
        type=_checked(variables.timestamp),
        metavar="DATE|AGE",
        help="take only the runs written to since a date (2026-01-31) or within a time (7d)",
    )


def _run_id(text: str) -> str:
    run_id = variables.unquote(text)
    if not run_id:
        raise ValueError("it is empty")
    check_for_wandb(WandBConfig(run_id=run_id))
    return run_id


def _states(text: str) -> list[str]:
    """`never sent` may be typed with a hyphen or an underscore."""
    text = re.sub(r"never[-_ ]*sent", "never-sent", text.lower())
    states = [state.replace("-", " ") for state in re.findall(r"[\w-]+", text)]
    if not states or not set(states) <= set(STATES):
        raise ValueError(f"{text!r} is no state; use {', '.join(STATES)}")
    return states


def _list(read: Callable[[str], Any], item: str = "TAG") -> dict[str, Any]:
    """Return the arguments of a flag that takes a list with commas, and may be repeated."""

    def listed(text: str) -> list[Any]:
        values = read(text)
        return list(values.items() if isinstance(values, dict) else values)

    return {"type": _checked(listed), "action": "extend", "default": [], "metavar": f"{item},..."}


def _checked(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a reader whose error argparse shows. It hides the words of a ValueError."""

    def checked(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
