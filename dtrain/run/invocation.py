"""How this process was started, so that its app can be started again: by the user, or by the run as a fork."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from dtrain.cluster.launch import detect_launch, slurm_job
from dtrain.config.config import Config
from dtrain.config.secrets import mask_argv
from dtrain.config.sources import CONTEXT, FLAG, GivenValue
from dtrain.link.command_line import Program
from dtrain.link.messages import Message

_LAUNCHER_PROGRAM = re.compile(
    r"horovodrun|horovod\.runner\.launch|mpirun.*|mpiexec.*|torchrun|torch\.distributed\.\w+"
)
_RANK_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|SLURM_PROCID")


@dataclass(frozen=True)
class Invocation:
    """The words, folder and environment that start this process's app on as many ranks, less dtrain's arguments."""

    words: list[str] = field(repr=False)
    cwd: Path
    environment: dict[str, str] = field(repr=False)  # as it was before any run, and without a launcher's ranks
    launcher: str = ""  # its name, if it places the ranks, and so only the user can start them
    where: str = ""  # as `Program` has it

    @classmethod
    def of_process(cls, argv: Sequence[str]) -> Self | None:
        """`argv` is what `dt.main` has parsed. Returns None in a notebook, or if that is not from the command line."""
        script_at = _script_position(sys.orig_argv)
        if script_at is None or not hasattr(sys.modules["__main__"], "__file__"):
            return None
        typed = sys.orig_argv[script_at + 1 :]
        own_arguments = _without(typed, argv)
        if own_arguments is None:  # the script has added to them, and what it adds at the end would win
            if not typed or list(argv[-len(typed) :]) != typed:
                return None
            own_arguments = []

        script = sys.orig_argv[script_at]
        options = sys.orig_argv[1:script_at]
        is_module = "-m" in options
        prefix, launcher, where = _launch_words(options, is_module, [script, *typed])
        environment = {name: value for name, value in os.environ.items() if not _RANK_VARIABLE.fullmatch(name)}
        return cls([*prefix, script, *own_arguments], _first_cwd(script, is_module), environment, launcher, where)

    def program(self, config: Config) -> Program:
        """What a run with these settings may store and show of the invocation. It holds no secret."""
        words = mask_argv(self.words, list(config.secrets.values()))
        secrets = secret_entries(config)
        for entry in secrets:
            if entry.origin != FLAG:
                words += setting_from_file(entry, config)
        names = ["PYTHONPATH"] if self.launcher or slurm_job() else ["PYTHONPATH", "CUDA_VISIBLE_DEVICES"]
        return Program(
            words=words,
            cwd=str(self.cwd),
            variables={name: self.environment[name] for name in names if name in self.environment},
            secrets=[entry.key for entry in secrets if entry.origin == FLAG],
            set_by_code=[key for key, given in config.sources.items() if any(it.origin == CONTEXT for it in given)],
            where=self.where,
        )


class CommandLine(NamedTuple):
    """The flags that `dt.main` was started with, the words that they were typed as, and how to start it again."""

    flags: Sequence[GivenValue]
    words: Sequence[str]
    invocation: Invocation | None = None
    no_forks: str = ""  # a reason that the run may start none


class Origin(NamedTuple):
    """How a start came about. From Python, it has only the reason that it cannot fork."""

    argv: list[str] | None  # with secrets masked
    invocation: Invocation | None
    program: Program | None
    no_forks: str  # the reason that the run cannot start forks of itself, or ""

    @classmethod
    def of(cls, command_line: CommandLine | None, config: Config) -> Self:
        if not command_line:
            return cls(
                None, None, None, "the run was started from Python, so it has no command line to start a fork by"
            )
        invocation = command_line.invocation
        argv = mask_argv(command_line.words, list(config.secrets.values()))
        no_forks = command_line.no_forks or _why_no_forks(invocation, config)
        return cls(argv, invocation, invocation.program(config) if invocation else None, no_forks)

    def start_fields(self) -> Message:
        """Its fields of the `start` message."""
        return {"command": self.argv, "program": self.program and self.program.model_dump(), "no_forks": self.no_forks}


def _why_no_forks(invocation: Invocation | None, config: Config) -> str:
    if not invocation:
        return "the run's settings do not come from its command line, so none can start a fork"
    if config.schema.shadowed & {"fork_from", "fork_at"}:
        return "the app has a setting of its own named fork_from or fork_at"
    if config.sources["model_dir"][-1].origin == CONTEXT:
        return "the app's code sets model_dir, so a fork would have no folder of its own"
    if invocation.launcher:
        return f"{invocation.launcher} has placed the run's ranks, and only it can place a fork's"
    return ""


def secret_entries(config: Config) -> list[GivenValue]:
    """The secrets that came from flags and config files, which every start must be given again."""
    winners = (config.sources[key][-1] for key in config.given_secrets())
    return [entry for entry in winners if entry.origin == FLAG or entry.form == "ini"]


def setting_from_file(entry: GivenValue, config: Config) -> list[str]:
    """The arguments that take one entry from its config file, and leave the rest of that file."""
    return ["--setting_from", str(config.cwd / entry.origin.rpartition(":")[0]), entry.key]


def _script_position(words: Sequence[str]) -> int | None:
    """The index of the script or module among the interpreter's words, or None for a prompt and for -c."""
    position = 1
    while position < len(words) and words[position].startswith("-"):
        if words[position] in ("-", "-c"):
            return None
        position += 2 if words[position] in ("-W", "-X") else 1
    return position if position < len(words) else None


