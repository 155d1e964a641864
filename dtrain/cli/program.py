"""The `dtrain` program: the commands that need no model."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from dtrain import __version__
from dtrain.errors import ConfigError, Error

# Each is a module of dtrain.cli with `add_arguments(parser)` and `run(args)`. Only the chosen one is imported.
COMMANDS = {
    "new": "copy an example out as the start of a project",
    "viz": "open runs in the dashboard",
    "ctl": "steer a run, or ask how it is doing",
    "runs": "list the runs in a folder",
    "install-horovod": "build and install Horovod for the installed torch",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 2 for a mistake or a refusal, 1 for a failure."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="dtrain", description="Start a project, and watch, steer and list training runs."
    )
    parser.add_argument("--version", action="version", version=f"dtrain {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in argv[:1]:
            module = importlib.import_module(f"dtrain.cli.{name.replace('-', '_')}")
            module.add_arguments(subparser)
            subparser.set_defaults(handler=module.run)
    args = parser.parse_args(argv or ["--help"])
    try:
        args.handler(args)
    except Error as error:
        print(f"dtrain {argv[0]}: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
