"""The command line: `tbshim run`, `sync`, `status`, `rebuild`, `export` and `check`.

Each command is imported only when it is chosen, so that `--help` is quick.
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


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. `run` replaces this process, and the others end in SystemExit."""
    parser = arguments.parser()
    options = parser.parse_args(argv)
    try:
        flags = arguments.config_from(options)
        config = defaults.with_defaults(flags)
        if "logdirs" in options:
            from tbshim._cli.survey import log_locations

            options.logdirs = log_locations(options.logdirs)
    except ValueError as error:
        parser.error(str(error))
    if options.command == "run":
        sys.exit(_run_script(parser, options, flags))
    redact.learn_from_process()
    defaults.report_unknown_variables()
    from tbshim._cli.survey import FOLDER_ERRORS

    try:
        sys.exit(importlib.import_module(f"tbshim._cli.{options.command}").main(options, config))
    except (output.CommandFailed, ImportError, *FOLDER_ERRORS) as error:
        output.print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(output.INTERRUPTED)


def _run_script(parser: ArgumentParser, options: Namespace, flags: WandBConfig) -> int:
    """Replace this process with the user's command. If that fails, return a shell's exit code."""
    from tbshim._writer.launcher import exec_command

    command = options.job[1:] if options.job[:1] == ["--"] else options.job
    if not command or not command[0]:
        parser.error("name a command or a script to run, or a module with -m")
    try:
        defaults.export_config_options(options.config)
    except ValueError as error:
        parser.error(f"argument --config: {error}")
    try:
        exec_command(command, options.is_module, flags)
    except OSError as error:
        name = command[0]
        if not os.path.exists(name) and not shutil.which(name):
            output.print_error(f"there is no command or script {name}; check the name, and PATH")
            return 127
        hint = f"If it is a shell script, use tbshim run bash {name}"
        output.print_error(f"cannot run {name} as a command ({error.strerror}). {hint}")
        return 126


if __name__ == "__main__":
    main()
