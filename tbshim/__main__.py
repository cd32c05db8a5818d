"""The command line: `tbshim run`, `sync`, `status`, `rebuild`, `export` and `check`.

Each command is imported only when it is chosen, so that help is quick.
"""

import importlib
import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from tbshim._base import redact
from tbshim._cli import arguments, output
from tbshim._settings import defaults
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import report_unknown_variables, with_defaults


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. `run` becomes its program, and the others end in SystemExit."""
    parser = arguments.parser()
    options = parser.parse_args(argv)
    try:
        flags = arguments.config_from(options)
        config = with_defaults(flags)
    except ValueError as error:
        parser.error(str(error))
    if options.command == "run":
        sys.exit(_run_script(parser, options, flags))
    else:
        sys.exit(_run_command(parser, options, config))


def _run_script(parser: ArgumentParser, options: Namespace, flags: WandBConfig) -> int:
    """Become the program. If it cannot be started, return the exit code that a shell would."""
    from tbshim._writer.launcher import exec_command

    program = options.program
    if program[:1] == ["--"]:
        program = program[1:]
    if not program or not program[0]:
        parser.error("name a command or a script to run, or a module with -m")
    try:
        defaults.export_config_options(options.config)
    except ValueError as error:
        parser.error(f"argument --config: {error}")
    try:
        exec_command(program, options.is_module, flags)
    except OSError as error:
        name = program[0]
        if not os.path.exists(name) and not shutil.which(name):
            output.print_error(f"there is no command or script {name}; check the name, and PATH")
            return 127
        hint = f"If it is a shell script, use tbshim run bash {name}"
        output.print_error(f"cannot run {name} as a command ({error.strerror}). {hint}")
        return 126


def _run_command(parser: ArgumentParser, options: Namespace, config: WandBConfig) -> int:
    """Return the exit code."""
    from tbshim._cli.survey import log_locations

    try:
        if "logdirs" in options:
            options.logdirs = log_locations(options.logdirs)
        elif "logdir" in options:
            options.logdir, *others = log_locations([options.logdir])
            if others:
                parser.error(f"{options.command} takes one folder, and this matches several")
    except ValueError as error:
        parser.error(str(error))
    redact.learn_from_process()
    report_unknown_variables()
    try:
        command = importlib.import_module(f"tbshim._cli.{options.command}")
        return int(command.main(options, config))
    except (OSError, ValueError, output.CommandFailed) as error:
        output.print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return output.INTERRUPTED


if __name__ == "__main__":
    main()
