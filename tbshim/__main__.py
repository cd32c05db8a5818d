"""The command line: `tbshim run` and `tbshim sync`."""

import argparse
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tbshim._base.config import MEGATRON_AXES, MODES, WandBConfig, with_defaults

if TYPE_CHECKING:
    from tbshim._commands.sync import Sync

_UPLOAD_SECONDS = 300
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        cfg = WandBConfig(
            project=options.project,
            entity=options.entity,
            name=getattr(options, "name", None),
            mode=options.mode,
            axes=MEGATRON_AXES if options.megatron_axes else None,
        )
        checked = with_defaults(cfg)
    except ValueError as error:
        parser.error(str(error))
    if options.command == "sync":
        if not options.logdir.is_dir():
            parser.error(f"{options.logdir} is not a folder")
        sys.exit(_sync(options.logdir, checked, options.follow, options.dry_run))
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script to run, or a module with -m")
    if not options.is_module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]}")
    from tbshim._trainer.launch import install, run_program

    install(cfg)
    run_program(program[0], program[1:], options.is_module)


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--project", help="the W&B project")
    shared.add_argument("--entity", help="the W&B team or user")
    shared.add_argument("--mode", metavar="|".join(MODES))
    shared.add_argument(
        "--megatron-axes", action="store_true", help='send " vs " series too, on their own axes'
    )
    parser = argparse.ArgumentParser(prog="tbshim", description="TensorBoard logs, in W&B too.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", parents=[shared], allow_abbrev=False, help="run a program with tbshim's writer"
    )
    run.add_argument("--name", help="the W&B run's name")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="a script and its arguments")
    sync = commands.add_parser("sync", parents=[shared], help="send event files to W&B")
    sync.add_argument("logdir", type=lambda text: Path(text).expanduser())
    sync.add_argument("--follow", action="store_true", help="keep sending until Ctrl-C")
    sync.add_argument("--dry-run", action="store_true", help="list runs, tags and counts")
    return parser


def _sync(root: Path, cfg: WandBConfig, follow: bool, dry_run: bool) -> int:
    from tbshim._commands.sync import Sync

    for variable in ("RUN_ID", "NAME", "RESUME_FROM", "FORK_FROM"):  # each folder has its own
        os.environ.pop(f"WANDB_{variable}", None)
    cfg.close_timeout = _UPLOAD_SECONDS
    sync = Sync(root, cfg, follow)
    if dry_run or cfg.mode == "disabled":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the list may be piped to `head`
        for run, counts, skipped in sync.dry_run():
            rows = [(f"  {name}", f"{count:,}", "") for name, count in sorted(counts.items())]
            rows += [(f"  {tag}", f"{n:,}", "skipped") for tag, n in sorted(skipped.items())]
            _print_table([(run, "points", ""), *rows])
    else:
        _stop_on_signals(sync)
        sync.run()
        if outcomes := [(job.name, *job.outcome()) for job in sync.jobs]:
            _print_table([("run", "sent", "skipped", "result"), *outcomes])
    if sync.stop.is_set and not follow:
        print("tbshim: interrupted; the same command carries on from here", file=sys.stderr)
        return _INTERRUPTED
    if not sync.jobs:
        print(f"tbshim: there are no event files under {root}", file=sys.stderr)
    return int(not sync.jobs or any(job.failed for job in sync.jobs))


def _stop_on_signals(sync: "Sync") -> None:
    """Stop between rows. A second signal ends the process at once, which is also safe."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        sync.stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    # A tag or a folder name must not reach the terminal as control characters.
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *numbers, last in rows:
        middle = itertools.starmap(str.rjust, zip(numbers, widths[1:], strict=False))
        print("  ".join([first.ljust(widths[0]), *middle, last]).rstrip())


if __name__ == "__main__":
    main()