def _without(words: Sequence[str], taken: Sequence[str]) -> list[str] | None:
    """The words that are left once `taken` are removed, or None if they do not all occur in that order."""
    wanted = list(taken)
    left = []
    for word in reversed(words):
        if wanted and word == wanted[-1]:
            wanted.pop()
        else:
            left.append(word)
    return None if wanted else left[::-1]


def _first_cwd(script: str, is_module: bool) -> Path:
    """The working folder that the process began in, which its script may have left."""
    file = str(sys.modules["__main__"].__file__)
    if not is_module and file.endswith(f"/{script}"):  # Python has joined the two
        return Path(file.removesuffix(script))
    return Path.cwd()


def _launch_words(options: list[str], is_module: bool, typed: list[str]) -> tuple[list[str], str, str]:
    """The words before the script, and the `launcher` and `where` of an Invocation. `options` are the interpreter's."""
    launch = detect_launch()
    python = [sys.executable, *options]
    if not launch.is_external or launch.size == 1:
        return python, "", ""
    if launch.launcher == "srun":
        nodes = os.environ.get("SLURM_STEP_NUM_NODES", "1")
        return ["srun", f"--nodes={nodes}", f"--ntasks={launch.size}", *python], "srun", "in a job like this run's"

    launcher_words = _launcher_words(typed)
    if launch.launcher != "torchrun":
        if launcher_words:  # they end with the interpreter and its options
            return [*launcher_words[: -len(python)], *python], launch.launcher, ""
        return python, launch.launcher, f"under {launch.launcher} as before"
    if os.environ.get("LOCAL_WORLD_SIZE") == str(launch.size):  # with a free port, as the parent of a fork has its own
        torchrun = [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={launch.size}",
        ]
        # Without "--", torchrun takes some settings for abbreviations of its own flags.
        return [sys.executable, "-m", *torchrun, *(["-m"] if is_module else []), "--"], "", ""
    if launcher_words:
        return launcher_words, "torchrun", "on each host, with its own node rank if there is one"
    return python, "torchrun", "under torchrun as before"


def _launcher_words(typed: list[str]) -> list[str]:
    """The words before the script of the outermost launcher among this process's ancestors, if there is one."""
    for ancestor in reversed(psutil.Process().parents()):
        with suppress(psutil.Error):
            words = ancestor.cmdline()
            if words[-len(typed) :] == typed and any(_LAUNCHER_PROGRAM.fullmatch(Path(w).name) for w in words[:3]):
                return [shutil.which(words[0]) or words[0], *words[1 : -len(typed)]]
    return []
