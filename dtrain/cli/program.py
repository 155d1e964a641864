"""The `dtrain` program: the commands that need no model."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from dtrain import __version__
from dtrain.errors import ConfigError, Error

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130  # as a shell reports SIGINT

# The subcommands, with their help. To add one, list it here, and write the module of that name (with _ for -) in
# dtrain.cli, with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "new": "copy an example out as the start of a project",
    "viz": "open runs in the dashboard",
    "ctl": "steer a run, or ask how it is doing",
    "runs": "list the runs in a folder",
    "fetch": "copy a run, or a file of one, from object storage",
    "install-horovod": "build and install Horovod for the installed torch",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status: 0, 2 for a mistake or a refusal, or 1 for a failure."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _build_parser(chosen=argv[0] if argv else None)
    args = parser.parse_args(argv or ["--help"])
    try:
        args.handler(args)
    except Error as error:
        print(f"dtrain {argv[0]}: {error}", file=sys.stderr)
        return EXIT_USAGE if isinstance(error, ConfigError) else EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    """A parser that lists every subcommand. Only the `chosen` one is imported, and has its arguments."""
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
        if name == chosen:
            module = importlib.import_module(f"dtrain.cli.{name.replace('-', '_')}")
            module.add_arguments(subparser)
            subparser.set_defaults(handler=module.run)
    return parser
