"""The command line's grammar. It imports nothing heavy, so that help is quick."""

import argparse
import contextlib
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from tbshim._base import variables
from tbshim._base.config import MODES, WandBConfig
from tbshim._base.version import VERSION

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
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
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="tbshim", description="TensorBoard logs, in W&B too.")
    top.add_argument("--version", action="version", version=f"tbshim {VERSION}")
    commands = top.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", allow_abbrev=False, help="run a program with tbshim's writer")
    _add_settings(run)
    run.add_argument("--name", help="the W&B run's name")
    run.add_argument("--rank", metavar="first|last|all|N", help="which rank logs")
    run.add_argument("--uploader", metavar="thread|process", help="where W&B is fed from")
    run.add_argument("--standby", action=argparse.BooleanOptionalAction, help="on by default")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")

    sync = commands.add_parser("sync", help="send a log folder's runs to W&B")
    _add_folder(sync)
    _add_settings(sync)
    sync.add_argument("--follow", action="store_true", help="keep sending until Ctrl-C")
    sync.add_argument("--dry-run", action="store_true", help="list runs, tags and counts")
    sync.add_argument("--verify", action="store_true", help="read the runs back, and fill holes")

    status = commands.add_parser("status", help="say whether everything has reached W&B")
    _add_folder(status)
    status.add_argument(
        "--verify", action="store_true", help="read the runs back, and look for each row"
    )
    status.add_argument(
        "--max-lag",
        type=_duration,
        metavar="AGE",
        help="succeed for a live job whose oldest missing point is no older than this, such as 5m",
    )
    status.add_argument("--json", action="store_true", help="print JSON")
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


def _add_settings(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--project", help="the W&B project")
    add("--entity", help="the W&B team or user")
    add("--mode", metavar="|".join(MODES))
    add("--group", help="the W&B group")
    add("--tags", **_list(variables.items), help="W&B tags")
    add("--megatron-axes", action="store_true", help="the same as --axes megatron")
    add("--axes", **_list(variables.axes, "megatron|GLOB=AXIS"), help="series with their own x")
    add("--exclude", **_list(variables.items, "GLOB"), help="tags to leave out of W&B")
    add("--rename", **_list(variables.pairs, "OLD=NEW"), help="other names for tags in W&B")
    add("--close-timeout", type=float, metavar="SECONDS", help="how long the end may take")


def _add_folder(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("logdir", help="a folder, or a URL such as s3://bucket/runs")
    add("--include", **_list(variables.items, "GLOB"), help="take only these run folders")
    add("--exclude-runs", **_list(variables.items, "GLOB"), help="leave out these run folders")
    add(
        "--since",
        type=_moment,
        metavar="DATE|AGE",
        help="only runs written since 2026-01-31, or 7d",
    )


def _list(read: Callable[[str], Any], item: str = "TAG") -> dict[str, Any]:
    """Return the arguments of a flag that takes a list with commas, and may be repeated."""

    def checked(text: str) -> list[Any]:
        try:
            values = read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if isinstance(values, dict):
            return list(values.items())
        return list(values)

    return {"type": checked, "action": "extend", "default": [], "metavar": f"{item},..."}


def _duration(text: str) -> float:
    age = re.fullmatch(r"(?P<count>\d+(\.\d+)?) *(?P<unit>[smhdw])", text.strip().lower())
    if age is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no age; use one such as 90s, 5m or 2h")
    return float(age["count"]) * _SECONDS_IN[age["unit"]]


def _moment(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        return time.time() - _duration(text)
    try:
        return datetime.fromisoformat(text.strip().upper().replace("Z", "+00:00")).timestamp()
    except ValueError:
        use = "use a date such as 2026-01-31, or an age such as 12h, 7d or 2w"
        raise argparse.ArgumentTypeError(f"{text!r} is no time; {use}") from None
