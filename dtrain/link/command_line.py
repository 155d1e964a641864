"""The commands that start a run's app again, to resume the run or to fork it."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel


class Program(BaseModel):
    """What a fresh shell needs to start an app on as many ranks, with no settings.

    The run has stored those, and a flag that is given again would bring back a value that was rolled back.
    """

    words: list[str]  # any launcher, the interpreter, the script, and the arguments that the script reads itself
    cwd: str = ""
    variables: dict[str, str] = {}  # of the environment
    secrets: list[str] = []  # the settings that came as flags, and that the run has not stored
    set_by_code: list[str] = []  # the settings for which a flag has no effect
    where: str = ""  # what the command cannot say itself, such as "on each host"

    def command(self, settings: Mapping[str, Any]) -> str:
        """The shell command that gives these settings. It takes each secret from a variable of that name."""
        words = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        words += map(shlex.quote, self.words)
        for name, value in settings.items():
            flag = as_flag(name, value)
            is_plain = "." not in name and not str(value).startswith("-")
            words += map(shlex.quote, flag.split("=", 1) if is_plain else [flag])
        for name in self.secrets:
            variable = re.sub(r"\W", "_", name.upper(), flags=re.ASCII)
            words.append(shlex.quote(as_flag(name, "")) + f'"${{{variable}:?put the secret in this variable}}"')
        command = " ".join(words)
        return f"cd {shlex.quote(self.cwd)} && {command}" if self.cwd else command


class Instruction(BaseModel):
    """How to start a run with some settings. `how` follows words such as "To resume", and `text` is to be copied."""

    how: str
    text: str
    is_command: bool = False  # for a shell, and not keywords


def instruction(program: Program | None, settings: Mapping[str, Any]) -> Instruction:
    """A shell command that gives an app these settings, or where none can, the keywords for its code."""
    keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    if program is None:
        return Instruction(how="", text=keywords)
    if taken := [name for name in settings if name in program.set_by_code]:
        return Instruction(how=f", change the code, which sets {taken[0]}", text=keywords)
    return Instruction(how=program.where and f", {program.where}", text=program.command(settings), is_command=True)


def as_flag(name: str, value: Any) -> str:
    """A setting as one word of a command line, so that no value can pass for another flag."""
    return f"--set={name}={value}" if "." in name else f"--{name}={value}"
