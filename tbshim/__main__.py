"""The command line: `tbshim run`, `tbshim sync` and `tbshim status`."""

import os
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbshim._base import stores
from tbshim._base.config import WandBConfig, chosen, with_defaults
from tbshim._base.variables import MEGATRON_AXES
from tbshim._base.worker import Flag
from tbshim._commands import arguments, output

if TYPE_CHECKING:
    from tbshim._commands.survey import Selection

_UPLOAD_SECONDS = 300
_INTERRUPTED = 130
_SETTINGS = ["project", "entity", "name", "mode", "group", "tags", "axes", "exclude", "rename"]
_SETTINGS += ["rank", "close_timeout", "uploader", "standby"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments.parser()
    options = parser.parse_args(argv)
    try:
        cfg = _config(options)
        checked = with_defaults(cfg)
    except ValueError as error:
        parser.error(str(error))
    if options.command != "run":
        if "://" not in options.logdir:
            options.logdir = os.path.expanduser(options.logdir)
            if not os.path.isdir(options.logdir):
                parser.error(f"{options.logdir} is not a folder")
        try:
            sys.exit((_sync if options.command == "sync" else _status)(options, checked))
        except (stores.StoreError, ValueError) as error:
            sys.exit(f"tbshim: {error}")
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script to run, or a module with -m")
    if not options.is_module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]}")
    from tbshim._trainer.launch import install, run_program

    install(cfg)
    run_program(program[0], program[1:], options.is_module)


def _config(options: Namespace) -> WandBConfig:
    given: dict[str, Any] = {name: getattr(options, name, None) for name in _SETTINGS}
    megatron = MEGATRON_AXES if getattr(options, "megatron_axes", False) else {}
    given["axes"] = {**dict(given["axes"] or ()), **megatron}
    given["rename"] = dict(given["rename"] or ())
    given = {name: value for name, value in given.items() if value not in (None, [], {})}
    for name, value in given.items():
        try:
            WandBConfig(**{name: value})
        except ValueError as error:
            raise ValueError(f"argument --{name.replace('_', '-')}: {error}") from None
    return WandBConfig(**given, _speaks_flags=True)


def _place(options: Namespace) -> tuple[Path, "Selection"]:
    from tbshim._commands.survey import Selection

    root = Path(stores.local_folder(options.logdir)).resolve()
    return root, Selection(options.include, options.exclude_runs, options.since)


def _sync(options: Namespace, cfg: WandBConfig) -> int:
    import click

    from tbshim._commands.sync import Sync

    for variable in ("RUN_ID", "NAME", "RESUME_FROM", "FORK_FROM"):  # each folder has its own
        os.environ.pop(f"WANDB_{variable}", None)
    if "close_timeout" not in chosen(cfg):
        cfg.close_timeout = _UPLOAD_SECONDS
    sync = Sync(*_place(options), cfg)
    if options.dry_run or cfg.mode == "disabled":
        if not options.dry_run:
            output.complain("W&B is disabled, so this only lists; pass --mode online to send")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the list may be piped to `head`
        for run, counts, skipped in sync.dry_run():
            rows: list[Any] = [(f"  {name}", count, "") for name, count in sorted(counts.items())]
            rows += [(f"  {tag}", count, "skipped") for tag, count in sorted(skipped.items())]
            output.print_table([(run, "points", ""), *rows])
    else:
        _stop_on_signals(sync.stop)
        folders, hidden = sync.folders(), options.follow or not sys.stderr.isatty()
        size = sum((f.path / file).stat().st_size for f in folders for file in f.files)
        with click.progressbar(length=size, label="syncing", file=sys.stderr, hidden=hidden) as bar:
            sync.run(folders, options.follow, options.verify, bar.update)
            bar.update(0 if sync.stop.is_set else size - bar.pos)
        sync.reporter.wait_for_lines()
        output.print_outcomes(sync.jobs)
    if sync.stop.is_set and not options.follow:
        output.complain("interrupted; the same command carries on from here")
        return _INTERRUPTED
    if not sync.jobs:
        output.complain(_nothing_in(options))
    return int(not sync.jobs or any(job.failed for job in sync.jobs))


def _status(options: Namespace, cfg: WandBConfig) -> int:
    from tbshim._commands.status import standings
    from tbshim._commands.survey import survey

    problems: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        server = None
        if options.verify:
            from tbshim._wandb.server import server_for

            server = server_for(cfg, scratch)
        if stores.url_of(stores.local_folder(options.logdir)):  # it is what the store holds
            os.environ["XDG_STATE_HOME"] = scratch
        root, selection = _place(options)
        stores.pull(root)
        folders = survey(root, selection, only_looks=True)
        runs = list(standings(folders, server, problems.append))
    output.print_standings(runs, options.logdir, options.json)
    problems += [] if folders else [_nothing_in(options)]
    for problem in dict.fromkeys(problems):
        output.complain(problem)
    return int(bool(problems) or any(run.missing for run in runs))


def _nothing_in(options: Namespace) -> str:
    is_filtered = options.include or options.exclude_runs or options.since
    matching = " that --include, --exclude-runs and --since let pass" if is_filtered else ""
    return f"there are no event files under {options.logdir}{matching}"


def _stop_on_signals(stop: Flag) -> None:
    """Stop between rows. A second signal ends the process at once, which is also safe."""

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)


if __name__ == "__main__":
    main()
