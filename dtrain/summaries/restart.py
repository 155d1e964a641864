"""How to resume or fork a run by hand, from what its journal says. These are only ever shown, and never run."""

import re
import sys
from pathlib import Path

from dtrain.config.paths import address_of
from dtrain.link.command_line import Instruction, Program, instruction
from dtrain.link.messages import ForkOrder
from dtrain.summaries.summary import StartMessage

UNKNOWN_FOLDER = Path("RUN")  # of a run that is followed over the network
_NAME_CHARACTERS = 48  # that a fork's changes add to the name of its folder


def how_to_resume(start: StartMessage, folder: Path | None) -> Instruction:
    return instruction(_program(start), {"model_dir": address_of(folder or UNKNOWN_FOLDER)})


def how_to_fork(start: StartMessage, folder: Path | None, order: ForkOrder) -> Instruction:
    """Fork a run into a new folder beside it. The order's `at` is as `fork_at` takes it."""
    parent = folder or UNKNOWN_FOLDER
    changes = "".join(f"-{key.removeprefix('fork_')}={text}" for key, text in order.settings.items())
    step = re.sub(r"\D.*", "", order.at) or order.at
    suffix = re.sub(r"[^\w.=+-]+", "_", changes)[:_NAME_CHARACTERS].rstrip("_")
    new_folder = _unused_sibling(parent, f"{parent.name}-at-{step}{suffix}")
    place = {"model_dir": address_of(new_folder), "fork_from": address_of(parent), "fork_at": order.at}
    return instruction(_program(start), order.settings | place)


def _program(start: StartMessage) -> Program | None:
    """The start's program. Earlier versions recorded only a script and its flags, so the interpreter is a guess."""
    if "program" in start.model_fields_set or not start.command:
        return start.program
    return Program(words=[sys.executable, start.command[0]], cwd=start.cwd or "")


def _unused_sibling(folder: Path, name: str) -> Path:
    """A path beside `folder` that does not exist: `name`, or else `name-2`, `name-3` and so on."""
    path = folder.with_name(name)
    number = 1
    while path.exists():
        number += 1
        path = folder.with_name(f"{name}-{number}")
    return path
